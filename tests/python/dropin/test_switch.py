"""`opsmith enable` and `disable` on throw-away environments, and DeepSpeed's switches and names for ops."""

import ctypes
import json
import os
import shutil
from pathlib import Path

import pytest
from environments import FILE, HAS_HOOK, ON_WINDOWS, Environment, link_opsmith_into, program, run, write_metadata

import opsmith


@pytest.fixture(autouse=True)
def surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith("DS_BUILD_") or name in ("PYTHONPATH", "PYTHONNOUSERSITE", "TORCH_CUDA_ARCH_LIST"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def bare(tmp_path):
    return Environment(tmp_path / "an 'environment' é")


@pytest.fixture
def environment(bare):
    link_opsmith_into(bare.site)
    return bare


def test_on_and_off_change_one_file_and_may_be_repeated(environment):
    before = set(environment.site.iterdir())
    assert not environment.is_on()
    assert f"wrote {environment.file}" in run(environment.python, "-m", "opsmith", "enable").stdout
    assert set(environment.site.iterdir()) == before | {environment.file}
    assert len(environment.file.read_text().splitlines()) == 1
    assert environment.is_on()
    assert "already on" in environment.switch("enable").stdout

    assert f"removed {environment.file}" in environment.switch("disable").stdout
    assert set(environment.site.iterdir()) == before
    assert not environment.is_on()
    again = environment.switch("disable")
    assert again.returncode == 0 and "already off" in again.stdout


def test_a_damaged_file_is_written_again(environment):
    environment.file.write_text("import sys; (\n")
    assert f"rewrote {environment.file}" in environment.switch("enable").stdout
    assert environment.is_on()


def test_opsmith_may_come_from_a_later_pth_file(bare, tmp_path):
    link_opsmith_into(tmp_path / "checkout")
    (bare.site / "zz.pth").write_text(f"{tmp_path / 'checkout'}\n")
    assert bare.switch("enable").returncode == 0
    assert bare.is_on()


@pytest.mark.parametrize("imported_early", [False, True])
def test_the_users_sitecustomize_still_runs_once(environment, tmp_path, imported_early):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "sitecustomize.py").write_text("print('mine')")
    lines = [f"import sys; sys.path.insert(0, {str(tmp_path / 'mine')!r})", "import sitecustomize"]
    (environment.site / "a.pth").write_text("\n".join(lines[: 1 + imported_early]))
    assert environment.switch("enable").returncode == 0
    assert run(environment.python, "-c", HAS_HOOK).stdout == "mine\nTrue\n"


def test_the_users_site_gets_the_file_if_opsmith_is_there(tmp_path):
    environment = Environment(tmp_path / "environment", system_site_packages=True)
    variables = os.environ | {"PYTHONUSERBASE": str(tmp_path / "user")}
    site = Path(run(environment.python, "-m", "site", "--user-site", env=variables).stdout.strip())
    link_opsmith_into(site)
    assert f"wrote {site / FILE}" in environment.switch("enable", env=variables).stdout
    assert not environment.file.exists()
    assert f"removed {site / FILE}" in environment.switch("disable", env=variables).stdout


@pytest.mark.parametrize(
    ("remains", "reason"), [(None, "ModuleNotFoundError"), ("def (", "SyntaxError"), ("raise OSError('x')", "OSError")]
)
def test_a_broken_opsmith_is_reported_once_at_each_start(environment, remains, reason):
    write_metadata(environment.site, "opsmith", "1")
    environment.switch("enable")
    shutil.rmtree(environment.site / "opsmith")
    if remains:
        (environment.site / "opsmith.py").write_text(remains)
    finders = "import sys; print(len(sys.meta_path))"
    with_file = run(environment.python, "-c", finders)
    warning, fix = with_file.stderr.splitlines()
    assert f"opsmith does not start: {reason}" in warning and fix.endswith(f"or delete {environment.file}")
    assert "removed" in environment.switch("disable").stdout
    assert run(environment.python, "-c", finders).stdout == with_file.stdout


def test_the_file_leaves_at_the_first_start_after_an_uninstall(environment):
    metadata = write_metadata(environment.site, "opsmith", "1")
    environment.switch("enable")
    shutil.rmtree(environment.site / "opsmith")
    shutil.rmtree(metadata)
    result = run(environment.python, "-c", HAS_HOOK)
    assert result.stdout == "False\n"
    assert result.stderr == f"opsmith was uninstalled, so its DeepSpeed drop-in is off: removed {environment.file}\n"
    assert not environment.file.exists()


def test_the_file_stays_while_pip_has_put_opsmith_aside_for_an_upgrade(environment):
    metadata = write_metadata(environment.site, "opsmith", "1")
    environment.switch("enable")
    for path in (metadata, environment.site / "opsmith"):
        path.rename(path.with_name("~" + path.name[1:]))
    assert "opsmith does not start" in run(environment.python, "-c", "").stderr
    assert environment.file.exists()


def test_the_file_stays_where_opsmith_was_never_installed_beside_it(bare, tmp_path):
    link_opsmith_into(tmp_path / "checkout")
    assert bare.switch("enable", env=os.environ | {"PYTHONPATH": str(tmp_path / "checkout")}).returncode == 0
    assert "opsmith does not start" in run(bare.python, "-c", "").stderr
    assert bare.file.exists()


def test_a_python_without_opsmith_is_refused(bare):
    result = bare.switch("enable")
    assert result.returncode == 1
    assert "No module named 'opsmith'\n  fix: " in result.stderr
    assert not bare.file.exists()


def test_a_drop_in_that_fails_is_not_left_enabled(bare):
    (bare.site / "opsmith").mkdir()
    (bare.site / "opsmith" / "deepspeed.py").write_text("def enable(): raise OSError('broken')")
    result = bare.switch("enable")
    assert result.returncode == 1 and "OSError('broken')" in result.stderr
    assert not bare.file.exists()


def obey_permissions():
    """Root's child gives up the right to write anywhere. Other users never had it, and the call fails."""
    capbset_drop, dac_override = 24, 1
    ctypes.CDLL(None).prctl(capbset_drop, dac_override, 0, 0, 0)


@pytest.mark.skipif(ON_WINDOWS, reason="a folder's mode forbids nothing there")
@pytest.mark.parametrize("command", ["enable", "disable"])
def test_a_read_only_folder_is_named(environment, command):
    if command == "disable":
        environment.switch("enable")
    environment.site.chmod(0o555)
    result = environment.switch(command, preexec_fn=obey_permissions)
    environment.site.chmod(0o755)
    assert result.returncode == 1
    assert f"fix: run this as a user who can write to {environment.site}" in result.stderr
    assert environment.is_on() == (command == "disable")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--python", "./missing"], 1, "there is no program ./missing\n  fix: "),
        pytest.param(
            ["--python", "true"],
            1,
            "does not answer as Python",
            marks=pytest.mark.skipif(ON_WINDOWS, reason="there is no such program"),
        ),
        (["--python", ""], 2, "--python needs a value"),
        (["now"], 2, '"now" is not an option'),
    ],
)
def test_wrong_arguments(environment, arguments, status, words):
    result = run(environment.python, "-m", "opsmith", "enable", *arguments)
    assert result.returncode == status and words in result.stderr
    assert not environment.file.exists()


def test_the_report_shows_the_drop_in_and_deepspeeds_version(environment):
    assert environment.facts()["dropin"] == {"problem": None, "on": False, "file": None}
    environment.switch("enable")
    facts = environment.facts()
    assert facts["dropin"] == {"problem": None, "on": True, "file": str(environment.file)}
    assert facts["deepspeed"] is None

    write_metadata(environment.site, "deepspeed-kernels", "0.0.1")
    write_metadata(environment.site, "deepspeed", "0.16.9")
    assert "0.16.9, drop-in on" in program("report", "--python", environment.python).stdout
    shutil.rmtree(environment.site / "opsmith")
    assert "enabled, but fails: ModuleNotFoundError" in program("report", "--python", environment.python).stdout


def built(*names, **switches):
    result = program("build", *names, "--json", env=os.environ | switches)
    assert result.returncode == 0, result.stderr
    return [row["name"] for row in json.loads(result.stdout)["ops"] if row["backend"] == "cpu"], result.stderr


def test_switches_choose_the_ops_of_a_bare_build():
    ops, notes = built(DS_BUILD_CPU_ADAM="1", DS_BUILD_SPARSE_ATTN="1")
    assert ops == ["optimizer"] and "note: DS_BUILD_SPARSE_ATTN" in notes
    assert built(DS_BUILD_OPS="0")[0] == []
    wrong = program("build", env=os.environ | {"DS_BUILD_OPS": "yes"})
    assert wrong.returncode == 1 and 'DS_BUILD_OPS is "yes"' in wrong.stderr


def test_deepspeeds_names_mean_the_optimizer_whatever_the_switches():
    names = ["cpu_adam", "fused_adam", "cpu_lion", "fused_lion", "cpu_adagrad"]
    assert built(*names, DS_BUILD_OPS="0")[0] == ["optimizer"]
    assert {row["name"] for row in json.loads(program("report", "fused_adam", "--json").stdout)["ops"]} == {"optimizer"}
    opsmith.load("cpu_lion").prepare("cpu")
