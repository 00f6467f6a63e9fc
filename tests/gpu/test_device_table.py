"""A GPU beside the other kinds of device, and behind a worker."""

import functools

import device_table
import numpy as np
import pytest
from device_table import one_by_one, through, together
from gpu import emulator

import plait as pt
from plait.cluster.launch import local
from plait.devices.gpu import driver

KINDS = {
    "gpu": one_by_one,
    "custom over gpu": lambda gpu: one_by_one(through(gpu)),
    "parallel, repeated": lambda gpu: together(pt.ParallelDevice([gpu, gpu])),
    "parallel, gpu and cpu": lambda gpu: together(pt.ParallelDevice([gpu, "CPU:0"])),
    "parallel, cpu and gpu": lambda gpu: together(pt.ParallelDevice(["CPU:0", gpu])),
}


@functools.cache
def expected(transform):
    with pt.Context():
        return device_table.expected(transform)


def check(run, transforms):
    for transform in transforms:
        for got, want in zip(device_table.results(run, transform), expected(transform), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, err_msg=transform, strict=True)


@pytest.mark.parametrize("executor", ["sync", "async"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_gives_the_same_results(gpu, kind, executor):
    with pt.Context(executor=executor):
        check(KINDS[kind](gpu), device_table.TRANSFORMS)


def test_a_queued_failure_comes_late_and_changes_no_variable(gpu):
    x, total = pt.asarray([1, 2, 3], device=gpu), pt.Variable(0, device=gpu)
    with pt.Executor("async") as executor:
        bad = x[x]
        with pytest.raises(pt.errors.OutOfRange, match="index 3"):
            total.assign(pt.sum(bad))
            executor.wait()
        executor.clear_error()
        assert (total.item(), pt.sum(x).item()) == (0, 6)


def test_workers_serve_their_gpus(gpu, monkeypatch):
    if isinstance(driver.cuda(), emulator.Cuda):
        start = "import pytest, gpu.emulator; gpu.emulator.install(pytest.MonkeyPatch()); "
        monkeypatch.setattr(local, "_PROGRAM", start + local._PROGRAM)
    with pt.Context() as context, pt.cluster.local(workers=2):
        first, second = (context.find(f"/job:worker/task:{task}/device:GPU:0") for task in range(2))
        both = pt.ParallelDevice([first, second])
        check(together(both), ["function"])
        total = pt.Variable([1.0, 2.0], device=first)
        step = pt.function(lambda x: total.assign_add(x))
        for source in (second, gpu, second):
            step(pt.asarray([10.0, 20.0], device=source))
        assert (total.device, total.to_device(gpu).tolist()) == (first, [31, 62])
        assert [x.tolist() for x in both.unpack(pt.all_reduce(both.pack([total.read(), [1.0, 1.0]])))] == [[32, 63]] * 2
        with pytest.raises(pt.errors.OutOfRange, match="task:0/device:GPU:0"):
            total[pt.asarray(2, device=first)].item()
