"""The one interface of everything that handles an op: devices, the tracer and the transforms."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.base.errors import FailedPrecondition, Unimplemented
from plait.base.names import DeviceName
from plait.core.graph import Graph
from plait.core.value import Value

if TYPE_CHECKING:
    from plait.core.op import Op

Attrs = Mapping[str, Any]
Values = tuple[Value, ...]

_levels = itertools.count(1)


class Handler:
    """An op goes to the handler of the highest level among its operands and the active trace."""

    level = 0

    def execute(self, op: "Op", inputs: Sequence[Value], attrs: Attrs) -> Values:
        raise NotImplementedError

    def call(self, graph: Graph, inputs: Sequence[Value]) -> Values:
        """Run a whole graph. Unless a handler knows better, that is one op at a time."""
        return graph.replay(inputs)

    def to_numpy(self, value: Value) -> np.ndarray:
        """The contents on the host. The caller must not write to them."""
        raise NotImplementedError


class Transform(Handler):
    """A handler that lasts for one call of a user's function. One that began later has a higher level."""

    name = "a transform"

    def __init__(self) -> None:
        self.level = next(_levels)
        self.is_open = True

    def require_open(self) -> None:
        if not self.is_open:
            raise FailedPrecondition(
                f"a tensor made inside {self.name} was used after it ended; "
                "return it, or assign it to a pt.Variable that was made outside"
            )


class Device(Handler):
    """A place where tensors live and ops run."""

    priority = 0  # with no scope and mixed inputs, the op runs on the device whose priority is highest

    def __init__(self, name: DeviceName) -> None:
        self.name = name

    @property
    def type(self) -> str | None:
        return self.name.type

    @property
    def index(self) -> int | None:
        return self.name.index

    @property
    def short_name(self) -> str:
        return f"{self.type}:{self.index}" if self.name.job == "localhost" else str(self.name)

    def from_numpy(self, array: np.ndarray) -> Value:
        """A value with these contents. The device may keep the array, so nobody may write to it afterwards."""
        raise NotImplementedError

    def receive(self, value: Value) -> Value:
        """A value of any device, on this one."""
        return value if value.handler is self else self.from_numpy(value.handler.to_numpy(value))

    def call(self, graph: Graph, inputs: Sequence[Value]) -> Values:
        return graph.replay(inputs, near=self)

    def prepare(self, graph: Graph) -> Callable[..., Any] | None:
        """A short cut past `call` for a graph of static shapes that will run often, from payloads to payloads.

        It returns the payload itself when the graph has one output, else a tuple. None if there is no short cut.
        """
        return None

    def overwrite(self, op: "Op", inputs: Sequence[Value], attrs: Attrs) -> bool:
        """Leave the op's result in its first input, if nothing else sees that memory. Says whether it did."""
        return False

    def compile(self, graph: Graph, reusable: Mapping[int, int]) -> "Executable":
        """Make ready a graph that `pt.function` traced. `reusable` maps outputs to inputs that they may replace."""
        return Executable(self, graph, reusable)

    def lower(self, graph: Graph, reusable: Mapping[int, int], target: str | None) -> "Lowered":
        """What `compile` would make of the graph, for people to read."""
        raise Unimplemented(f"{self} runs graphs op by op, and has no code to show")

    def compact(self, value: Value) -> Value:
        """The value in memory of its own with no gaps, as suits a variable."""
        return value

    def wait(self) -> None:
        """Return when all the work issued so far is done."""

    def trim(self) -> None:
        """Give back the memory that is kept only for reuse."""

    def __deepcopy__(self, memo: object) -> "Device":
        return self

    def __repr__(self) -> str:
        return str(self.name)


@dataclass(frozen=True)
class Lowered:
    """A function at each stage of compilation."""

    graph: Graph
    kernels: list[Any]
    code: str


class Executable:
    """A graph that is ready to run on one device, with static shapes or with symbols bound to sizes."""

    def __init__(self, device: Device, graph: Graph, reusable: Mapping[int, int]) -> None:
        self.device, self.graph, self.reusable = device, graph, reusable

    def run(self, *arguments: Any) -> tuple[Any, ...]:
        """Take the input values, then a flag for each `reusable` output that lets it overwrite; give the payloads.

        If it raises, no input has changed, unless an interrupt came too late: that exception has the `_results`.
        """
        results = self.device.call(self.graph, arguments[: len(self.graph.inputs)])
        return tuple(self.device.receive(value).payload for value in results)
