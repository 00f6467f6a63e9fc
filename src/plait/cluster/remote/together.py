"""One step of a parallel device whose members are remote: one message to each, and collectives among themselves."""

import operator
import os
import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from time import monotonic

from plait.base.errors import Cancelled, DeadlineExceeded, Error, ResourceExhausted, Unavailable
from plait.cluster.net import messages as m
from plait.cluster.net.link import drive
from plait.cluster.remote.program import Program
from plait.cluster.remote.stream import Handle, Stream, issuing_line
from plait.core import scope
from plait.core.handler import Values
from plait.core.value import Value

_OF_PEERS = (Unavailable, DeadlineExceeded)


def call(programs: Sequence[Program], inputs: Sequence[Sequence[Value]]) -> list[Values]:
    """It returns only when no member can fail, so either every member's variables change or none."""
    if programs[0].has_collective:
        return _meet(programs, inputs)
    results = [program.started(values) for program, values in zip(programs, inputs, strict=True)]
    streams = [program.device.stream for program in programs]
    if not all([stream.is_settled for stream in streams]):  # noqa: C419 (a list is quicker)
        with ExitStack() as settling:  # every member's error is collected, and the first member's is raised
            for stream, values in zip(streams, results, strict=True):
                settling.callback(_settle, stream, values)
    return results


def _meet(programs: Sequence[Program], inputs: Sequence[Sequence[Value]]) -> list[Values]:
    scope.require_uncancelled()
    line, thread, groups = issuing_line(), threading.get_ident(), programs[0].device.groups
    results, calls = [], {}
    for program, values in zip(programs, inputs, strict=True):
        stream = program.device.stream
        results.append(outputs := program.new_results(stream, values))
        given, made = stream.ids_of([value.payload for value in values]), [value.payload.id for value in outputs]
        calls[stream] = m.Call(program.id_on(stream), given, made, m.Origin(line, thread, next(stream.ids)))
    streams, slots = tuple(calls), {}
    try:
        with streams[0].keeper.ordering():
            group = groups.get(streams) or groups.put(streams, _join(streams))
            for stream, membership in zip(streams, group, strict=True):
                calls[stream].group = membership.id
                stream.queue(calls[stream])
                slots[stream] = stream.send(m.Sync(0, [], thread))
        errors = _outcomes(slots, calls)
    except BaseException:
        groups.pop(streams, None)
        _cancel(streams, calls)
        raise
    if errors:
        groups.pop(streams, None)
        raise errors[0]
    return results


def _cancel(streams: Iterable[Stream], calls: dict[Stream, m.Call]) -> None:
    for stream in streams:
        if origin := calls[stream].origin:
            stream.cancel_tag(origin.tag)


def _settle(stream: Stream, values: Values) -> None:
    try:
        stream.settle([value.payload for value in values])
    except Error as error:
        raise _naming(error, stream) from None


def _naming(error: Error, stream: Stream) -> Error:
    """The caller will put the parallel device where the error names the member, so the reason must name it too."""
    if error.reason is not None:
        error.reason += f" (on {stream.link.name})"
    return error


def _join(streams: Sequence[Stream]) -> list[Handle]:
    if len(streams) > m.MAX_MEMBERS:
        raise ResourceExhausted(f"a collective may have {m.MAX_MEMBERS:,} remote members, not {len(streams):,}")
    key, peers, handles = os.urandom(16), [stream.peer for stream in streams], []
    for rank, stream in enumerate(streams):
        handles.append(stream.new_handle())
        stream.queue(m.Join(handles[-1].id, key, rank, peers))
    return handles


def _outcomes(pending: dict[Stream, list[m.Reply]], calls: dict[Stream, m.Call]) -> list[Error]:
    """The members' errors, with the cause first and then those that it led to."""
    errors: list[tuple[int, Error]] = []
    started = monotonic()
    while pending:
        drive([stream.link for stream in pending], lambda: any(pending.values()), started)
        was_sound = not errors
        for stream, slot in list(pending.items()):
            if slot and slot[0].failure:
                stream.failures += 1
                error = _naming(slot[0].failure.error(), stream)
                errors.append((3 if isinstance(error, Cancelled) else 2 * isinstance(error, _OF_PEERS), error))
            elif not slot:
                if not stream.link.failure:
                    continue
                errors.append((1, stream.link.failure.error()))
            del pending[stream]
        if errors and was_sound:
            _cancel(pending, calls)
    return [error for _, error in sorted(errors, key=operator.itemgetter(0))] if errors else []
