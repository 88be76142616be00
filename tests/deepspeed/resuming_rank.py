"""With the op named in argv[2], takes the run in the folder argv[1] from step argv[3] to step argv[4]."""

import sys
from pathlib import Path

import torch
import zero_rank

import opsmith

folder, op, start, stop = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
if op == "ours":
    opsmith.deepspeed.enable()
else:
    import deepspeed

    # Saves compiling an all-reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

with zero_rank.process_group((folder / f"store{start}").as_uri()):
    engine = zero_rank.make_engine(stage=2, offload=True)
    update = engine.basic_optimizer.ds_opt_adam.adam_update
    assert update.__module__.startswith("opsmith.") == (op == "ours"), update
    if start:
        engine.load_checkpoint(folder)
    assert engine.global_steps == start
    torch.save(zero_rank.train(engine, until=stop), folder / "weights.pt")
    engine.save_checkpoint(folder)
