"""Run by Windows Python: lays the package out from a CMake build folder, and uses it with no compiler and no torch."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
BUILT = Path(sys.argv.pop(1), "opsmith").resolve()


class InstalledPackage(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory(prefix="Zoë's 日本 (x86) & ")
        cls.addClassCleanup(folder.cleanup)
        cls.root = Path(folder.name)
        package = cls.root / "opsmith"
        shutil.copytree(CHECKOUT / "python/opsmith", package, ignore=shutil.ignore_patterns("__pycache__"))
        for part in ("include", "ops"):
            shutil.copytree(CHECKOUT / part, package / part)
        shutil.copytree(BUILT / "bin", package / "bin")
        shutil.copy(BUILT / "_bridge.pyd", package)
        shutil.copytree(CHECKOUT / "tests/ops/exerciser", cls.root / "mön op")
        shutil.copytree(BUILT / "prebuilt", cls.root / "cäche")
        shutil.copy(Path(__file__).with_name("use_op.py"), cls.root)

    def python(self, *arguments, **variables):
        variables = {**os.environ, "OPSMITH_CACHE": str(self.root / "cäche"), "PYTHONIOENCODING": "utf-8", **variables}
        command = [sys.executable, "-B", "-S", *arguments]
        return subprocess.run(command, cwd=self.root, env=variables, capture_output=True, encoding="utf-8")

    def output_of(self, *arguments, **variables):
        done = self.python(*arguments, **variables)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        return done.stdout

    def test_an_op_runs_and_survives_cleaning_while_it_is_loaded(self):
        cache = shutil.copytree(self.root / "cäche", self.root / "to clean")
        seen = json.loads(self.output_of("use_op.py", "mön op", OPSMITH_CACHE=str(cache)))
        self.assertEqual(seen["scaled"], [2.5, -5.0, 7.5])
        self.assertEqual(seen["total"], 2**40 - 1)
        self.assertEqual(seen["byte_count"], 8)
        self.assertIn("factor must be a float", seen["refusal"])
        self.assertIn("left 1 library in use", seen["cleaning"])
        self.assertIn("removed 1 library", self.output_of("-m", "opsmith", "cache", "clean", OPSMITH_CACHE=str(cache)))
        self.assertEqual(list((cache / "ops-v1").iterdir()), [])

    def test_the_program_takes_and_prints_any_letter(self):
        self.assertIn(f"cache {self.root / 'cäche'}: 1 library", self.output_of("-m", "opsmith", "cache", "list"))
        done = self.python("-m", "opsmith", 'né "x" *')
        self.assertEqual(done.returncode, 2)
        self.assertIn('there is no command "né "x" *"', done.stderr)

    def test_the_program_finds_what_linux_built(self):
        self.assertIn(
            "exerciser_cpu.dll", self.output_of("-m", "opsmith", "build", "mön op", "--backend", "cpu", "--json")
        )

    def test_a_new_op_without_a_compiler_is_a_clear_error(self):
        self.output_of("-m", "opsmith", "new", "ü/my_op")
        done = self.python(
            "-c", "import opsmith; opsmith.load('ü/my_op').prepare('cpu')", PATH="", **{"ProgramFiles(x86)": ""}
        )
        self.assertRegex(done.stderr, r"(?s)BuildError: .*compiler.*fix: ")

    def test_the_report_names_the_system(self):
        self.assertIn("Windows", self.python("-m", "opsmith", "report").stdout)


if __name__ == "__main__":
    unittest.main()
