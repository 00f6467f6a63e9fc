"""Device names, such as `/job:worker/replica:0/task:1/device:GPU:0`."""

import re
from dataclasses import astuple, dataclass
from typing import Any

from plait.base.errors import InvalidArgument

_WORD, _NUMBER = r"(?:[A-Za-z][A-Za-z0-9_]*|\*)", r"(?:[0-9]{1,9}|\*)"
_PART = (
    rf"job:(?P<job>{_WORD})|replica:(?P<replica>{_NUMBER})|task:(?P<task>{_NUMBER})"
    rf"|(?!(?:job|replica|task)\b)(?:device:)?(?!device\b)(?P<type>{_WORD})(?::(?P<index>{_NUMBER}))?"
)


@dataclass(frozen=True)
class DeviceName:
    """A full or partial device name. A field that is None matches anything."""

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    type: str | None = None
    index: int | None = None

    @classmethod
    def parse(cls, text: str) -> "DeviceName":
        """Read a name whose parts come in any order. `"cpu:1"` is short for `"/device:CPU:1"`."""
        fields: dict[str, Any] = {}
        body = text.removeprefix("/")
        for part in body.split("/") if body else ():
            match = re.fullmatch(_PART, part)
            given = {key: value for key, value in match.groupdict().items() if value} if match else {}
            if not given or not fields.keys().isdisjoint(given):
                raise InvalidArgument(f"{text!r} is not a device name such as 'CPU:0' or '/job:worker/task:1'")
            fields |= given
        if "type" in fields:
            fields["type"] = fields["type"].upper()
        known: dict[str, Any] = {k: int(v) if v.isdigit() else v for k, v in fields.items() if v != "*"}
        return cls(**known)

    def matches(self, other: "DeviceName") -> bool:
        """Whether `other` has each field that this name sets."""
        return all(mine in (None, theirs) for mine, theirs in zip(astuple(self), astuple(other), strict=True))

    def merge(self, other: "DeviceName") -> "DeviceName":
        """The fields of both. It is an error if they disagree."""
        merged = self.overridden_by(other)
        if not self.matches(merged):
            raise InvalidArgument(f"the device names '{self}' and '{other}' disagree")
        return merged

    def overridden_by(self, other: "DeviceName") -> "DeviceName":
        pairs = zip(astuple(self), astuple(other), strict=True)
        return DeviceName(*[mine if theirs is None else theirs for mine, theirs in pairs])

    def __str__(self) -> str:
        where = (("job", self.job), ("replica", self.replica), ("task", self.task))
        text = "".join(f"/{key}:{value}" for key, value in where if value is not None)
        if self.type is not None or self.index is not None:
            text += f"/device:{self.type or '*'}:{'*' if self.index is None else self.index}"
        return text
