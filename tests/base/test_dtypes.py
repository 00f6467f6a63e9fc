import copy
import itertools

import numpy as np
import pytest

import plait as pt
from plait.base.dtypes import BY_NAME, INEXACT, INTEGER, as_dtype, promote

NUMBERS = [dtype for dtype in BY_NAME.values() if dtype is not pt.string]


@pytest.mark.parametrize("dtype", NUMBERS)
def test_spellings_and_limits(dtype):
    native = np.dtype(dtype)
    assert (native.name, native.itemsize) == (dtype.name, dtype.itemsize)
    assert all(as_dtype(each) is dtype for each in (dtype.name, native, native.type, copy.deepcopy(dtype)))
    assert dtype == native and all(other != native for other in NUMBERS if other is not dtype)
    if dtype.kind in INTEGER:
        assert dtype.limits == (np.iinfo(native).min, np.iinfo(native).max)


@pytest.mark.parametrize("bad", ["float", None, 3, list, np.dtype("datetime64[s]")])
def test_what_is_no_dtype_is_refused(bad):
    with pytest.raises(pt.errors.InvalidArgument):
        as_dtype(bad)


def test_promotion_is_numpys_except_that_float64_never_appears_unasked():
    for a, b in itertools.product(NUMBERS, repeat=2):
        if pt.uint64 in (a, b) and "int" in (a.kind, b.kind):
            with pytest.raises(pt.errors.InvalidArgument, match="astype"):
                promote(a, b)
        elif (a.kind in INEXACT) != (b.kind in INEXACT):
            assert promote(a, b) is (a if a.kind in INEXACT else b)
        elif pt.bfloat16 in (a, b) and a is not b:
            assert promote(a, b) == np.result_type(np.float32, b if a is pt.bfloat16 else a)
        else:
            assert promote(a, b) == np.promote_types(a, b)
    with pytest.raises(pt.errors.InvalidArgument):
        promote(pt.string, pt.int8)


@pytest.mark.parametrize("run", [lambda fn: fn, pt.function], ids=["eager", "compiled"])
def test_scalars_take_the_tensors_dtype(run):
    def mix(small, half):
        return [small + 1, small * np.int64(2), small + 0.5, small / small, half * np.float64(2), half + small]

    results = run(mix)(pt.ones(2, dtype=pt.int8), pt.ones(2, dtype=pt.float16))
    assert [x.dtype for x in results] == [pt.int8, pt.int8, pt.float32, pt.float32, pt.float16, pt.float16]


@pytest.mark.parametrize(
    ("shape", "error"),
    [
        ((-1,), ValueError),
        ((1,) * 65, ValueError),
        (("a b",), ValueError),
        ((1.5,), TypeError),
        ((2**60,), MemoryError),
    ],
)
def test_a_bad_shape_is_refused(shape, error):
    with pytest.raises(error) as caught:
        pt.Spec(shape, pt.float32)
    assert isinstance(caught.value, pt.errors.Error)
