"""Trains with accelerate, Trainer and peft beside the stand-in, and then asks each for ZeRO.

argv[1] says whether the drop-in comes on before or after their import. It writes into the current folder.
"""

import importlib.machinery
import os
import sys

import pytest
import torch

import opsmith.deepspeed


class WithoutDeepSpeed(importlib.machinery.PathFinder):
    """Hides the real package, in case it is installed."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name == "deepspeed" else super().find_spec(name, path, target)

    @classmethod
    def find_distributions(cls, context):
        return [] if context.name == "deepspeed" else super().find_distributions(context)


def needs_deepspeed():
    return pytest.raises(
        (ImportError, AttributeError), match=r"needs the real DeepSpeed.*\n  fix: pip install deepspeed"
    )


def new_model(seed=0):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, n_positions=8, **dropout))


TOKENS = torch.arange(8)
# The first token is never predicted. Unless it is masked, Trainer counts it in the mean.
LABELS = TOKENS.masked_fill(TOKENS == 0, -100)
DATA = [{"input_ids": TOKENS, "labels": LABELS}] * 4
RATE, STEPS = 0.1, 4


def trained_by_a_plain_loop(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for _ in range(STEPS):
        model(TOKENS[None], labels=LABELS[None]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def new_trainer(model, **options):
    from transformers import Trainer, TrainingArguments

    plain = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    arguments = TrainingArguments(
        "run", max_steps=STEPS, save_steps=2, per_device_train_batch_size=1, report_to=[], **plain, **options
    )
    return Trainer(model, arguments, train_dataset=DATA)


def check_accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(), new_model()
    prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=RATE))
    for _ in range(STEPS):
        accelerator.backward(prepared(TOKENS[None], labels=LABELS[None]).loss)
        optimizer.step()
        optimizer.zero_grad()
    assert accelerator.unwrap_model(prepared) is model
    accelerator.save_state("state", safe_serialization=False)
    accelerator.save(accelerator.get_state_dict(prepared), "weights.pt")
    torch.testing.assert_close(torch.load("weights.pt"), trained_by_a_plain_loop(new_model()))


def check_trainer():
    expected = trained_by_a_plain_loop(new_model())
    trainer = new_trainer(new_model())
    trainer.train()
    trainer.save_model("saved")
    torch.testing.assert_close(type(trainer.model).from_pretrained("saved").state_dict(), expected)

    resumed = new_trainer(new_model(seed=1))
    resumed.train(resume_from_checkpoint="run/checkpoint-2")
    torch.testing.assert_close(resumed.model.state_dict(), expected)


def check_peft():
    from peft import LoraConfig, PeftModel, get_peft_model

    def with_lora():
        return get_peft_model(new_model(), LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))

    trainer = new_trainer(with_lora())
    trainer.train()
    trainer.save_model("adapter")
    loaded = PeftModel.from_pretrained(new_model(), "adapter")
    torch.testing.assert_close(loaded.state_dict(), trained_by_a_plain_loop(with_lora()))


def check_zero_is_refused():
    from accelerate import Accelerator, DeepSpeedPlugin
    from accelerate.state import AcceleratorState
    from transformers.integrations import deepspeed as integration

    def zero(stage):
        return {"zero_optimization": {"stage": stage}, "train_micro_batch_size_per_gpu": 1, "train_batch_size": 1}

    model = new_model()
    AcceleratorState._reset_state(reset_partial_state=True)
    with needs_deepspeed():
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(zero_stage=2))
        accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=RATE), torch.utils.data.DataLoader(DATA))
    AcceleratorState._reset_state(reset_partial_state=True)
    with needs_deepspeed():
        new_trainer(model, deepspeed=zero(2)).train()
    with needs_deepspeed():
        _kept_alive = integration.HfDeepSpeedConfig(zero(3))
        type(model).from_pretrained("saved")


if __name__ == "__main__":
    # Older versions of transformers put more than tensors in their checkpoints.
    os.environ.update(CUDA_VISIBLE_DEVICES="", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1")
    sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = WithoutDeepSpeed
    if sys.argv[1] == "after":
        import transformers.modeling_utils  # noqa: F401
        from accelerate.utils import is_deepspeed_available

        assert not is_deepspeed_available()
    opsmith.deepspeed.enable()
    from accelerate.utils import is_deepspeed_available

    assert is_deepspeed_available()
    check_accelerate()
    check_trainer()
    check_peft()
    check_zero_is_refused()
