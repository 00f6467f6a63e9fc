"""Products of bfloat16 by the instruction that takes two terms at once.

It takes subnormal numbers for zero, so it serves only operands that can make none. For those it gives the bits that
two fused multiply-adds do.
"""

from plait.compiler.llvm.builder import Function, Int, parts_of, vector

_FRACTION_BITS, _BIAS = 7, 127


def multiply_add(f: Function, kind: str, left: str, right: str, total: str) -> str:
    lanes = parts_of(kind)[1]
    halves = vector("bfloat", 2 * lanes)
    operands = [(halves, f.op(f"bitcast {kind} {each} to {halves}")) for each in (left, right)]
    return f.call(kind, f"llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}", (kind, total), *operands)


def multiply_add_apart(f: Function, kind: str, left: str, right: str, total: str) -> str:
    words = vector("i32", parts_of(kind)[1])
    bits = [f.op(f"bitcast {kind} {each} to {words}") for each in (left, right)]
    for how in ("and {} {}, splat (i32 -65536)", "shl {} {}, splat (i32 16)"):
        factors = [f.op(f"bitcast {words} {f.op(how.format(words, each))} to {kind}") for each in bits]
        total = f.intrinsic("fma", kind, *factors, total)
    return total


def least_exponent(f: Function, lanes: int, start: str, rows: Int, stride: Int, columns: Int) -> str:
    """The least biased exponent among the numbers of a matrix of pairs that are not zero, or one less."""
    words, halves = vector("i32", lanes), vector("i16", 2 * lanes)
    least, whole = f.variable(halves, "splat (i16 -1)"), f.mul(f.div(columns, lanes), lanes)
    tail = f.first_lanes(f.sub(columns, whole), lanes)

    def take(position: Int, mask: str | None) -> None:
        bits = f.op(f"bitcast {words} {f.load(words, f.at(start, position, 'i32'), mask)} to {halves}")
        size = f.op(f"sub {halves} {f.op(f'and {halves} {bits}, splat (i16 32767)')}, splat (i16 1)")  # zero wraps
        least.set(f.intrinsic("umin", halves, least.get(), size))

    with f.loop(0, rows) as row:
        with f.loop(0, whole, lanes) as column:
            take(f.add(f.mul(row, stride), column), None)
        take(f.add(f.mul(row, stride), whole), tail)
    smallest = f.call("i16", f"llvm.vector.reduce.umin.v{2 * lanes}i16", (halves, least.get()))
    return f.op(f"lshr i64 {f.op(f'zext i16 {smallest} to i64')}, {_FRACTION_BITS}")


def are_safe(f: Function, first: str, second: str) -> str:
    """Whether operands with these least exponents are normal, and so is every sum of their products that is not 0."""
    finest = f.sub(f.add(first, second), 2 * (_BIAS + _FRACTION_BITS))
    return f.op(f"and i1 {f.compare('sgt', f.least(first, second), 0)}, {f.compare('sgt', finest, -_BIAS)}")
