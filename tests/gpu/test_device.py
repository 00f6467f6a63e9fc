"""What a GPU promises besides right numbers."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu.cases import DTYPES, edge_pairs, normal, whole

import plait as pt
from benchmarks.frameworks import plait as programs
from benchmarks.workloads import WORKLOADS
from plait.devices.gpu import driver


@pytest.fixture
def here(gpu):
    with pt.device(gpu):
        yield gpu


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_copies_keep_every_bit(here, dtype):
    array = edge_pairs(dtype, 600)[0].reshape(20, 30).T
    assert pt.asarray(array).numpy().tobytes() == array.tobytes()


def test_a_copy_of_several_pieces(here):
    array = np.arange(2_500_001, dtype=np.int32)
    np.testing.assert_array_equal(pt.asarray(array).numpy(), array)


def test_strings_and_complex_numbers_work(here):
    assert pt.asarray(np.array([b"p\0q\0", b"r"], object))[0].item() == b"p\0q\0"
    assert pt.function(lambda z: z * z + 1)(pt.asarray([1 + 2j])).tolist() == [-2 + 4j]


def test_mixed_operands_run_on_the_gpu(gpu):
    total = pt.asarray([1, 2], device=gpu) + pt.asarray([10, 20])
    assert (total.device, total.to_device("CPU:0").tolist()) == (gpu, [11, 22])


def test_variables_are_updated_in_place_and_earlier_reads_stay(here):
    v = pt.Variable(pt.zeros(5))
    step = pt.function(lambda x: v.assign(v * 2 + x))
    step(pt.ones(5))
    earlier = v.read()
    step(pt.ones(5))
    address = v._value.payload.ptr
    step(pt.ones(5))
    assert (earlier.tolist(), v.tolist(), v._value.payload.ptr) == ([1] * 5, [7] * 5, address)


def test_a_reshaped_tensor_is_not_overwritten(here):
    x = pt.asarray([1, 2, 3, 4])
    square = pt.reshape(x, (2, 2))
    x[1] = 9
    assert (x.tolist(), square.tolist()) == ([1, 9, 3, 4], [[1, 2], [3, 4]])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_failed_check_raises_and_changes_no_variable(here, compiled):
    cache, count, w = pt.Variable(pt.zeros((2, 4))), pt.Variable(0), pt.Variable(pt.ones((210, 210)))

    def step(position, x):
        pt.check(pt.all(x > 0), "x must be positive")
        cache[:, position] = x
        w.assign(w @ pt.eye(210) + 1)
        count.assign_add(1)

    run, x = pt.function(step) if compiled else step, pt.asarray([1.0, 2.0])
    run(pt.asarray(1), x)
    with pytest.raises(pt.errors.OutOfRange, match=r"test_device.py.*index 4 is out of range"):
        run(pt.asarray(4), x)
    with pytest.raises(pt.errors.InvalidArgument, match="x must be positive"):
        run(pt.asarray(0), -x)
    run(pt.asarray(-1), x * 3)
    assert (cache.tolist(), count.item(), w.numpy().max()) == ([[0, 1, 0, 3], [0, 2, 0, 6]], 2, 3)


def test_a_replay_follows_its_arguments_and_keeps_earlier_results(here):
    w = whole(256, 256)
    f = pt.function(lambda x, w: pt.sum(pt.nn.relu((x + 1) @ w) @ w, axis=0) + pt.sum(x @ w))
    arrays = [whole(200, 256, high=2) * n % 2 for n in range(4)]
    inputs, weights = list(map(pt.asarray, arrays)), pt.asarray(w)
    results = [f(x, weights) for x in inputs * 2]
    for x, result in zip(arrays * 2, results, strict=True):
        np.testing.assert_allclose(result.numpy(), (np.maximum((x + 1) @ w, 0) @ w).sum(0) + (x @ w).sum(), 1e-5, 8)


def test_an_interrupt_leaves_all_variables_changed_or_none(here, monkeypatch):
    a, b = pt.Variable(pt.zeros(3)), pt.Variable(pt.zeros(7))
    step = pt.function(lambda i: (a.assign_add(1), b.assign_add(1), b[i])[-1])
    index = pt.asarray(0)
    step(index)
    call, interrupts = driver.call, [KeyboardInterrupt]

    def interrupted(name, *arguments):
        if name == "cuEventSynchronize" and interrupts:
            raise interrupts.pop()
        call(name, *arguments)

    earlier = a.read()  # so that one variable is replaced and the other overwritten
    monkeypatch.setattr(driver, "call", interrupted)
    with pytest.raises(KeyboardInterrupt):
        step(index)
    assert (earlier.tolist(), a.tolist(), b.tolist()) == ([1] * 3, [2] * 3, [2] * 7)


def test_named_sizes(here):
    f = pt.function(lambda x: x - pt.sum(x, axis=0), signature=[pt.Spec(("n", 3), pt.float32)])
    for rows in (7, 1, 0, 40, 7):
        x = whole(rows, 3)
        np.testing.assert_array_equal(f(pt.asarray(x)).numpy(), x - x.sum(0))


def test_random_bits_are_the_cpus(gpu):
    def draws(device):
        generator = pt.random.Generator(3)
        with pt.device(device):
            draw = pt.function(lambda: generator.uniform((999,)))
            return [draw().tolist(), draw().tolist(), generator.integers(0, 99, (9,)).tolist()]

    assert draws(gpu) == draws(None)


def test_running_out_of_memory_leaves_the_device_usable(here):
    with pytest.raises(pt.errors.ResourceExhausted, match="GPU:0 has no memory"):
        pt.function(lambda x: pt.broadcast_to(x, (1 << 24, 1 << 16)) + 1)(pt.ones(1))
    assert (pt.ones(2) + 1).tolist() == [2, 2]


def test_threads_share_a_function(gpu):
    f, barrier = pt.function(lambda x: x - pt.sum(x * 2) + pt.max(x[1:] * 3)), threading.Barrier(4)
    f(pt.asarray(whole(50), device=gpu))

    def work(n):
        barrier.wait()
        return [f(pt.asarray(np.full(50, n, np.float32), device=gpu))[0].item() for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[-96 * n] * 20 for n in range(4)]


def test_cache_stats_count_its_kernels(here):
    context, x, f = pt.context(), pt.asarray(whole(13)), pt.function(lambda x: x * x - 17)
    context.clear_caches()
    before = context.cache_stats()
    f(x)
    after = context.cache_stats()
    assert after["kernels"] == before["kernels"] + 1 and after["bytes"] > before["bytes"]
    context.clear_caches()
    assert context.cache_stats()["kernels"] == before["kernels"]


def losses(device, name, mode="compiled", steps=6):
    with pt.device(device):
        step = programs.prepare(WORKLOADS[name].case(0), mode, "cpu")
        return [step().item() for _ in range(steps)]


def test_training_matches_the_cpu(gpu):
    np.testing.assert_allclose(losses(gpu, "mlp_small", steps=2), losses(None, "mlp_small", steps=2), 1e-5)


class TestOnHardware:
    @pytest.fixture(autouse=True)
    def _scope(self, real_gpu):
        with pt.device(real_gpu):
            yield

    @pytest.mark.parametrize("mode", ["compiled", "eager"])
    @pytest.mark.parametrize("name", ["transformer", "cnn", "mlp_large"])
    def test_training_matches_the_cpu_and_repeats_exactly(self, real_gpu, name, mode):
        found = losses(real_gpu, name, mode)
        np.testing.assert_allclose(found, losses(None, name), 1e-4)
        assert found == losses(real_gpu, name, mode)

    def test_long_sums_are_accurate(self):
        x = pt.full((20_000_000, 2), 0.3)
        for total in (pt.sum(x, axis=0), pt.sum(x.mT, axis=1), pt.cumulative_sum(x, axis=0)[-1]):
            np.testing.assert_allclose(total.numpy(), 6e6, 1e-6)
        h = pt.full((3000,), 50, dtype=pt.float16)
        assert (pt.mean(h).item(), pt.sum(h).item(), pt.sum(pt.ones(1536, dtype=pt.bfloat16)).item()) == (
            50,
            np.inf,
            1536,
        )

    def test_more_elements_than_32_bits_count(self):
        z = pt.zeros(2**31 + 9, dtype=pt.int8)
        z[-2] = 5
        assert (pt.argmax(z).item(), pt.sum(z).item()) == (2147483655, 5)

    def test_many_additions_at_one_index_are_accurate_and_repeat(self):
        index, weights = pt.asarray(whole(300_000, low=0, high=3, dtype=np.int64)), pt.asarray(normal(300_000) + 1)
        gradient = pt.function(pt.grad(lambda x: pt.sum(x[index] * weights)))
        found = gradient(pt.zeros(4)).tolist()
        np.testing.assert_allclose(found, np.bincount(index.numpy(), weights.numpy(), 4), 1e-6)
        assert all(gradient(pt.zeros(4)).tolist() == found for _ in range(5))

    def test_a_singular_matrix_raises_as_on_the_cpu(self):
        with pytest.raises(np.linalg.LinAlgError):
            pt.linalg.inv(pt.zeros((100, 100)))

    def test_memory_is_given_back(self, real_gpu):
        def in_use():
            pt.context().clear_caches()
            gc.collect()
            return real_gpu.card.pool.used_bytes()

        before = in_use()
        for size in range(3):
            pt.function(lambda x: x / pt.sum(x))(pt.ones(1_000_000 + size))
        assert in_use() <= before

    @pytest.mark.parametrize("peer", ["cupy", "torch"])
    def test_dlpack_shares_in_stream_order(self, peer):
        other = pytest.importorskip(peer)
        stream = other.cuda.Stream() if peer == "torch" else other.cuda.Stream(non_blocking=True)
        slow = pt.function(lambda x: x @ x @ x / 4096**2)
        x = pt.ones((4096, 4096))
        slow(x * 0)
        y = slow(x)
        with other.cuda.stream(stream) if peer == "torch" else stream:
            theirs = other.from_dlpack(y)
            assert (theirs.data_ptr() if peer == "torch" else theirs.data.ptr) == y._value.payload.ptr
            product = theirs @ theirs
            back, strided = pt.from_dlpack(product), pt.from_dlpack(product[1:, 1::2])
        assert (back.device.type, pt.min(back).item(), pt.min(strided).item()) == ("GPU", 4096, 4096)
        back[0, 0] = y[0, 0] = 7
        assert (float(theirs[0, 0]), float(product[0, 0])) == (1, 4096)
