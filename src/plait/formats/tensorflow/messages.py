"""TensorFlow's protobuf messages. tensorboard has classes for most; the rest are declared here."""

import os
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import graph_pb2, meta_graph_pb2, trackable_object_graph_pb2, variable_pb2

from plait.base import storage
from plait.base.errors import DataLoss, ResourceExhausted

MAX_FILE_BYTES = (1 << 31) - 1
MAX_TEXT_DEPTH = 100  # what protobuf allows a binary file

GraphDef = graph_pb2.GraphDef
ObjectGraph = trackable_object_graph_pb2.TrackableObjectGraph
VariableDef = variable_pb2.VariableDef

_DECLARED = {
    "SavedModel": ["int64 saved_model_schema_version", "repeated .tensorboard.MetaGraphDef meta_graphs"],
    "BundleHeader": ["int32 num_shards", "int32 endianness", ".tensorboard.VersionDef version"],
    "Extent": ["int64 start", "repeated int64 length"],  # no length means the whole axis
    "Slice": ["repeated .plait.Extent extent"],
    "BundleEntry": [
        "int32 dtype",
        ".tensorboard.TensorShapeProto shape",
        "int32 shard_id",
        "int64 offset",
        "int64 size",
        "fixed32 crc32c",
        "repeated .plait.Slice slices",
    ],
}
"""The fields of each message, which are numbered from 1."""


def _declare() -> list[Any]:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="plait/tensorflow.proto", package="plait", syntax="proto3")
    file.dependency.extend(f"tensorboard/compat/proto/{n}.proto" for n in ("meta_graph", "tensor_shape", "versions"))
    for name, fields in _DECLARED.items():
        declared = file.message_type.add(name=name)
        for number, (*repeated, kind, label) in enumerate(map(str.split, fields), 1):
            typed = {"type_name": kind} if "." in kind else {"type": getattr(field, f"TYPE_{kind.upper()}")}
            count = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            declared.field.add(name=label, number=number, label=count, **typed)
    pool: descriptor_pool.DescriptorPool = meta_graph_pb2.DESCRIPTOR.pool
    pool.AddSerializedFile(file.SerializeToString())
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(f"plait.{name}")) for name in _DECLARED]


SavedModel, BundleHeader, _, _, BundleEntry = _declare()


def contents(path: str) -> bytes:
    with storage.reading(path) as file:
        file.seek(0, os.SEEK_END)
        if (size := file.tell()) > MAX_FILE_BYTES:
            raise ResourceExhausted(f"{os.path.basename(path)} has {size:,} bytes, and the limit is 2 GiB")
        file.seek(0)
        return file.read()


def parse(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise DataLoss(f"a {kind.__name__} in it is cut short, garbled or nested too deep") from None


def read(kind: Any, path: str) -> Any:
    """The message in a file, which is text if its name says so."""
    data = contents(path)
    if not path.lower().endswith(".pbtxt"):
        return parse(kind, data)
    try:
        return text_format.Parse(data.decode(), kind(), max_recursion_depth=MAX_TEXT_DEPTH)
    except (text_format.ParseError, ValueError) as error:
        raise DataLoss(f"it is not the text of a {kind.__name__}: {str(error)[:200]!r}") from None
