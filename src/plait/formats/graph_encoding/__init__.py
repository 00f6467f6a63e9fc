"""Graphs as bytes, for files and for workers. The decoder trusts nothing. docs/models.md specifies the encoding."""

from plait.formats.graph_encoding.decoder import decode, decode_own
from plait.formats.graph_encoding.encoder import encode
from plait.formats.graph_encoding.wire import MAX_BYTES, MAX_DEPTH, VERSION

__all__ = ["MAX_BYTES", "MAX_DEPTH", "VERSION", "decode", "decode_own", "encode"]
