"""One rank: ZeRO-Infinity, FastPersist and ds_io in the folder argv[1]."""

import os
import sys
from pathlib import Path

import torch
import zero_rank

import opsmith

opsmith.deepspeed.enable()


def infinity_engine(folder, pipelined):
    import deepspeed

    # Swap files are named by this count, which a new process would start again.
    deepspeed.zero.Init.param_id = 0
    nvme = {"device": "nvme", "nvme_path": str(folder)}
    zero = {
        "offload_optimizer": nvme | {"pipeline_read": pipelined, "pipeline_write": pipelined},
        "offload_param": nvme | {"buffer_size": 4096, "buffer_count": 10, "max_in_cpu": 0},
        # DeepSpeed's checkpoint leaves out a sub-group that is too small to be swapped.
        "sub_group_size": 100 if pipelined else 10_000,
    }
    return zero_rank.make_engine(3, True, zero, aio={"block_size": 1024})


def check_infinity(folder):
    from deepspeed.runtime.swap_tensor import optimizer_utils, partitioned_param_swapper

    # Tensors below a mebibyte stay in memory, and this model has no others.
    optimizer_utils.MIN_AIO_BYTES = partitioned_param_swapper.MIN_AIO_BYTES = 1024
    expected = zero_rank.reference()
    torch.testing.assert_close(
        zero_rank.train(infinity_engine(folder / "pipelined", True)), expected, rtol=0, atol=2e-5
    )
    for kind in ("optimizer", "float32params"):
        assert any(file.stat().st_size for file in (folder / "pipelined").glob(f"*/{kind}/*/*.swp")), kind
    engine = infinity_engine(folder / "first", False)
    halfway = zero_rank.train(engine, until=3)
    engine.save_checkpoint(folder / "checkpoint")
    engine = infinity_engine(folder / "second", False)
    engine.load_checkpoint(folder / "checkpoint")
    torch.testing.assert_close(zero_rank.train(engine, until=3), halfway, rtol=0, atol=0)

    # With any op, DeepSpeed does not restore Adam's step count from an NVMe checkpoint. So the engine first takes three
    # steps of its own, which leave other weights and moments.
    zero_rank.train(engine)
    engine.load_checkpoint(folder / "checkpoint")
    torch.testing.assert_close(zero_rank.train(engine), expected, rtol=0, atol=2e-5)


def check_fast_persist(folder):
    # Its buffer must be pinned, and with no GPU torch cannot do that.
    os.environ["DS_PIN_MEMORY_BACKEND"] = "native"
    writer = {"type": "fast", "io_buffer_size": 1 << 13, "data_parallel": "replica"}
    engine = zero_rank.make_engine(0, False, checkpoint={"writer": writer})
    weights = zero_rank.train(engine)
    engine.save_checkpoint(folder, "fast")
    (file,) = (folder / "fast").glob("*model_states.pt*")
    saved = torch.load(file, map_location="cpu", weights_only=False)["module"]
    torch.testing.assert_close(list(saved.values()), weights, rtol=0, atol=0)


def check_ds_io(folder):
    from deepspeed.nvme import ds_io_main

    folder.mkdir()
    for direction in ([], ["--read"]):
        sys.argv[1:] = ["--folder", str(folder), "--io_size", "2M", "--loops", "1", "--validate", *direction]
        ds_io_main()


if __name__ == "__main__":
    root = Path(sys.argv[1])
    check_ds_io(root / "ds_io")
    with zero_rank.process_group((root / "store").as_uri()):
        check_infinity(root)
        check_fast_persist(root)
