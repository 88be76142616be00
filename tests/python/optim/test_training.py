"""Whole training runs: under transformers' Trainer, under FSDP2, and the example."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from optim_support import LOOPBACK

import opsmith

EXAMPLE = Path(__file__).parents[3] / "examples" / "finetune.py"


def run_trainer(kind, device, folder, checkpoint=None):
    torch.manual_seed(0)
    dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, **dropouts)
    model = transformers.GPT2LMHeadModel(config).to(device)
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (24, 8))]
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=6,
        save_steps=3,
        per_device_train_batch_size=2,
        use_cpu=device == "cpu",
        report_to=[],
        disable_tqdm=True,
    )
    # Some gradients are rounding noise around zero, which a small eps would blow up.
    optimizer = kind(model.parameters(), lr=0.01, eps=1e-4)
    transformers.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train(checkpoint)
    return model.state_dict()


def test_trainer_saves_and_resumes(device, tmp_path):
    ours = run_trainer(opsmith.optim.AdamW, device, tmp_path / "ours")
    torch.testing.assert_close(ours, run_trainer(torch.optim.AdamW, device, tmp_path / "torch"))
    resumed = run_trainer(opsmith.optim.AdamW, device, tmp_path / "resumed", str(tmp_path / "ours" / "checkpoint-3"))
    # A GPU's backward pass is not deterministic.
    torch.testing.assert_close(resumed, ours, rtol=0, atol=0 if device == "cpu" else 1e-5)


# FSDP2 is public from torch 2.6.
if torch.__version__ >= "2.6":

    def test_two_ranks_under_fsdp2(tmp_path):
        command = [sys.executable, str(Path(__file__).with_name("sharded_rank.py")), str(tmp_path)]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
        try:
            assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()


@pytest.mark.real_weights
def test_the_example_learns_as_torch_does():
    output = subprocess.run([sys.executable, EXAMPLE], check=True, capture_output=True, text=True, timeout=900).stdout
    rows = re.findall(r"^ *\d+ +([\d.]+) +([\d.]+)$", output, re.MULTILINE)
    theirs, ours = ([float(loss) for loss in column] for column in zip(*rows, strict=True))
    assert ours == pytest.approx(theirs, abs=2e-3)
    assert ours[-1] < ours[0] - 1
