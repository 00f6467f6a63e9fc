"""Element types, and the rules by which they combine."""

from functools import cache
from typing import Any, Literal

import numpy as np

from plait.base.cache import cached_property
from plait.base.errors import InvalidArgument

Kind = Literal["bool", "int", "uint", "float", "complex", "string"]

INTEGER: frozenset[Kind] = frozenset({"int", "uint"})
BITWISE: frozenset[Kind] = INTEGER | {"bool"}
FLOAT: frozenset[Kind] = frozenset({"float"})
INEXACT: frozenset[Kind] = FLOAT | {"complex"}
REAL: frozenset[Kind] = INTEGER | FLOAT
ORDERED: frozenset[Kind] = REAL | {"bool"}
NUMERIC: frozenset[Kind] = REAL | {"complex"}
NUMERIC_OR_BOOL: frozenset[Kind] = NUMERIC | {"bool"}
ANY: frozenset[Kind] = NUMERIC_OR_BOOL | {"string"}

BY_NAME: dict[str, "DType"] = {}


class DType:
    """The type of a tensor's elements. There is one object for each, and NumPy accepts it as a dtype."""

    def __init__(self, name: str, kind: Kind, itemsize: int) -> None:
        self.name, self.kind, self.itemsize = name, kind, itemsize
        self.bits = 8 * itemsize
        self.is_half = kind == "float" and itemsize == 2
        BY_NAME[name] = self

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype."""
        if self is bfloat16:
            import ml_dtypes  # slow to import, and most programs never need it

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype(object if self is string else self.name)

    @property
    def widened(self) -> "DType":
        """The dtype in which arithmetic on this one is done."""
        return float32 if self.is_half else self

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer or bool dtype."""
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self is bool_ else (1 << self.bits) - 1

    def __eq__(self, other: object) -> bool:
        if isinstance(other, np.dtype) or (isinstance(other, type) and issubclass(other, np.generic)):
            return self.dtype == other
        return self is other

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    def __repr__(self) -> str:
        return self.name


bool_ = DType("bool", "bool", 1)
int8, int16, int32, int64 = (DType(f"int{8 * size}", "int", size) for size in (1, 2, 4, 8))
uint8, uint16, uint32, uint64 = (DType(f"uint{8 * size}", "uint", size) for size in (1, 2, 4, 8))
bfloat16 = DType("bfloat16", "float", 2)
float16, float32, float64 = (DType(f"float{8 * size}", "float", size) for size in (2, 4, 8))
complex64, complex128 = (DType(f"complex{8 * size}", "complex", size) for size in (8, 16))
string = DType("string", "string", 8)


def sized(kind: Kind, itemsize: int) -> DType:
    """The dtype of that kind and size in bytes."""
    return BY_NAME[f"{kind}{8 * itemsize}"]


@cache
def from_numpy(dtype: np.dtype[Any]) -> DType:
    if dtype.kind in "OSUT":
        return string
    if dtype.name not in BY_NAME:
        raise InvalidArgument(f"Plait has no dtype for NumPy's {dtype}")
    return BY_NAME[dtype.name]


def as_dtype(dtype: Any) -> DType:
    """Take a dtype in any of the usual spellings: Plait's, NumPy's, a name, or `bool`, `int` and `float`."""
    if type(dtype) is DType:
        return dtype
    if isinstance(dtype, str) and dtype in BY_NAME:
        return BY_NAME[dtype]
    if isinstance(dtype, type) and dtype in OF_SCALAR:
        return OF_SCALAR[dtype]
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        return from_numpy(np.dtype(dtype))
    raise InvalidArgument(f"{dtype!r} is not a dtype; the dtypes are {', '.join(BY_NAME)}")


OF_SCALAR: dict[type, DType] = {bool: bool_, int: int64, float: float32, complex: complex64, bytes: string, str: string}
RANK: dict[Kind, int] = {"bool": 0, "int": 1, "uint": 1, "float": 2, "complex": 3, "string": 4}


@cache
def promote(a: DType, b: DType) -> DType:
    """The dtype of an op on both. As in NumPy, except that float64 never appears unless one of them is that wide."""
    if a is b:
        return a
    if string in (a, b):
        raise InvalidArgument(f"{a} and {b} have no common dtype")
    low, high = sorted((a, b), key=lambda dtype: (RANK[dtype.kind], dtype.itemsize))
    if low.kind == "float" and high.kind == "complex":
        return sized("complex", max(high.itemsize, 2 * low.itemsize))
    if low.is_half and high.is_half:
        return float32
    if {a.kind, b.kind} == INTEGER:
        signed, unsigned = (a, b) if a.kind == "int" else (b, a)
        if unsigned is uint64:
            raise InvalidArgument(f"no integer dtype holds both {a} and {b}; convert one with astype")
        return sized("int", max(signed.itemsize, 2 * unsigned.itemsize))
    return high
