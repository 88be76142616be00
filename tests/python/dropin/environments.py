"""Throw-away virtual environments, in which the drop-in can be switched."""

import json
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import opsmith

ON_WINDOWS = sys.platform == "win32"
FILE = "opsmith_deepspeed.pth"
HAS_HOOK = "import sys; print(any(type(finder).__module__.startswith('opsmith.') for finder in sys.meta_path))"


def run(*command, **options):
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, **options)


def program(*arguments, **options):
    return run(sys.executable, "-m", "opsmith", *arguments, **options)


def link(name, target):
    """Windows lets few accounts make links, so there it is a copy."""
    if not ON_WINDOWS:
        name.symlink_to(target)
    elif target.is_dir():
        shutil.copytree(target, name)
    else:
        shutil.copy(target, name)


def link_opsmith_into(folder):
    (folder / "opsmith").mkdir(parents=True)
    parts = {part.name: part for place in opsmith.__path__ for part in Path(place).iterdir()}
    for name, part in parts.items():
        if name != "__pycache__":
            link(folder / "opsmith" / name, part)


def write_metadata(site, name, version):
    folder = site / f"{name}-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return folder


class Environment:
    def __init__(self, folder, **options):
        venv.create(folder, symlinks=not ON_WINDOWS, **options)
        self.python = str(folder / ("Scripts/python.exe" if ON_WINDOWS else "bin/python"))
        (self.site,) = folder.glob("Lib/site-packages" if ON_WINDOWS else "lib/*/site-packages")
        self.file = self.site / FILE

    def switch(self, command, **options):
        return program(command, "--python", self.python, **options)

    def is_on(self):
        result = run(self.python, "-c", HAS_HOOK)
        assert (result.returncode, result.stderr) == (0, "")
        return {"True\n": True, "False\n": False}[result.stdout]

    def facts(self):
        return json.loads(program("report", "--json", "--python", self.python).stdout)["machine"]["python"]
