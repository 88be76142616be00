"""Throw-away virtual environments, in which the drop-in can be switched."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import opsmith

FILE = "opsmith_deepspeed.pth"
HAS_HOOK = "import sys; print(any(type(finder).__module__.startswith('opsmith.') for finder in sys.meta_path))"


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def program(*arguments, **options):
    return run(sys.executable, "-m", "opsmith", *arguments, **options)


def link_opsmith_into(folder):
    (folder / "opsmith").mkdir(parents=True)
    parts = {part.name: part for place in opsmith.__path__ for part in Path(place).iterdir()}
    for name, part in parts.items():
        if name != "__pycache__":
            (folder / "opsmith" / name).symlink_to(part)


def write_metadata(site, name, version):
    folder = site / f"{name}-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return folder


class Environment:
    def __init__(self, folder, **options):
        venv.create(folder, symlinks=True, **options)
        self.python = str(folder / "bin" / "python")
        (self.site,) = folder.glob("lib/*/site-packages")
        self.file = self.site / FILE

    def switch(self, command, **options):
        return program(command, "--python", self.python, **options)

    def is_on(self):
        result = run(self.python, "-c", HAS_HOOK)
        assert (result.returncode, result.stderr) == (0, "")
        return {"True\n": True, "False\n": False}[result.stdout]

    def facts(self):
        return json.loads(program("report", "--json", "--python", self.python).stdout)["machine"]["python"]
