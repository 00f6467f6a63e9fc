"""The benchmark's transformer trains in Plait as it does in PyTorch."""

import numpy as np
import pytest

pytest.importorskip("torch")

from benchmarks.frameworks import plait, torch
from benchmarks.workloads import WORKLOADS

STEPS = 20


def losses(framework, mode):
    step = framework.prepare(WORKLOADS["transformer"].case(seed=0), mode, "cpu")
    return np.array([framework.to_numpy(step()) for _ in range(STEPS)])


@pytest.fixture(scope="module")
def expected():
    return losses(torch, "eager")


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_twenty_steps_give_the_same_losses(mode, expected):
    actual = losses(plait, mode)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4, strict=True)
    assert actual[-1] < actual[0] - 1
