"""Which of a loop's carries a transform reaches, after any number of trips."""

from collections.abc import Callable

from plait.transforms.rules import Flags, either


def settle(flags: Flags, count: int, reach: Callable[[Flags], Flags]) -> tuple[Flags, Flags]:
    """Flags for the inputs and outputs of a body, where `reach` says what one trip does, that agree on the carries."""
    while True:
        reached = reach(flags)
        carried = either(flags[:count], reached[:count])
        if carried == flags[:count]:
            return flags, carried + reached[count:]
        flags = carried + flags[count:]
