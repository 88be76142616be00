"""`opsmith enable` reaches the ranks that a launcher starts: without it they would need a compiler."""

import site
import socket
import venv
from pathlib import Path

import pytest
import torch
import zero_rank
from running import python

LAUNCHERS = {
    "deepspeed": ["deepspeed.launcher.runner", "--hostfile=none", "--num_gpus=2"],
    "torchrun": ["torch.distributed.run", "--nproc_per_node=2"],
}


@pytest.fixture
def enabled_python(tmp_path):
    """That of a throw-away environment, which sees the packages of this one."""
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    lines = [f"import site; site.addsitedir({folder!a})\n" for folder in site.getsitepackages()]
    (packages / "outer.pth").write_text("".join(lines))
    executable = tmp_path / "venv" / "bin" / "python"
    python("-m", "opsmith", "enable", executable=executable)
    return executable


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_launched_ranks_train_on_our_op(launcher, enabled_python, no_compiler, tmp_path):
    address = ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    command = ["-m", *LAUNCHERS[launcher], *address, Path(__file__).with_name("launched_rank.py"), tmp_path]
    python(*command, executable=enabled_python, env=no_compiler("cpu"), cwd=tmp_path)
    trained = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    torch.testing.assert_close(trained, [zero_rank.reference()] * 2, rtol=0, atol=2e-5)
