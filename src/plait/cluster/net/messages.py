"""Every message of the protocol. Raise `VERSION` for any change here, or to the framing."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from plait.base import errors
from plait.base.errors import Error, InvalidArgument

VERSION = 3
CONNECT_SECONDS = 10.0
SILENCE_SECONDS = 15.0
COLLECTIVE_SECONDS = 300.0
MAX_SECONDS = 1e6
MAX_MEMBERS = 1024
MAX_NAME = 4096

Id = Annotated[int, Meta(ge=0)]
Name = Annotated[str, Meta(max_length=MAX_NAME)]
Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]

_ERRORS = {name: kind for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, Error)}


class Record(Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    pass


class Failure(Record):
    """An error on its way to another process."""

    kind: Name
    message: str
    reason: str | None = None

    @classmethod
    def of(cls, error: Error) -> "Failure":
        kind = next(each.__name__ for each in type(error).__mro__ if _ERRORS.get(each.__name__) is each)
        return cls(kind, text(str(error)), error.reason and text(error.reason))

    def error(self) -> Error:
        error = _ERRORS.get(self.kind, errors.Internal)(self.message)
        error.reason = self.reason
        return error


def text(words: str) -> str:
    """As much of it as a message may hold, without the surrogates that a file's name may have."""
    return words[:MAX_NAME].encode(errors="replace").decode()


def require_name(name: object, what: str) -> str:
    if not isinstance(name, str) or text(name) != name:
        raise InvalidArgument(f"{what} must be text of at most {MAX_NAME:,} characters, not {name!r:.100}")
    return name


def require_seconds(seconds: object, what: str, least: float = 0) -> float:
    if not isinstance(seconds, int | float) or not least <= seconds <= MAX_SECONDS:
        raise InvalidArgument(f"{what} must be from {least:g} to {MAX_SECONDS:,.0f} seconds, not {seconds!r:.100}")
    return float(seconds)


class Peer(Record):
    """How one worker reaches a client's session on another."""

    name: Name
    address: Name
    secret: bytes


class Origin(Record):
    """Who issued a call: which line and thread, and under which tag it can be cancelled."""

    line: Name
    thread: int
    tag: int


class Welcome(Record):
    boot: int
    """Differs each time that a worker starts."""
    pid: int
    devices: list[Name]
    memory: int
    secret: bytes


class Usage(Record):
    """What a worker holds for all its clients."""

    clients: int
    tensors: int
    live_bytes: int
    programs: int
    received_bytes: int
    sent_bytes: int


class Message(Record, tag=True):
    pass


class Question(Message):
    """A request that gets the `Reply` with its number. Other requests get none, so they can be pipelined."""

    number: int


class Reply(Message):
    number: int
    failure: Failure | None = None
    arrays: tuple[np.ndarray, ...] = ()
    info: Any = None


class Hello(Question):
    """Comes first. With a device it opens a session, whose requests run in order and whose ids are its own."""

    device: Name | None
    name: Name
    silence: Annotated[float, Meta(ge=0.1, le=MAX_SECONDS)]


# Requests within a session


class Put(Message):
    id: Id
    array: np.ndarray


class Define(Message):
    """A graph. `reusable` pairs outputs with the inputs that they replace, and that stand in for them on failure."""

    id: Id
    graph: np.ndarray
    is_function: bool
    reusable: list[tuple[Id, Id]]


class Call(Message):
    """An output with an input's id may overwrite it."""

    program: Id
    inputs: list[Id]
    outputs: list[Id]
    origin: Origin | None = None
    group: Id | None = None


class Free(Message):
    ids: list[Id]


class Fetch(Question):
    id: Id
    thread: int


class Sync(Question):
    """Asks for the error of one of these ids, else for an unseen one of the thread, or of any if that is None."""

    ids: list[Id]
    thread: int | None


class Forget(Question):
    """Drops the errors that nobody has seen."""


class Ping(Question):
    pass


class Offer(Message):
    """Lets a peer `Take` a value."""

    ticket: Id
    id: Id


class Receive(Message):
    id: Id
    source: Peer
    ticket: Id
    origin: Origin


class Join(Message):
    """Makes the session a member of a group, which has one `key` on every member."""

    id: Id
    key: bytes
    rank: Id
    members: Annotated[list[Peer], Meta(max_length=MAX_MEMBERS)]


class Share(Question):
    name: Name
    id: Id


class Lookup(Question):
    name: Name


class Unshare(Question):
    name: Name


class Read(Message):
    """It gives the type that it expects, since another client may have made the variable anew."""

    id: Id
    name: Name
    shape: tuple[Any, ...]
    dtype: Name


class Write(Message):
    name: Name
    id: Id


class Lock(Question):
    """Takes, or gives back, the one lock of a worker's shared variables."""

    is_wanted: bool


# Requests outside a session


class Status(Question):
    pass


class Cancel(Question):
    secret: bytes
    tag: int


class Report(Question):
    failure: Failure


class Take(Question):
    secret: bytes
    ticket: Id


class Attach(Message):
    """Hands this connection to a member of a group. Only `Parts` follow."""

    secret: bytes
    key: bytes
    rank: Id


class Parts(Message):
    """Members that are in the same collective give the same label."""

    label: int
    arrays: list[np.ndarray]


class Set(Question):
    key: Name
    value: np.ndarray
    overwrite: bool


class Get(Question):
    key: Name
    timeout: Seconds


class Delete(Question):
    key: Name


class Barrier(Question):
    name: Name
    parties: Annotated[int, Meta(ge=1)]
    timeout: Seconds


ALL = [kind for base in (Message, Question) for kind in base.__subclasses__() if kind is not Question]
