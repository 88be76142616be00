"""One rank: trains with ZenFlow's overlapped step in the folder argv[1], then kills the worker."""

import contextlib
import os
import sys
from pathlib import Path

import pytest
import torch
import zero_rank

if "WORKER_DIES_AT_IMPORT" in os.environ:
    sys.exit(3)


def adamw(p, g, m, v, step):
    lr, (beta1, beta2), eps, decay = zero_rank.SETTINGS.values()
    m.mul_(beta1).add_((1 - beta1) * g)
    v.mul_(beta2).add_((1 - beta2) * g * g)
    return p * (1 - lr * decay) - lr * m / (1 - beta1**step) / ((v / (1 - beta2**step)).sqrt() + eps)


@contextlib.contextmanager
def checking_each_step(optimizer):
    """Has every step that the engine submits compared with the formula, before it can touch the inputs again."""
    from deepspeed.ops.op_builder import CPUAdamBuilder

    op, checked = CPUAdamBuilder().load(), []
    submit, wait = op.zenflow_adam_submit, op.zenflow_adam_wait
    (param,) = optimizer.single_partition_of_fp32_groups
    moments = torch.zeros(2, 2, len(param), dtype=torch.float64)

    def checked_submit(ctrl, slot, step, *settings):
        expected = adamw(param.detach().double(), param.overlap_grad[slot].double(), *moments[slot], step)
        submit(ctrl, slot, step, *settings)
        assert wait(ctrl, 300)
        torch.testing.assert_close(param.stale_param.double(), expected, rtol=0, atol=1e-6)
        checked.append(param.stale_param.clone())

    op.zenflow_adam_submit, op.zenflow_adam_wait = checked_submit, lambda ctrl, seconds: True
    try:
        yield checked
    finally:
        op.zenflow_adam_submit, op.zenflow_adam_wait = submit, wait


def train(engine):
    for x, y in 2 * list(zero_rank.batches()):
        engine.backward(torch.nn.functional.mse_loss(engine(x.to(engine.device)), y.to(engine.device)))
        engine.step()


def main():
    import opsmith

    # Here, so that the spawned worker does not start with the drop-in on.
    opsmith.deepspeed.enable()
    import deepspeed

    zenflow = {"overlap_step": True, "update_interval": 2, "topk_ratio": 0.2}
    zenflow |= {"select_strategy": "step", "select_interval": 2}
    config = {
        "train_micro_batch_size_per_gpu": zero_rank.BATCH,
        "optimizer": {"type": "AdamW", "params": zero_rank.SETTINGS},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "zenflow": zenflow},
        "zero_allow_untested_optimizer": True,
    }
    config["zero_optimization"] |= {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    with zero_rank.process_group((Path(sys.argv[1]) / "store").as_uri()):
        model = zero_rank.make_model()
        engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
        with checking_each_step(engine.optimizer) as checked:
            train(engine)
        assert len(checked) >= 4 and not torch.equal(checked[-2], checked[-1])
        # Now with the steps overlapped. The check took the last completion, so the engine must skip a wait.
        engine.optimizer.first_update_round_after_warmup = True
        train(engine)
        assert not torch.equal(engine.optimizer.single_partition_of_fp32_groups[0].stale_param, checked[-1])
        engine.optimizer.process.kill()
        with pytest.raises(RuntimeError, match="ended before it finished the step"):
            train(engine)
        os.environ["WORKER_DIES_AT_IMPORT"] = "1"
        with pytest.raises(RuntimeError, match="ended as it started, with status 3"):
            deepspeed.runtime.zenflow.zenflow_utils.start_optimizer_process(engine.optimizer)


if __name__ == "__main__":
    main()
