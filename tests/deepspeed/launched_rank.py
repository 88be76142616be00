"""A user's training script, which knows nothing of the drop-in. It saves the weights in the folder argv[-1]."""

import sys
from pathlib import Path

import torch
import zero_rank

with zero_rank.process_group("env://") as rank:
    torch.save(zero_rank.train(zero_rank.make_engine(stage=2, offload=True)), Path(sys.argv[-1]) / f"{rank}.pt")
