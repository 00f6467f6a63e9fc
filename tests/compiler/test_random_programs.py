import functools
import itertools

import numpy as np
import pytest
import random_programs
from processes import python
from random_programs import Program, assert_same, check

from plait.base.errors import InvalidArgument
from plait.compiler.cpu import target


@pytest.mark.parametrize("seed", range(80))
def test_eager_compiled_and_numpy_agree(seed):
    check(seed)


@functools.cache
def large_seeds():
    """Programs with enough work to share among threads: some exact, and some whose sums round."""

    def large(is_smooth):
        with np.errstate(all="ignore"):
            for seed in itertools.count(101, 2):
                program = Program(seed)
                if program.is_smooth == is_smooth and sum(x.arrays[0].size for x in program.items) > 300_000:
                    yield seed

    return [*itertools.islice(large(False), 5), *itertools.islice(large(True), 3)]


def digests(**environment):
    source = f"""
        import hashlib, numpy as np, plait as pt
        from random_programs import check
        print([check(seed, modes=["compiled"]) for seed in {large_seeds()}])
        x = pt.asarray(np.random.default_rng(0).standard_normal((3001, 130), np.float32))
        sums = lambda x: [x.sum(), x.sum(0), x.sum(1), x.T @ x, x[:300] @ x[:200].T, pt.var(x, 0), pt.nn.softmax(x)]
        print([hashlib.sha256(y.numpy().tobytes()).hexdigest() for y in pt.function(sums)(x)])
    """
    return python(source, **environment)


def test_the_bits_do_not_depend_on_the_number_of_threads():
    assert digests(PLAIT_THREADS=1) == digests(PLAIT_THREADS=2) == digests(PLAIT_THREADS=3)


def test_programs_agree_when_held_to_avx2(monkeypatch):
    monkeypatch.setenv("PLAIT_CPU", "avx2")
    try:
        assert target.host().vector_bytes == 32
    except InvalidArgument:
        pytest.skip("this processor has no AVX2")
    seeds = [*large_seeds(), *range(200, 230)]
    python(f"from random_programs import check; [check(seed, modes=['compiled']) for seed in {seeds}]")


def test_programs_agree_when_they_overflow_every_cache():
    python(f"import random_programs as r; r.shrink_caches(); [r.check(n, modes=['compiled']) for n in {large_seeds()}]")


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([0.0], [-0.0]), ([np.nan], [1.0]), ([1.0], [np.nextafter(1, 2)]), ([1.0], [1]), ([1.0], [[1.0]])],
)
def test_the_comparison_is_strict(actual, expected):
    with pytest.raises(AssertionError):
        assert_same(np.array(actual), np.array(expected), "result")


def test_a_wrong_op_is_caught(monkeypatch):
    monkeypatch.setattr(random_programs.pt, "maximum", random_programs.pt.minimum)
    with pytest.raises(AssertionError, match="differ"):
        for seed in range(0, 80, 2):
            check(seed, modes=["eager"])
