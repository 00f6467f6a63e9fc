import pytest

pytest.importorskip("torch")

from benchmarks.frameworks import plait, torch
from benchmarks.measure import difference
from benchmarks.wide import WIDE
from benchmarks.workloads import leaves


@pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")  # from inside torch.func.jvp
@pytest.mark.parametrize("name", WIDE)
def test_a_program_agrees_with_torch(name):
    case = WIDE[name].case(seed=1, scale="small")
    actual, expected = (
        list(map(framework.to_numpy, leaves(framework.prepare(case, mode, "cpu")())))
        for framework, mode in ((plait, "compiled"), (torch, "eager"))
    )
    assert difference(actual, expected) <= case.tolerance
