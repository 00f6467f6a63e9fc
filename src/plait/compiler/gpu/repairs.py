"""Rewrites the PTX instructions that NVIDIA's assembler, as of CUDA 13.0, can turn into wrong machine code."""

import re

_REPAIRS = {
    # It takes `abs(x) >= 0` to hold even for NaN.
    r"\babs\.f32(\s[^;]*);": r"and.b32\1, 0x7FFFFFFF;",
    # It folds the product into a 64-bit subtraction that follows, and borrows when the low word taken away is zero.
    r"\bmul\.hi\.u32\s+([^,]*),([^;]*);": r"{ .reg .b64 wide; mul.wide.u32 wide,\2; mov.b64 {_, \1}, wide; }",
}


def repaired(ptx: str) -> str:
    for faulty, equivalent in _REPAIRS.items():
        ptx = re.sub(faulty, equivalent, ptx)
    return ptx
