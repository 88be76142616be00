"""OffloadAdamW under transformers' Trainer."""

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from opsmith.optim import OffloadAdamW


def fit(device, folder, make_optimizer, max_grad_norm, resume=None):
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 40, "n_positions": 8}
    model = GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)).to(device)
    arguments = TrainingArguments(
        str(folder),
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=max_grad_norm,
        use_cpu=device == "cpu",
        report_to=[],
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(40, (16, 8))]
    optimizer = make_optimizer(model.parameters())
    Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None)).train(resume)
    return model.state_dict()


@pytest.mark.parametrize(("release", "own_limit"), [(False, False), (True, False), (True, True)])
def test_trainer_trains_and_resumes_as_with_torch(device, tmp_path, release, own_limit):
    settings = {"lr": 0.01, "eps": 1e-4}
    options = {"release_gradients": release, "max_grad_norm": 0.5 if own_limit else None}

    def offloaded(folder, resume=None):
        limit = 0 if own_limit else 0.5
        return fit(device, folder, lambda params: OffloadAdamW(params, **settings, **options), limit, resume)

    want = fit(device, tmp_path / "torch", lambda params: torch.optim.AdamW(params, **settings), 0.5)
    torch.testing.assert_close(offloaded(tmp_path / "whole"), want)
    torch.testing.assert_close(offloaded(tmp_path / "resumed", str(tmp_path / "whole" / "checkpoint-2")), want)
