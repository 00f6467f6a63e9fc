"""Keeps long generated Python on disk beside the machine code that it calls, since Python compiles it slowly."""

import marshal
import sys
from types import CodeType

from plait.base.codegen import compiled

_LONG = 1 << 13  # characters, which take a few milliseconds to compile


def lasting_code(text: str) -> CodeType:
    """`compiled(text)`, from an earlier run if it can be."""
    if len(text) < _LONG:
        return compiled(text)
    from plait.compiler.llvm import disk_cache  # slow to import

    return marshal.loads(disk_cache.cached(f"{sys.version} {text}", lambda: marshal.dumps(compiled(text))))
