"""A small CNN with batch norm trains as it does in PyTorch, under each optimizer."""

import numpy as np
import pytest

import plait as pt

torch = pytest.importorskip("torch")
STEPS = 8


@pytest.mark.parametrize("stage", [lambda f: f, pt.function], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.8, "nesterov": True}),
        ("Adam", {"betas": (0.8, 0.95)}),
        ("AdamW", {"weight_decay": 0.2}),
    ],
)
def test_training_with_a_schedule_and_clipping(stage, name, settings):
    pt.random.seed(0)
    conv, norm = pt.nn.Conv2d(2, 5, 3, bias=False, dtype=pt.float64), pt.nn.BatchNorm(5, dtype=pt.float64)
    ours = pt.nn.Sequential(conv, norm, pt.nn.relu, lambda x: x.mean((1, 2)))
    theirs = torch.nn.Sequential(
        torch.nn.Conv2d(2, 5, 3, padding=1, bias=False),
        torch.nn.BatchNorm2d(5),
        torch.nn.ReLU(),
        torch.nn.AdaptiveAvgPool2d(1),
        torch.nn.Flatten(),
    ).double()
    theirs[0].weight.data = torch.tensor(conv.weight.numpy().transpose(3, 2, 0, 1))
    optimizer = getattr(pt.optim, name)(ours, lr=pt.optim.cosine_decay(0.1, STEPS), **settings)
    peer = getattr(torch.optim, name)(theirs.parameters(), lr=0.1, **settings)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(peer, STEPS)

    @stage
    def step(x, y):
        grads = pt.grad(lambda model: pt.nn.cross_entropy(model(x), y))(ours)
        optimizer.update(pt.optim.clip_by_global_norm(grads, 0.25))

    rng = np.random.default_rng(0)
    for _ in range(STEPS):
        x, y = rng.normal(size=(6, 4, 4, 2)), rng.integers(0, 5, 6)
        step(x, y)
        peer.zero_grad()
        torch.nn.functional.cross_entropy(theirs(torch.tensor(x).movedim(-1, 1)), torch.tensor(y)).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.25)
        peer.step()
        schedule.step()
    actual = [pt.permute_dims(conv.weight, (3, 2, 0, 1)), norm.scale, norm.bias, norm.mean, norm.variance]
    for mine, wanted in zip(actual, list(theirs.state_dict().values())[:5], strict=True):
        np.testing.assert_allclose(mine.numpy(), wanted.numpy(), atol=1e-5, strict=True)  # it adds 1e-6 to the norm
