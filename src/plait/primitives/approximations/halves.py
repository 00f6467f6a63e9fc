"""Conversions to and from float16 and bfloat16 in integer code, since LLVM's own need helpers that may be missing."""

import math

from plait.base.dtypes import DType, bfloat16, float32, float64, int32, uint16
from plait.base.expr import Expr, select
from plait.primitives.approximations.floats import at_most, exponent_bias, fraction_bits, least_normal, signed_bits


def widen(x: Expr) -> Expr:
    """A 16-bit float as a float32."""
    bits = x.bitcast(uint16).convert(int32)
    if x.dtype is bfloat16:
        return (bits << 16).bitcast(float32)
    size = bits & 0x7FFF
    normal = (size << 13) + select(size < 0x7C00, size.like(127 - 15 << 23), 255 - 31 << 23)
    subnormal = signed_bits(size.convert(float32) * 2.0**-24)
    return (select(size < 0x400, subnormal, normal) | (bits ^ size) << 16).bitcast(float32)


def _as_float(x: Expr, half: DType) -> Expr:
    """A float32 or float64 that rounds to the same 16-bit float as `x`, an integer or bool."""
    if x.dtype.bits <= 16 or half is not bfloat16:  # float16 overflows long before float32 must round
        return x.convert(float32)
    if x.dtype.bits == 64:
        # Fold the bits that float64 might round away into the next one up, which only has to break ties.
        is_wide = (x >= 1 << 53) | (x < max(-1 << 53, x.dtype.limits[0]))
        x = select(is_wide, (x | (x & 0x7FF) + 0x7FF) >> 11 << 11, x)
    return x.convert(float64)


def narrow(x: Expr, half: DType) -> Expr:
    """The nearest 16-bit float, or of two the even one."""
    if x.dtype.kind != "float":
        x = _as_float(x, half)
    width, kept = fraction_bits(x.dtype), fraction_bits(half)
    dropped, rebias = width - kept, exponent_bias(x.dtype) - exponent_bias(half)
    infinity, size = 0x8000 - (1 << kept), signed_bits(abs(x))
    rounded = size + ((1 << dropped - 1) - 1 - (rebias << width)) + (size >> dropped & 1) >> dropped
    if rebias:
        # Added to this, a subnormal result is rounded by the hardware and left in the low bits.
        anchor = x.like(math.ldexp(least_normal(half), dropped))
        subnormal = signed_bits(abs(x) + anchor) - signed_bits(anchor)
        rounded = select(abs(x) < least_normal(half), subnormal, at_most(rounded, infinity))
    rounded = select(x.ne(x), infinity | 1 << kept - 1, rounded)
    return (rounded | signed_bits(x) >> x.dtype.bits - 16 & 0x8000).convert(uint16).bitcast(half)
