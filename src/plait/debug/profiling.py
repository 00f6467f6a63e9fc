"""`pt.profile`: what ran in a block, and for how long."""

import io
import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from plait.base import storage
from plait.base.errors import user_line
from plait.core import scope
from plait.core.graph import Graph
from plait.core.handler import Attrs, Device, Values
from plait.core.op import Op
from plait.core.value import Value
from plait.debug.observer import Observer
from plait.devices.cpu.device import Cpu
from plait.devices.cpu.work import can_compile
from plait.transforms.rules import derived


class Event(NamedTuple):
    """An op, a compiled function, or a kernel in one. Times are in seconds, from the start of the block."""

    name: str
    device: str
    shapes: tuple[tuple[Any, ...], ...]
    line: str
    start: float
    duration: float
    calls: int = 1
    """A kernel in a loop is one event for all its runs."""
    kernels: tuple["Event", ...] = ()


class Profile(Observer):
    """See `pt.profile`. `events` lists the ops and compiled functions in the order in which they ran."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[Event] = []
        self._origin, self._thread = time.perf_counter_ns(), threading.get_native_id()

    def execute(self, device: Device, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Values:
        return self._record(op.name, device, inputs, lambda: (self.below(device).execute(op, inputs, attrs), []))

    def call(self, device: Device, graph: Graph, inputs: Sequence[Value]) -> Values:
        if graph.has_lines and self.below(device) is device and isinstance(device, Cpu) and can_compile(graph):
            from plait.debug.kernel_times import Timed  # loads LLVM

            timed = derived(graph, Timed, device)
            return self._record(graph.name, device, inputs, lambda: timed.measure(inputs))
        return self._record(graph.name, device, inputs, lambda: (self.below(device).call(graph, inputs), []))

    def _record(self, name: str, device: Device, inputs: Sequence[Value], run: Callable[[], Any]) -> Values:
        start = time.perf_counter_ns()
        results, times = run()
        device.wait()
        duration, line = time.perf_counter_ns() - start, scope.blamed() or user_line()

        def event(name: str, shapes: Any, line: str, start: int, duration: int, *rest: Any) -> Event:
            return Event(name, device.short_name, shapes, line, (start - self._origin) / 1e9, duration / 1e9, *rest)

        kernels = tuple(
            event(
                f"{name}: kernel {each.number}", (), ", ".join(each.lines) or line, each.start, each.total, each.calls
            )
            for each in times
        )
        self.events.append(event(name, tuple(value.shape for value in inputs), line, start, duration, 1, kernels))
        return results

    def table(self, limit: int | None = 30) -> str:
        """The `limit` slowest ops and functions, summed over their calls, each function followed by its kernels."""
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        table = Table("kernel", "source line", "device", "shapes", box=None, pad_edge=False)
        for heading in ("calls", "time (ms)"):
            table.add_column(heading, justify="right")
        for outer in _totals(self.events)[:limit]:
            for indent, row in [("", outer), *[("  ", kernel) for kernel in _totals(outer.kernels)[:limit]]]:
                shapes = " ".join(str(list(shape)) for shape in row.shapes[:4]) + " ..." * (len(row.shapes) > 4)
                line = ", ".join(map(os.path.basename, row.line.split(", ")))
                cells = indent + row.name, line, row.device, shapes, str(row.calls), f"{row.duration * 1e3:.3f}"
                table.add_row(*map(Text, cells))  # a plain string would be read as markup
        Console(file=(text := io.StringIO()), width=10_000, color_system=None, force_jupyter=False).print(table)
        return text.getvalue().rstrip()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a trace that Perfetto opens. A kernel in a loop is one slice, as long as all its runs together."""
        slices = []
        for event in self.events:
            slices.append(self._slice(event, event.start))
            free = event.start
            for kernel in sorted(event.kernels, key=lambda kernel: kernel.start):
                start = free if any(each.calls > 1 for each in event.kernels) else kernel.start
                slices.append(self._slice(kernel, start))
                free = start + kernel.duration
        storage.write(path, [json.dumps({"traceEvents": slices, "displayTimeUnit": "ms"}).encode()])

    def _slice(self, event: Event, start: float) -> dict[str, Any]:
        details = {"line": event.line, "device": event.device, "shapes": event.shapes, "calls": event.calls}
        place = {"pid": os.getpid(), "tid": self._thread, "ts": start * 1e6, "dur": event.duration * 1e6}
        return {"name": event.name, "ph": "X", **place, "args": details}


def _totals(events: Sequence[Event]) -> list[Event]:
    """One event for those that are alike, the slowest first."""
    groups: dict[tuple[Any, ...], list[Event]] = {}
    for event in events:
        groups.setdefault(event[:4], []).append(event)
    totals = [
        group[0]._replace(
            duration=sum(event.duration for event in group),
            calls=sum(event.calls for event in group),
            kernels=tuple(kernel for event in group for kernel in event.kernels),
        )
        for group in groups.values()
    ]
    return sorted(totals, key=lambda event: -event.duration)


@contextmanager
def profile() -> Iterator[Profile]:
    """Record the ops and compiled functions that this thread runs in a `with` block; then see `table` and `save`."""
    recorded = Profile()
    with recorded.active():
        yield recorded
