"""Between complex numbers and their parts.

A cotangent `c` pairs with a tangent `t` as `real(c * t)`, so the `vjp` of a holomorphic op needs no conjugate.
"""

import numpy as np

from plait.base import dtypes
from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument
from plait.core.op import Op
from plait.core.spec import Spec
from plait.core.value import Value
from plait.primitives.casts import as_dtype
from plait.primitives.complex_formulas import joined
from plait.primitives.families import batch_all, linear, require_alike, require_kind


def real_dtype(dtype: DType) -> DType:
    return dtypes.sized("float", dtype.itemsize // 2) if dtype.kind == "complex" else dtype


def complex_dtype(dtype: DType) -> DType:
    return dtypes.promote(dtype, dtypes.complex64)


def _infer_imag(z: Spec) -> Spec:
    require_kind(z.dtype, frozenset({"complex"}))
    return z.with_dtype(real_dtype(z.dtype))


imag: Op = linear(
    "imag",
    lambda cotangent, z: [from_parts(cotangent.like(0), -cotangent)],
    infer=_infer_imag,
    kernel=lambda z: z.imag,
    batch=lambda inputs, batched, size: imag(*inputs),
)


def _infer_from_parts(re: Spec, im: Spec) -> Spec:
    require_alike([re, im])
    if re.dtype not in (dtypes.float32, dtypes.float64):
        raise InvalidArgument(f"the parts must be float32 or float64, not {re.dtype}")
    return re.with_dtype(complex_dtype(re.dtype))


from_parts: Op = linear(
    "from_parts",
    lambda cotangent, re, im: [real(cotangent), -imag(cotangent)],
    infer=_infer_from_parts,
    kernel=joined,
    batch=lambda inputs, batched, size: from_parts(*batch_all(inputs, batched, size)),
)

_conjugate: Op = linear(
    "conj",
    lambda cotangent, z: [conj(cotangent)],
    infer=lambda z: _infer_imag(z).with_dtype(z.dtype),
    kernel=np.conjugate,
    batch=lambda inputs, batched, size: conj(*inputs),
)


def real(x: Value) -> Value:
    return as_dtype(x, real_dtype(x.dtype))


def conj(x: Value) -> Value:
    return _conjugate(x) if x.dtype.kind == "complex" else x
