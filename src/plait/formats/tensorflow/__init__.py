"""Runs TensorFlow's models and reads its checkpoints, without TensorFlow."""

import os
from collections.abc import Sequence

from plait.base.errors import DataLoss, Error, InvalidArgument
from plait.base.storage import Location
from plait.formats.model import Model
from plait.formats.tensorflow import frozen, messages, saved_model
from plait.formats.tensorflow.bundle import Bundle

__all__ = ["Bundle", "load"]


def load(
    path: Location,
    *,
    signature: str | None = None,
    tags: str | Sequence[str] | None = None,
    inputs: frozen.Names = None,
    outputs: frozen.Names = None,
    variables: frozen.Names = None,
) -> Model:
    """The model in a SavedModel folder, or in a frozen GraphDef (`.pb`, or `.pbtxt` for text).

    A SavedModel takes `signature` and `tags`. A frozen graph takes the names of its `inputs` and `outputs`, and
    patterns for the names of the constants that should become `variables`.
    """
    try:
        file = _protobuf_file(os.fspath(path))
        if os.path.basename(file) in saved_model.FILES:
            if (inputs, outputs, variables) != (None, None, None):
                raise InvalidArgument("inputs, outputs and variables are for frozen graphs; choose a signature")
            return saved_model.load(file, signature, tags)
        if (signature, tags) != (None, None):
            raise InvalidArgument("a frozen graph has no signatures or tags; name its inputs and outputs")
        return frozen.load(messages.read(messages.GraphDef, file), inputs, outputs, variables)
    except Error as error:
        if isinstance(error, DataLoss):
            error.reason = f"the file is damaged, or is not a TensorFlow model: {error}"
        raise error.at(f"load({path!s:.500})") from None


def _protobuf_file(path: str) -> str:
    if not os.path.isdir(path):
        return path
    for name in saved_model.FILES:
        if os.path.exists(file := os.path.join(path, name)):
            return file
    raise InvalidArgument(f"this folder is no SavedModel, since it has no {saved_model.FILES[0]}")
