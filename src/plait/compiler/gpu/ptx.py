"""From LLVM IR to PTX, without the instructions that NVIDIA's assembler, as of CUDA 13.0, can get wrong."""

import re

from plait.compiler.llvm import jit

_FEATURES = "+ptx81"  # the first version in which a kernel may have more than 512 pointers

# For sm_90, LLVM adds 16-bit integers in pairs, and the assembler can lose a constant that is added so.
_STAND_INS = {"sm_90": "sm_89"}

_REPAIRS = {
    # It takes `abs(x) >= 0` to hold even for NaN.
    r"\babs\.f32(\s[^;]*);": r"and.b32\1, 0x7FFFFFFF;",
    # It folds the product into a 64-bit subtraction that follows, and borrows when the low word taken away is zero.
    r"\bmul\.hi\.u32\s+([^,]*),([^;]*);": r"{ .reg .b64 wide; mul.wide.u32 wide,\2; mov.b64 {_, \1}, wide; }",
}


def translate(ir: str, target: str) -> str:
    ptx = jit.translate(ir, "nvptx64-nvidia-cuda", _STAND_INS.get(target, target), _FEATURES, assembly=True).decode()
    for faulty, equivalent in _REPAIRS.items():
        ptx = re.sub(faulty, equivalent, ptx)
    return re.sub(r"\.target \w+", f".target {target}", ptx, count=1)
