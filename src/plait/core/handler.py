"""The one interface of everything that handles an op: devices, the tracer and the transforms."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.base.errors import FailedPrecondition, Unimplemented
from plait.base.names import DeviceName
from plait.core import context as contexts
from plait.core.graph import Graph
from plait.core.resources import Resources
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

    def pick(self, value: Value, key: tuple[Any, ...]) -> Value | None:
        """`value[key]` for a key of NumPy's, with no graph. None if it cannot, or if the key may be bad."""
        return None

    def put(self, value: Value, key: tuple[Any, ...], new: Value) -> Value | None:
        """Like `pick`: a copy of the value with `new`, which has its dtype, at the key."""
        return None

    def to_numpy(self, value: Value) -> np.ndarray:
        """The contents on the host. The caller must not write to them."""
        raise NotImplementedError

    def host_parts(self, value: Value) -> list[np.ndarray]:
        """Like `to_numpy`, but also for a value that has a part on each of several devices."""
        return [self.to_numpy(value)]

    def settled(self, value: Value) -> Value:
        """The value once the queued op that makes it has run. If that failed, this raises its error."""
        return value

    def is_differentiated(self, value: Value) -> bool:
        """Whether a derivative is being taken through the value."""
        return False

    def takes_family(self, value: Value) -> bool:
        """Whether a graph of `array/families.py` gives the same bits here as one that was traced for the value."""
        return False

    def payload_of(self, value: Value) -> Any:
        """What a user's device wrapped, or None."""
        return None

    def summary(self, value: Value) -> str | None:
        """What `repr` shows in place of the elements, if anything."""
        return None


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
    wraps = False
    """Its tensors stand for others, and its results may differ from the CPU's. No other device may do its work."""
    group: Any = None
    """The parallel device whose members hold its tensors, if there is one."""
    context: "contexts.Context | None" = None
    pending_transfers = 0

    def __init__(self, name: DeviceName) -> None:
        self.name = name
        self.handler: Handler = self
        """What gets its ops. For a device that is written in terms of tensors, that converts from and to values."""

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
        if value.handler is self:
            return value
        source = value.handler.settled(value).handler
        if source is not self and isinstance(source, Device):
            value = source.send(value, self)
        return value if value.handler is self else self.adopt(value)

    def send(self, value: Value, target: "Device") -> Value:
        """The first half of a copy: one of this device's values, in a form that `target` can adopt."""
        return value

    def adopt(self, value: Value) -> Value:
        """The second half."""
        return self.from_numpy(value.handler.to_numpy(value))

    def accepts(self, op: "Op") -> bool:
        """Whether it runs that primitive. One that it does not is placed as if its inputs had been copied out."""
        return True

    def shares_payloads(self, other: "Device | None") -> bool:
        """Whether the payloads of `other` are good here as they are."""
        return other is self

    def thread_count(self) -> int:
        """How many of the host's threads a library call may keep busy."""
        return 1

    def at_home(self) -> "Device":
        """The device that runs ops on this one's values in the present context."""
        return self

    def call_together(
        self, members: Sequence["Device"], graphs: Sequence[Graph], inputs: Sequence[Sequence[Value]]
    ) -> list[Values] | None:
        """Run a graph on each member of a parallel device, with the collectives among themselves, if they can."""
        return None

    @property
    def resources(self) -> Resources:
        """The named objects that it keeps."""
        return (self.context or contexts.context()).resources_of(self)

    def share(self, name: str, variable: Any) -> None:
        """Keep a variable under its `shared_name`."""
        self.resources.create(name, variable, close=lambda variable: variable._cell.delete())

    def shared(self, name: str) -> Any:
        return self.resources.get(name)

    def call(self, graph: Graph, inputs: Sequence[Value]) -> Values:
        return graph.replay(inputs, near=self)

    def prepare(self, graph: Graph) -> Callable[..., Any] | None:
        """A short cut past `call` for a graph of static shapes that will run often, from payloads to payloads.

        It returns the payload itself when the graph has one output, else a tuple. None if there is no short cut.
        """
        return None

    def short_cut(self, graph: Graph) -> Callable[..., Values | None] | None:
        """What may stand in for `call` in this scope from now on. It gives None unless every input is on the device."""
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

    def settle(self, values: Sequence[Value] = ()) -> None:
        """Raise now if these values, or any work issued so far, will fail. A variable must not take such a value."""

    def clear_error(self) -> None:
        """Forget the failure of earlier work, which `wait` raises."""

    def close(self) -> None:
        """Called once, when the context that it was added to closes."""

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
        results = self.device.handler.call(self.graph, arguments[: len(self.graph.inputs)])
        results = tuple([value if value.handler is self.device else self.device.receive(value) for value in results])
        if self.reusable:
            self.device.settle(results)
        return tuple([value.payload for value in results])
