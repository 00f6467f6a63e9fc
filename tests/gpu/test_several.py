"""Copies and collectives among GPUs. One real card gives NCCL one rank; the emulator gives it three."""

import ml_dtypes
import numpy as np
import pytest
from gpu import emulator
from gpu.cases import whole

import plait as pt
from plait.devices.gpu import collectives, device, driver
from plait.devices.gpu.card import Card


@pytest.fixture(scope="module")
def gpus(gpu):
    return [gpu, device.Gpu(1), device.Gpu(2)] if isinstance(driver.cuda(), emulator.Cuda) else list(device.present())


@pytest.fixture
def by_nccl(gpus, monkeypatch):
    """The kind of each collective that NCCL has done."""
    if driver.nccl() is None:
        pytest.skip("needs NCCL")
    kinds, real = [], collectives._exchanged
    monkeypatch.setattr(collectives, "_exchanged", lambda *given: kinds.append(given[1].attrs["kind"]) or real(*given))
    return kinds


def check(group, result, wanted):
    for member, part in zip(group.members, group.unpack(result), strict=True):
        assert part.device is member
        np.testing.assert_array_equal(part.numpy(), wanted, strict=True)


def test_a_copy_between_gpus_does_not_visit_the_host(gpu, gpus, monkeypatch):
    other = gpus[1] if len(gpus) > 1 else device.Gpu(0)
    arrays = [whole(1000, 33), whole(3, dtype=np.int8)]
    with monkeypatch.context() as patch:
        patch.delattr(Card, "download")
        copies = [(pt.asarray(array, device=gpu) + 1).to_device(other) for array in arrays]
    for copy, array in zip(copies, arrays, strict=True):
        assert copy.device is other
        np.testing.assert_array_equal(copy.numpy(), array + 1, strict=True)
    assert [pt.asarray(x, device=gpu).to_device(other).tolist() for x in ([], [b"a"])] == [[], [b"a"]]


def test_nccl_gives_numpys_results(gpus, by_nccl):
    group, size = pt.ParallelDevice(gpus[::-1]), len(gpus)
    floats = [(whole(size, 5, 3) * size).astype(t) for t in (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)]
    numbers = [*floats, whole(size, 7, dtype=np.int32), whole(size, dtype=np.int64), whole(size, 0)]
    anything = [*numbers, whole(size, 3) > 0, (whole(size, 3) * 1j).astype(np.complex64)]
    for arrays, ours, truth in [
        (numbers, pt.all_reduce, lambda x: x.sum(0)),
        (floats, lambda x: pt.all_reduce(x, "mean"), lambda x: x.astype(np.float64).mean(0)),
        (anything, pt.all_gather, lambda x: x),
        (anything, lambda x: pt.broadcast_from(x, size - 1), lambda x: x[-1]),
    ]:
        for result, array in zip(ours([group.pack(list(array)) for array in arrays]), arrays, strict=True):
            check(group, result, np.asarray(truth(array)).astype(array.dtype))
    assert by_nccl == ["sum", "mean", "gather", "broadcast"]


def test_halves_are_summed_in_float32(gpus, by_nccl):
    group = pt.ParallelDevice(gpus)
    check(group, pt.all_reduce(group.replicate(pt.asarray(np.float16(60000))), "mean"), np.float16(60000))
    assert by_nccl == ["mean"]


def test_what_nccl_does_not_offer_is_done_by_copies(gpus, by_nccl, monkeypatch):
    group, parts = pt.ParallelDevice(gpus), whole(len(gpus), 4)
    x = group.pack(list(parts))
    check(group, pt.all_reduce(group.pack(list(parts.astype(np.int16)))), parts.sum(0).astype(np.int16))
    looped = pt.function(lambda x: pt.all_reduce(pt.scan(lambda h, _: (pt.all_reduce(h), None), x, x)[0]))
    check(group, looped(x), parts.sum(0) * len(gpus) ** 4)
    for other in (pt.ParallelDevice([gpus[0]] * 2), pt.ParallelDevice([gpus[0], "CPU:0"])):
        check(other, pt.all_reduce(other.pack([parts[0], parts[0] + 1])), parts[0] * 2 + 1)
    monkeypatch.setattr(driver, "nccl", lambda: None)
    check(group, pt.all_reduce(x), parts.sum(0))
    assert by_nccl == []


def test_a_data_parallel_step_matches_numpy_and_a_failed_one_changes_nothing(gpus, by_nccl):
    group, data = pt.ParallelDevice(gpus), whole(4 * len(gpus), 3)
    w, wanted = group.replicate(pt.Variable(pt.ones(3))), np.ones(3)

    @pt.function
    def step(x):
        pt.check(pt.all(x < 1000), "too large")
        gradient = pt.grad(lambda w: pt.sum((x @ w) ** 2) / 2)(w.read())
        w.assign(w - pt.all_reduce(gradient) / 1024)

    for rows in (data, data, np.concatenate([data, data[:1]])):  # the last has uneven parts
        step(group.shard(rows))
        wanted -= rows.T @ (rows @ wanted) / 1024
    data[-1] = 1000
    with pytest.raises(pt.errors.InvalidArgument, match="too large"):
        step(group.shard(data))
    np.testing.assert_allclose([part.numpy() for part in group.unpack(w)], [wanted] * len(gpus), 1e-5)
    assert by_nccl == ["sum"] * (2 if len(gpus) > 1 else 3)
