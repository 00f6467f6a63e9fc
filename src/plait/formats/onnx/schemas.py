"""What the onnx package says about each operator, in the opset that a file asks for."""

from functools import cache
from typing import Any

from onnx import AttributeProto, defs

from plait.base.errors import Unimplemented

OLDEST_OPSET = 9


def nearest(versions: list[int], opset: int) -> int | None:
    """Of the opsets in which a schema's body is written, the one to read."""
    return max((version for version in versions if version <= opset), default=min(versions, default=None))


def full_name(domain: str, kind: str) -> str:
    return repr(f"{domain}.{kind}" if domain else kind)


def find(domain: str, kind: str, opset: int) -> Any:
    if not domain and opset > defs.onnx_opset_version():
        raise Unimplemented(
            f"opset {opset}, since the onnx package that is installed knows {defs.onnx_opset_version()}"
        )
    if not (0 < opset < 1 << 31 and defs.has(kind, opset, domain)):
        raise Unimplemented(f"the operator {full_name(domain, kind)}")
    return _known_schema(domain, kind, opset)


@cache
def _known_schema(domain: str, kind: str, opset: int) -> Any:
    schema = defs.get_schema(kind, opset, domain)
    if not domain and schema.since_version < defs.get_schema(kind, max(opset, OLDEST_OPSET)).since_version:
        raise Unimplemented(f"{kind} as it was before opset {OLDEST_OPSET}")
    return schema


@cache
def declared(schema: Any) -> dict[str, tuple[int, bool, AttributeProto]]:
    return {name: (a.type.value, a.required, a.default_value) for name, a in schema.attributes.items()}
