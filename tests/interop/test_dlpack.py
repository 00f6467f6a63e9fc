import ctypes
import weakref

import numpy as np
import pytest
from op_table import ALL

import plait as pt
from plait.array.dlpack import _header

torch = pytest.importorskip("torch")


def address(x):
    return x.numpy().ctypes.data


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_round_trips_share_memory(name, shape):
    x = pt.ones(shape, dtype=getattr(pt, name))
    theirs = torch.from_dlpack(x)
    assert (theirs.dtype, theirs.shape, theirs.data_ptr()) == (getattr(torch, name), shape, address(x))
    for back in [pt.from_dlpack(theirs), *([] if name == "bfloat16" else [pt.from_dlpack(np.from_dlpack(x))])]:
        assert (back.dtype, address(back), back.tolist()) == (x.dtype, address(x), np.ones(shape).tolist())
    assert x.__dlpack_device__() == (1, 0)


BASE = np.arange(24.0).reshape(4, 6)
VIEWS = {
    "transposed": BASE.T,
    "reversed": np.flip(BASE, 1),
    "offset": BASE[1:, 2::3],
    "broadcast": np.broadcast_to(BASE[0], (3, 6)),
    "odd stride on one element": np.lib.stride_tricks.as_strided(BASE, (1, 6), (-8000, 8)),
    "empty": np.lib.stride_tricks.as_strided(BASE, (0, 6), (-8000, 0)),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_layout_comes_in_shared_and_goes_out_safely(view):
    x = pt.from_dlpack(view, copy=False)
    assert not view.size or address(x) == view.ctypes.data
    for result in (x + 1, pt.function(lambda x: x + 1)(x), torch.from_dlpack(x) + 1, np.from_dlpack(x) + 1):
        assert result.tolist() == (view + 1).tolist()


def test_what_a_consumer_writes_reaches_no_unrelated_tensor():
    for shape in [(), (1,), (3,)]:
        torch.from_dlpack(pt.zeros(shape)).add_(1)
        assert not pt.any(pt.zeros(shape))
    spread = pt.broadcast_to(pt.asarray([1.0, 2.0]), (2, 2))
    theirs = torch.from_dlpack(spread)
    theirs[0, 0] = 9
    assert (theirs.tolist(), spread.tolist()) == ([[9, 2], [1, 2]], [[1, 2], [1, 2]])


@pytest.mark.parametrize("size", [3, 100_000])
def test_shared_memory_is_never_overwritten(size):
    source = np.zeros(size, np.float32)
    tensors = [pt.from_dlpack(source), pt.zeros(size) + 0, pt.Variable(source)]
    seen = [source, *map(torch.from_dlpack, tensors[1:])]
    pt.function(lambda: tensors[2].assign_add(1))()
    for x in tensors:
        x[0] = 5
        x += 1
        assert x[0] == 6
    assert not any(each.any() for each in seen)


def test_memory_lives_until_both_sides_drop_it():
    source = np.arange(3.0)
    alive, x = weakref.ref(source), pt.from_dlpack(source)
    theirs = torch.from_dlpack(x)
    del source, x
    assert alive() is not None
    assert theirs.tolist() == [0, 1, 2]
    del theirs
    assert alive() is None


def test_copy_is_obeyed():
    x = pt.asarray([1.0, 2.0])
    assert address(x) not in (np.from_dlpack(x, copy=True).ctypes.data, address(pt.from_dlpack(x, copy=True)))
    assert address(pt.from_dlpack(BASE, copy=True)) != BASE.ctypes.data
    crooked = np.zeros(17, np.uint8)[1:].view(np.float64)
    assert pt.from_dlpack(crooked).numpy().flags.aligned
    for refused in (
        lambda: pt.flip(x).__dlpack__(copy=False),
        lambda: pt.from_dlpack(crooked, copy=False),
        lambda: x.__dlpack__(dl_device=(2, 0)),
        pt.asarray([b"a"]).__dlpack__,
    ):
        with pytest.raises(BufferError):
            refused()


class OldProducer:
    """It takes no arguments, and `change` edits what it gives."""

    def __init__(self, change, device=(1, 0)):
        self.change, self.__dlpack_device__ = change, lambda: device

    def __dlpack__(self):
        capsule = BASE.__dlpack__()
        self.change(_header(capsule))
        return capsule


def field(header, number):
    """The pointer to the shape, the pointer to the strides, or the offset in bytes."""
    return ctypes.c_int64.from_address(ctypes.addressof(header) + 24 + 8 * number)


def set_rows(rows):
    return lambda header: setattr(ctypes.c_int64.from_address(field(header, 0).value), "value", rows)


def test_an_old_producer_may_give_an_offset_and_no_strides():
    def change(header):
        set_rows(3)(header)
        field(header, 1).value, field(header, 2).value = 0, 48

    assert pt.from_dlpack(OldProducer(change)).tolist() == BASE[1:].tolist()


@pytest.mark.parametrize(
    "producer",
    [
        OldProducer(lambda header: setattr(header, "code", 99)),
        OldProducer(lambda header: setattr(header, "lanes", 4)),
        OldProducer(lambda header: setattr(header, "ndim", -1)),
        OldProducer(set_rows(-1)),
        OldProducer(set_rows(2**54)),
        OldProducer(set_rows(4), device=(7, 0)),
    ],
)
def test_what_cannot_be_a_tensor_is_refused(producer):
    with pytest.raises(BufferError):
        pt.from_dlpack(producer)
