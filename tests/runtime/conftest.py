import threading
from contextlib import contextmanager

import pytest

import plait as pt


@pytest.fixture(params=["sync", "async"])
def ctx(request):
    with pt.Context(cpus=2, executor=request.param) as context:
        yield context


@pytest.fixture
def queued():
    with pt.Context(cpus=2, executor="async") as context:
        yield context


@pytest.fixture
def both(ctx):
    return pt.ParallelDevice(["CPU:0", "CPU:1"])


@pytest.fixture
def m():
    return pt.asarray([[1.0, 2.0], [3.0, 4.0]])


@pytest.fixture
def failing(ctx):
    """Like `pytest.raises`, for an error that an async executor raises late."""

    @contextmanager
    def expect(kind, match=None):
        with pytest.raises(kind, match=match) as caught:
            yield caught
            ctx.wait()
        ctx.clear_error()

    return expect


@pytest.fixture
def gate():
    """`gate.hold()` queues an op that blocks its executor until `gate.set()`."""
    event = threading.Event()
    event.hold = lambda: pt.callback(lambda: event.wait(60), None)
    yield event
    event.set()


@pytest.fixture
def on_threads():
    def run(fn, count):
        """The results of `fn(n)` on that many threads, which start together. An error is raised here."""
        barrier, outcomes = threading.Barrier(count), [None] * count

        def work(n):
            barrier.wait()
            try:
                outcomes[n] = fn(n)
            except BaseException as error:
                outcomes[n] = error

        threads = [threading.Thread(target=work, args=(n,), daemon=True) for n in range(count)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(240)
            assert not thread.is_alive()
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return outcomes

    return run
