"""What each public function that takes a path does around its work."""

import os

from plait.base.errors import Error, FailedPrecondition, InvalidArgument
from plait.base.storage import Location
from plait.core import scope


class FileCall:
    """Refuses to be traced. Makes errors name the user's line and the file, unless they point elsewhere already."""

    def __init__(self, name: str, path: Location) -> None:
        if not isinstance(path, str | os.PathLike):
            reason = f"its first argument, of type {type(path).__name__}, is neither a path nor a URL"
            raise InvalidArgument(reason).at(name)
        self.text = f"{name}({path!s:.500})"

    def __enter__(self) -> None:
        if scope.current().trace is not None:
            raise FailedPrecondition("a compiled call cannot use files; do this outside pt.function").at(self.text)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Error) and error.reason is None:
            error.at(self.text)
