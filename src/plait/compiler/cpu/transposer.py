"""The transposing copy that all programs share, compiled once for each element size."""

from functools import cache

from plait.compiler.cpu.target import Target
from plait.compiler.llvm.builder import Function, Int, Module, vector
from plait.compiler.llvm.jit import Unit


def call(f: Function, itemsize: int, source: str, down: Int, result: str, across: Int, rows: Int, columns: Int) -> None:
    """`result[j * across + i] = source[i * down + j]` for `i` in the rows and `j` in the columns."""
    arguments = ("ptr", source), ("i64", down), ("ptr", result), ("i64", across), ("i64", rows), ("i64", columns)
    f.call("void", f"transpose.{itemsize}", *arguments)


@cache
def routines(target: Target, itemsize: int) -> dict[str, Unit]:
    module, scalar, lanes = Module(), f"i{8 * itemsize}", min(16, target.vector_bytes // itemsize)
    kind = vector(scalar, lanes)
    parameters = ["ptr %source", "i64 %down", "ptr %result", "i64 %across", "i64 %rows", "i64 %columns"]
    f = module.function(f"transpose.{itemsize}", parameters)
    with f.loop(0, "%rows", lanes) as i, f.loop(0, "%columns", lanes) as j:
        source = f.at("%source", f.add(f.mul(i, "%down"), j), scalar)
        result = f.at("%result", f.add(f.mul(j, "%across"), i), scalar)
        rows, columns = f.sub("%rows", i), f.sub("%columns", j)
        is_whole = f.compare("sge", f.least(rows, columns), lanes)
        with f.when(is_whole):
            for n in range(lanes, 2 * lanes):  # the block below: no processor foresees reads so far apart
                f.prefetch(f.at(source, f.add(f.mul(n, "%down"), lanes - 1), scalar), nearest=False)
            block = [f.load(kind, f.at(source, f.mul(n, "%down"), scalar)) for n in range(lanes)]
            for n, line in enumerate(_transposed(f, kind, block)):
                f.store(kind, line, f.at(result, f.mul(n, "%across"), scalar))
        with f.when(f.op(f"xor i1 {is_whole}, 1")):
            # Lines past the edge fall on the last real one; writing it last leaves it right.
            read, written = f.first_lanes(columns, lanes), f.first_lanes(rows, lanes)
            last_row, last_column = f.sub(rows, 1), f.sub(columns, 1)
            block = [
                f.load(kind, f.at(source, f.mul(f.least(n, last_row), "%down"), scalar), read) for n in range(lanes)
            ]
            for n, line in reversed(list(enumerate(_transposed(f, kind, block)))):
                f.store(kind, line, f.at(result, f.mul(f.least(n, last_column), "%across"), scalar), written)
    return target.routines(module, [f.name])


def _transposed(f: Function, kind: str, block: list[str]) -> list[str]:
    """Swap the off-diagonal squares of each size in turn."""
    lanes, size = len(block), 1
    while size < lanes:
        low = [lanes + n - size if n & size else n for n in range(lanes)]
        high = [lanes + n if n & size else n + size for n in range(lanes)]
        block = [f.shuffle(kind, block[n & ~size], block[n | size], high if n & size else low) for n in range(lanes)]
        size *= 2
    return block
