"""Chooses between the two kinds of checkpoint that can be read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

import numpy as np

from plait.base import storage
from plait.base.errors import InvalidArgument, NotFound
from plait.base.storage import Location
from plait.formats.checkpoint import encoding


class Decoder(Protocol):
    sources: dict[str, str]

    def read(self, name: str) -> np.ndarray: ...


@contextmanager
def opened(path: Location) -> Iterator[Decoder]:
    """A file of that very name is safetensors. TensorFlow names a checkpoint by how the names of its files begin."""
    if not _is_file(path) and _is_file(f"{os.fspath(path)}.index"):
        from plait.formats.models import format_module  # which would slow down the import of this package

        yield format_module("tensorflow").Bundle(os.fspath(path))
    else:
        with storage.reading(path) as file:
            yield encoding.Decoder(file)


def _is_file(path: Location) -> bool:
    with suppress(NotFound, InvalidArgument), storage.reading(path):
        return True
    return False
