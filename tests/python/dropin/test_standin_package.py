"""The stand-in as Python's import system shows it, and beside a project's own `deepspeed`."""

import sys
from pathlib import Path

import pytest
from environments import link, run, write_metadata

import opsmith


@pytest.fixture
def project(tmp_path):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return write


def printed(code, *folders, first=""):
    """With the drop-in on, warnings as errors, and no site-packages, where the real DeepSpeed may be."""
    start = f"import sys; sys.path += sys.argv[1:]\n{first}\nimport opsmith.deepspeed; opsmith.deepspeed.enable()\n"
    result = run(sys.executable, "-I", "-S", "-Werror", "-c", start + code, Path(opsmith.__file__).parents[1], *folders)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.parametrize("first", ["", "import deepspeed"])
def test_find_spec_and_the_metadata_agree_with_import(first):
    code = f"""
{first}
from importlib import metadata, util
print(util.find_spec("deepspeed").name, metadata.version("deepspeed"), metadata.metadata("DeepSpeed")["Name"])
print(util.find_spec("deepspeed.ops.adam").name, util.find_spec("deepspeed.ops.sparse_attention"))
import deepspeed
print(deepspeed.__version__, "deepspeed" in [each.name for each in metadata.distributions()])
"""
    version = "0.19.6+opsmith"
    assert printed(code) == ["deepspeed", version, "deepspeed", "deepspeed.ops.adam", "None", version, "False"]


def test_asking_for_it_imports_neither_it_nor_torch():
    code = """
from importlib import metadata, util
util.find_spec("deepspeed"), metadata.version("deepspeed")
print("deepspeed" in sys.modules)
import deepspeed
print("torch" in sys.modules)
"""
    assert printed(code) == ["False", "False"]


def test_what_openfold_asks_in_each_forward_pass():
    code = "import deepspeed; print(deepspeed.comm.comm.is_initialized(), deepspeed.checkpointing.is_configured())"
    assert printed(code) == ["False", "False"]


@pytest.fixture
def old_setuptools(tmp_path, pip_package):
    """A folder with a `pkg_resources`, which setuptools no longer has. pip keeps a copy."""
    link(tmp_path / "pip", pip_package)
    (tmp_path / "pkg_resources.py").write_text(
        "import warnings\nwarnings.simplefilter('ignore')\nfrom pip._vendor.pkg_resources import *"
    )
    return tmp_path


@pytest.mark.parametrize("first", ["", "import pkg_resources"])
def test_pkg_resources_finds_it_by_name_and_does_not_list_it(old_setuptools, first):
    code = """
import pkg_resources
print(pkg_resources.get_distribution("deepspeed").version, "deepspeed" in [d.key for d in pkg_resources.working_set])
"""
    assert printed(code, old_setuptools, first=first) == ["0.19.6+opsmith", "False"]


def test_a_reloaded_stand_in_is_not_adapted_as_the_real_one():
    code = """
import importlib, deepspeed
before = deepspeed.init_inference
print(importlib.reload(deepspeed).init_inference is before)
"""
    assert printed(code) == ["True"]


@pytest.mark.parametrize("file", ["deepspeed.py", "deepspeed/__init__.py"])
def test_a_projects_module_or_package_is_left_alone(project, file):
    code = """
import deepspeed, importlib.metadata
print(deepspeed.init_inference(0), *importlib.metadata.distributions(name="deepspeed"))
"""
    assert printed(code, project({file: "def init_inference(model): return 'mine'"})) == ["mine"]


@pytest.mark.parametrize("module", ["settings", "utils", "zero", "runtime.engine", "runtime.zero.mine", "a.b"])
@pytest.mark.parametrize("first", ["", "import deepspeed"])
def test_modules_in_a_projects_folder_without_init_win(project, module, first):
    folder = project({f"deepspeed/{module.replace('.', '/')}.py": "LR = 'mine'"})
    parent, _, child = f"deepspeed.{module}".rpartition(".")
    assert printed(f"from {parent} import {child}; print({child}.LR)", folder, first=first) == ["mine"]


def test_a_folder_of_configurations_hides_nothing(project):
    code = """
import importlib.resources, deepspeed
print(deepspeed.init_inference.__module__, (importlib.resources.files("deepspeed") / "zero2.json").read_text())
"""
    assert printed(code, project({"deepspeed/zero2.json": "{}"})) == ["opsmith.deepspeed.standin", "{}"]


def test_a_module_of_the_folder_runs_as_a_program(project):
    folder = project(
        {"deepspeed/train.py": "from . import settings; print(settings.LR)", "deepspeed/settings.py": "LR=1"}
    )
    assert printed("import runpy; runpy.run_module('deepspeed.train', run_name='__main__')", folder) == ["1"]


def test_an_editable_deepspeed_comes_before_a_folder_and_the_stand_in(project):
    folder = project({"deepspeed/zero2.json": "{}", "checkout/deepspeed/__init__.py": "__version__ = '0.18.0'"})
    write_metadata(folder, "deepspeed", "0.18.0")
    first = f"""
from importlib.machinery import PathFinder
class Editable:
    find_spec = lambda name, *_: PathFinder.find_spec(name, [{str(folder / "checkout")!r}])
sys.meta_path.append(Editable)
"""
    code = "import deepspeed, importlib.metadata as m; print(deepspeed.__version__, m.version('deepspeed'))"
    assert printed(code, folder, first=first) == ["0.18.0", "0.18.0"]
