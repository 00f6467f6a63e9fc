"""Running ops on another thread, in the order in which they were issued.

A queued op's results are values whose handler is the executor. When the op has run, each becomes the device's value
in place; if it fails, the handler becomes the error. So no short cut, which asks for the device, ever sees one.
"""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from weakref import WeakSet

import numpy as np

from plait.base.errors import Cancelled, Error, FailedPrecondition, InvalidArgument, user_line
from plait.base.forking import after_fork
from plait.core import context, dispatch, scope
from plait.core.cancellation import POLL_SECONDS, Cancellation
from plait.core.graph import Graph
from plait.core.handler import Attrs, Device, Handler, Values
from plait.core.spec import Spec
from plait.core.value import Value, blank_value

if TYPE_CHECKING:
    from plait.core.op import Op

MODES = ("sync", "async")
MAX_QUEUED = 1024

_MARKER = Spec((), bool)
_executors: WeakSet["Executor"] = WeakSet()


class _Job(NamedTuple):
    run: Callable[..., Any]
    """From the inputs to the results. For a short cut, from their payloads to the one result's payload."""
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    cancellations: tuple[Cancellation, ...]
    kind: str = "op"
    """Or "short cut", "transfer", or "commit": the writes of a call, which happen if and only if it ran."""
    fallbacks: Sequence[Value] = ()
    """What the outputs become if the job fails or is dropped, in place of the error."""


class _Unsettled(Handler):
    def to_numpy(self, value: Value) -> np.ndarray:
        return self.settled(value).handler.to_numpy(value)

    def payload_of(self, value: Value) -> Any:
        return self.settled(value).handler.payload_of(value)


class _Failed(_Unsettled):
    """The handler of a result that could not be computed."""

    def __init__(self, error: BaseException, executor: "Executor") -> None:
        self.error, self.executor = error, executor

    def settled(self, value: Value | None) -> Value:
        self.executor._seen = self.error
        raise self.error.with_traceback(None)


class Executor(_Unsettled):
    """Runs the ops that this thread issues in a `with` block: "sync" at once, or "async" on a thread of its own.

    After a queued op fails, the ops behind it are dropped, and new ones raise its error until `clear_error()`.
    """

    def __init__(self, mode: str = "async") -> None:
        if not isinstance(mode, str) or mode not in MODES:
            raise InvalidArgument(f"an executor is 'sync' or 'async', not {mode!r}")
        self.mode = mode
        self._queue: deque[_Job] = deque()
        self._failure: _Failed | None = None
        self._seen: BaseException | None = None
        self._interrupt = Cancellation()
        self._reset()
        _executors.add(self)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._is_idle, self._is_watched, self._is_ending = True, False, False

    def __enter__(self) -> Self:
        scope.push(executor=self if self.mode == "async" else None)
        return self

    def __exit__(self, kind: type | None, *error: object) -> None:
        try:
            self.close(raises=kind is None, drops=kind is KeyboardInterrupt)
        finally:
            scope.pop()

    def wait(self) -> None:
        """Return when all the queued ops have run, or raise the error of the one that failed."""
        self.drain()
        if self._failure:
            self._failure.settled(None)

    def drain(self) -> None:
        """Wait for the ops that are queued now. Other threads may go on adding more."""
        if self._queue:
            marker = Value(_MARKER, self, ())
            self._append(_Job(lambda _: [Value(_MARKER, Handler())], (), [marker], ()))
            self._wait_until(lambda: marker.handler is not self)

    def clear_error(self) -> None:
        """Let new ops run again. The results of the failed and the dropped ones go on raising."""
        self.drain()
        self._failure = None

    def close(self, raises: bool = True, drops: bool = False) -> None:
        """Wait for the queued ops, end the thread, and raise an error that nobody has seen."""
        if drops:
            self._drop_queued()
        with self._changed:
            thread, self._is_ending = self._thread, True
            self._changed.notify_all()
        try:
            if thread:
                thread.join(1 if drops else None)  # a user's own code may be what was stuck
        except KeyboardInterrupt:
            self._drop_queued()
            raise
        if raises and self._failure and self._seen is not self._failure.error:
            self._failure.settled(None)

    def _drop_queued(self) -> None:
        """Ctrl-C stops the work that it would have stopped, or kept from being issued, with no executor."""
        interrupt, self._interrupt = self._interrupt, Cancellation()
        interrupt.cancel()

    def before(self, device: Device) -> Handler:
        return _Queueing(self, device)

    def submit(
        self,
        run: Callable[[Sequence[Value]], Sequence[Value]],
        inputs: Sequence[Value],
        specs: Sequence[Spec],
        kind: str = "op",
        fallbacks: Sequence[Value] = (),
    ) -> Values:
        """Queue `run(inputs)`, which gives values of these specs. It runs in the present scope, with no executor."""
        cancellations, line = (*scope.current().cancellations, self._interrupt), scope.blamed() or user_line()
        outputs = tuple([Value(spec, self, () if fallbacks else cancellations) for spec in specs])
        stoppers = () if kind == "commit" else cancellations
        with scope.changed(executor=None, frame=None, cancellations=stoppers), scope.blaming(line):
            inside = contextvars.copy_context()
        self._put(_Job(lambda inputs: inside.run(run, inputs), inputs, outputs, cancellations, kind, fallbacks))
        return outputs

    def submit_short_cut(self, run: Callable[..., Any], inputs: Sequence[Value], spec: Spec) -> Value | None:
        """Queue a function from payloads to a payload, which has no check. None if the general path must do it."""
        for value in inputs:
            if value.handler is not self and value.handler is not value.spec.device:
                return None
        queue = self._queue
        if self._failure is not None or len(queue) >= MAX_QUEUED:
            return None
        output, cancellations = blank_value(), (*scope.current().cancellations, self._interrupt)
        output.spec, output.handler, output.payload = spec, self, cancellations
        queue.append((run, inputs, (output,), cancellations, "short cut", ()))  # type: ignore[arg-type]
        if self._is_idle:
            self._wake()
        return output

    def transfer(self, value: Value, device: Device) -> Value:
        return self.submit(lambda inputs: [device.receive(inputs[0])], [value], [value.spec.on(device)], "transfer")[0]

    @property
    def pending_transfers(self) -> int:
        return sum(job[4] == "transfer" and job[2][0].handler is self for job in self._queue.copy())

    def _put(self, job: _Job) -> None:
        if self._failure is not None:
            self._failure.settled(None)
        for value in job.inputs:
            if type(value.handler) is _Failed:
                value.handler.settled(value)
        if len(self._queue) >= MAX_QUEUED:
            self._wait_until(lambda: len(self._queue) <= MAX_QUEUED // 2)
        self._append(job)

    def _append(self, job: _Job) -> None:
        self._queue.append(job)
        if self._is_idle:
            self._wake()

    def _wake(self) -> None:
        with self._changed:
            self._is_idle = False
            if self._thread is None:
                self._is_ending = False
                self._thread = context.context().threads.start(self._serve, "plait-executor")
            self._changed.notify_all()

    def settled(self, value: Value) -> Value:
        def is_settled() -> bool:
            cancellations = value.payload
            if value.handler is not self:
                return True
            if any(each.cancelled for each in cancellations):  # it may be far back in the queue
                _become(value, Value(value.spec, _Failed(Cancelled("the work was cancelled"), self)), self)
            return value.handler is not self

        self._wait_until(is_settled)
        return value.handler.settled(value)

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        if not is_done() and threading.current_thread() is self._thread:
            raise FailedPrecondition("a queued op waits for work that is queued behind it")
        try:
            with self._changed:
                self._is_watched = True
                while not is_done():
                    scope.require_uncancelled()
                    self._changed.wait(POLL_SECONDS)
                    self._is_watched = True
        except KeyboardInterrupt:
            self._drop_queued()
            raise

    def _serve(self) -> None:
        queue = self._queue
        while True:
            while queue:
                self._run(*queue[0])
                queue.popleft()
                if self._is_watched:
                    with self._changed:
                        self._is_watched = False
                        self._changed.notify_all()
            with self._changed:
                self._is_idle = True
                while not queue:
                    if self._is_ending:
                        self._thread = None
                        return
                    self._changed.wait()
                self._is_idle = False

    def _run(
        self,
        run: Callable[..., Any],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        cancellations: tuple[Cancellation, ...],
        kind: str,
        fallbacks: Sequence[Value],
    ) -> None:
        failure = self._failure
        if failure is None:
            try:
                for cancellation in cancellations:
                    if cancellation.cancelled and kind != "commit":
                        raise Cancelled("the work was cancelled")
                if kind == "short cut":
                    payloads = []
                    for x in inputs:
                        payloads.append((x if x.handler is x.spec.device else x.handler.settled(x)).payload)
                    payload, output = run(*payloads), outputs[0]
                    if output.handler is self:
                        output.payload, output.handler = payload, output.spec.device  # type: ignore[assignment]
                else:
                    for output, result in zip(outputs, run(inputs), strict=True):
                        _become(output, result, self)
                return
            except BaseException as error:
                if isinstance(error, Error):
                    error.is_placed = True
                failure = _Failed(error, self)
                if not isinstance(error, Cancelled) or not any(each.cancelled for each in cancellations):
                    self._failure = failure
        for output, old in zip(outputs, fallbacks, strict=False):
            _become(output, old.handler.settled(old), self)  # an earlier write, which cannot fail either
        for output in outputs:
            _become(output, Value(output.spec, failure), self)


def _become(value: Value, result: Value, executor: Executor) -> None:
    """Python switches threads only at calls and jumps, so no other thread sees a part of this."""
    if value.handler is executor:
        value.payload, value.spec, value.handler = result.payload, result.spec, result.handler


class _Queueing(Handler):
    """Works out the specs of an op's results, which raises for a bad call, and leaves the rest for later."""

    def __init__(self, executor: Executor, device: Device) -> None:
        self.executor, self.device = executor, device

    def execute(self, op: "Op", inputs: Sequence[Value], attrs: Attrs) -> Values:
        specs = op.unpacked(op.infer(*[value.spec for value in inputs], **attrs))
        return self._submit(op.name, lambda inputs: dispatch.execute(op, inputs, attrs), inputs, specs)

    def call(self, graph: Graph, inputs: Sequence[Value]) -> Values:
        specs = graph.specs_for([value.spec for value in inputs], graph.outputs)
        return self._submit(None if graph.has_lines else graph.name, partial(dispatch.call, graph), inputs, specs)

    def _submit(
        self, name: str | None, run: Callable[[Sequence[Value]], Values], inputs: Sequence[Value], specs: Sequence[Spec]
    ) -> Values:
        def later(inputs: Sequence[Value]) -> Values:
            try:
                return run(inputs)
            except Error as error:  # the user's line is on another thread's stack
                if name is not None or error.reason is None:
                    error.at(dispatch.describe_call(name or "function", [x.spec for x in inputs]), scope.blamed())
                raise

        with scope.changed(device=self.device, placement="silent"):
            return self.executor.submit(later, inputs, [spec.on(self.device) for spec in specs])


def _restart_all() -> None:
    """A forked child has the queues but not the threads. The op that was running is still queued, and runs again."""
    for executor in list(_executors):
        executor._reset()
        if executor._queue:
            executor._wake()


after_fork(_restart_all)
