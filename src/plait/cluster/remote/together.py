"""One step of a parallel device whose members are remote: one message to each, and collectives among themselves."""

import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack

from plait.base.errors import Cancelled, DeadlineExceeded, Error, ResourceExhausted, Unavailable
from plait.cluster.net import messages as m
from plait.cluster.net.link import wait_for_any
from plait.cluster.remote.program import Program
from plait.cluster.remote.stream import Handle, Stream
from plait.core.handler import Values
from plait.core.value import Value

_OF_PEERS = (Unavailable, DeadlineExceeded)
_ordering = threading.Lock()  # members must meet the collectives of different threads in one order


def call(programs: Sequence[Program], inputs: Sequence[Sequence[Value]]) -> list[Values]:
    """It returns only when no member can fail, so either every member's variables change or none."""
    if not programs[0].has_collective:
        results = [program(values) for program, values in zip(programs, inputs, strict=True)]
        with ExitStack() as settling:  # every member's error is collected, and the first member's is raised
            for program in programs:
                settling.callback(_settle, program.device.stream)
        return results
    streams, groups = tuple(program.device.stream for program in programs), programs[0].device.groups
    tags = [next(stream.ids) for stream in streams]
    results, calls, origin = [], [], streams[0].origin(tag=tags[0])
    for program, stream, values, tag in zip(programs, streams, inputs, tags, strict=True):
        outputs = tuple([Value(spec, program.device, stream.new_handle()) for spec in program.result_specs(values)])
        given, made = stream.ids_of([value.payload for value in values]), [value.payload.id for value in outputs]
        calls.append(m.Call(program.id_on(stream), given, made, m.Origin(origin.line, origin.thread, tag)))
        results.append(outputs)
    try:
        with _ordering:
            group = groups.get(streams) or groups.put(streams, _join(streams))
            slots = []
            for stream, request, membership in zip(streams, calls, group, strict=True):
                request.group = membership.id
                stream.queue(request)
                slots.append(stream.send(m.Sync(0, [], threading.get_ident())))
        errors = _outcomes(streams, slots, tags)
    except BaseException:
        groups.pop(streams, None)
        for stream, tag in zip(streams, tags, strict=True):
            stream.cancel_tag(tag)
        raise
    if errors:
        groups.pop(streams, None)
        raise errors[0]
    return results


def _settle(stream: Stream) -> None:
    try:
        stream.settle(())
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


def _outcomes(streams: Sequence[Stream], slots: Sequence[list[m.Reply]], tags: Sequence[int]) -> list[Error]:
    """The members' errors, with the cause first and then those that it led to."""
    pending = {stream: (slot, tag) for stream, slot, tag in zip(streams, slots, tags, strict=True)}
    errors: list[tuple[int, Error]] = []
    while pending:
        wait_for_any([stream.link for stream in pending], lambda: any(slot for slot, _ in pending.values()))
        was_sound = not errors
        for stream in [stream for stream, (slot, _) in pending.items() if slot or stream.link.failure]:
            slot, _ = pending.pop(stream)
            if not slot and stream.link.failure:
                errors.append((1, stream.link.failure.error()))
            elif slot[0].failure:
                stream.failures += 1
                error = _naming(slot[0].failure.error(), stream)
                errors.append((3 if isinstance(error, Cancelled) else 2 * isinstance(error, _OF_PEERS), error))
        if errors and was_sound:
            for stream, (_, tag) in pending.items():
                stream.cancel_tag(tag)
    return [error for _, error in sorted(errors, key=lambda ranked: ranked[0])]
