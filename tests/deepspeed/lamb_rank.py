"""One rank: trains with the config's "Lamb" in the folder argv[1], beside the formula in float64."""

import sys
from pathlib import Path

import torch
import zero_rank


def reference():
    lr, (beta1, beta2), eps, decay = zero_rank.SETTINGS.values()
    model = zero_rank.make_model().double()
    params = list(model.parameters())
    moments = [torch.zeros(2, *param.shape, dtype=torch.float64) for param in params]
    for step, (x, y) in enumerate(zero_rank.batches(), 1):
        grads = torch.autograd.grad(torch.nn.functional.mse_loss(model(x.double()), y.double()), params)
        for param, grad, (m, v) in zip(params, grads, moments, strict=True):
            m.lerp_(grad, 1 - beta1)
            v.lerp_(grad * grad, 1 - beta2)
            update = m / (v.sqrt() + eps) + decay * param.data
            ratio = (param.data.norm() / update.norm()).clamp(0.01, 10)
            param.data -= lr * (1 - beta2**step) ** 0.5 / (1 - beta1**step) * ratio * update
    return [param.detach().float() for param in params]


def main():
    import opsmith

    opsmith.deepspeed.enable()
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": zero_rank.BATCH, "gradient_clipping": 0}
    config["optimizer"] = {"type": "Lamb", "params": zero_rank.SETTINGS}
    with zero_rank.process_group((Path(sys.argv[1]) / "store").as_uri()):
        model = zero_rank.make_model()
        engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
        torch.testing.assert_close(zero_rank.train(engine), reference(), rtol=0, atol=2e-6)


if __name__ == "__main__":
    main()
