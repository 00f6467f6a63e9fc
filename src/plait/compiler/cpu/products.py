"""How a matrix product is cut among tiles, and how its second operand reaches the registers."""

import dataclasses

from plait.base import dims, expr
from plait.base.dims import Var, estimate
from plait.base.expr import Expr
from plait.compiler.axes import split_divisions
from plait.compiler.contraction import Contraction, matrix_strides
from plait.compiler.cpu import gemm
from plait.compiler.cpu.gemm import Panels
from plait.compiler.cpu.loops import REPACK_CYCLES, stored
from plait.compiler.cpu.nests import PARALLEL_CYCLES, Pack, Product
from plait.compiler.cpu.plan import Plan, is_outer
from plait.compiler.cpu.target import Target
from plait.compiler.program import Stage, extent

_ROWS_IN_STEP = 12  # memory is quickest when about this many long rows are read side by side


class Sizes:
    """A product's likely sizes, and the choices that follow from them."""

    def __init__(self, parts: Contraction, target: Target) -> None:
        self.parts, self.target, dtype = parts, target, parts.a.dtype
        self.m, self.n, self.k = (estimate(var.extent) for var in (parts.m, parts.n, parts.k))
        self.fewest_rows = dims.small_estimate(parts.m.extent, 1)
        self.batch = estimate(extent(parts.batch))
        self.height, self.width = gemm.tile_shape(target, dtype)
        self.lanes = target.lanes(dtype)
        self.cycles = self.batch * self.m * self.k * -(-self.n // self.lanes)
        self.b_bytes = self.k * self.n * dtype.itemsize

    def suit_register_tiles(self) -> bool:
        """Few rows or columns leave a tile mostly empty, and then vectors along `k` do better."""
        parts = self.parts
        a_along_k, b_along_k = (
            dims.stride(x.position, parts.k) == 1 and self.k >= 2 * self.lanes for x in (parts.a, parts.b)
        )
        is_narrow = (a_along_k and 2 * self.n < self.lanes) or (b_along_k and self.m < self.height)
        return parts.a.dtype.itemsize >= 4 and not is_narrow

    def axis_to_cut(self, is_k_major: bool) -> Var:
        """Rows let the product fuse with its neighbours, so the other axes must have a reason."""
        m, n, k, parts, cache = self.m, self.n, self.k, self.parts, self.target.l2_bytes
        if self.batch != 1:
            return parts.m
        is_deep = k >= max(128, 4 * m * n // (m + n), m, n) and (is_k_major or m < 8 * self.height)
        if is_deep and self.cycles > PARALLEL_CYCLES:
            return parts.k
        rows = 4 * self.fewest_rows if self.fewest_rows != m and self.b_bytes > 4 * cache else m
        is_wide = (self.b_bytes > cache // 2 and 2 * n >= rows) or m < 4 * self.height
        return parts.n if is_wide and n >= 2 * self.width else parts.m

    def panels(self, parts: Contraction, cut: Var, may_fuse: bool, is_invariant: bool) -> tuple[Panels, int]:
        """For the operands as they are finally laid out: how the second is read, and how much of `k` at a time."""
        cache, height = self.target.l2_bytes, self.height
        is_large = self.b_bytes > cache // 2
        is_contiguous = dims.stride(parts.b.position, parts.n) == 1
        is_direct = is_contiguous and (self.m < 8 * height or self.b_bytes <= self.target.l1_bytes)
        is_far = is_large or (self.b_bytes > cache // 4 and self.fewest_rows != self.m)
        if is_far:  # packing it beforehand is a pass through memory that only many rows repay
            is_reused = self.batch * self.fewest_rows >= 128 * height
        else:  # fusion may leave tiles of very few rows, and each would copy the panels again
            is_reused = self.batch * self.m >= 32 * height or (
                may_fuse and not (is_direct and self.n % self.lanes == 0)
            )
        # Cut along `k`, a tile's part of it is small, and was likely just made; copying it costs more than it saves.
        is_near = cut is parts.k and self.n % self.lanes == 0 and is_contiguous
        most = cache // 8 // (self.width * parts.b.dtype.itemsize)
        if parts.b.unknowns.isdisjoint(parts.batch) and (is_invariant or (cut is parts.m and is_reused)):
            panels = Panels.PACKED
        elif is_near and self.m >= 8 * height and self.n * parts.b.dtype.itemsize <= cache // 256:
            panels = Panels.DIRECT
        elif is_direct and (not is_large or self.m <= 2 * height):
            panels, most = Panels.DIRECT, _ROWS_IN_STEP if is_large else most
        else:
            panels = Panels.STREAMED if is_far else Panels.COPIED
        passes = max(1, -(-self.k // most))
        return panels, max(1, -(-self.k // passes)) if isinstance(parts.k.extent, int) else most


def add_product(plan: Plan, stage: Stage, parts: Contraction, sizes: Sizes) -> None:
    is_k_major = is_outer(parts.a, parts.k, parts.m)
    cut = sizes.axis_to_cut(is_k_major)

    def laid_out(operand: Expr, *matrix: Var) -> Expr:
        return stored(plan, operand, [*[v for v in parts.batch if v in operand.unknowns], *matrix], stage.line)

    a, b = parts.a, parts.b
    if matrix_strides(a, parts.m, parts.k) is None:
        a = laid_out(a, parts.k, parts.m) if is_k_major else laid_out(a, parts.m, parts.k)
    if 1 not in (matrix_strides(b, parts.k, parts.n) or ()):
        b = laid_out(b, parts.n, parts.k) if is_outer(b, parts.n, parts.k) else laid_out(b, parts.k, parts.n)
    laid = dataclasses.replace(parts, a=a, b=b)
    panels, depth = sizes.panels(laid, cut, plan.may_fuse, b.attr[0] in plan.invariant)
    if panels is Panels.PACKED:
        b = _packed(plan, b, parts, sizes.width, stage.line)
    stage = split_divisions(dataclasses.replace(stage, value=a * b), keep=(parts.m, parts.n, parts.k))
    parts = Contraction(stage.axes[:-2], parts.m, parts.n, parts.k, *stage.value.args)
    tiled = (*parts.batch, cut) if cut is parts.m else (cut,)
    nest = Product(stage, tiled, sizes.cycles, parts, sizes.height, sizes.width, depth, panels)
    if cut is parts.k:
        plan.add_crossing(nest, a.dtype)
    else:
        plan.steps.append(nest)


def _packed(plan: Plan, b: Expr, parts: Contraction, width: int, line: str | None) -> Expr:
    n, k = parts.n, parts.k
    offset = (n.dim // width * k.extent + k.dim) * width + n.dim % width
    size = dims.ceil_divide(n.extent, width) * width * k.extent
    stage = Stage(plan.new_buffer(size, b.dtype), offset, (n, k), b, line=line)
    buffer = plan.copies.setdefault((Pack, stage.axes, b), stage.out)
    if buffer is stage.out:
        plan.steps.append(Pack(stage, (n,), REPACK_CYCLES * estimate(size) // plan.target.lanes(b.dtype), width))
    return expr.load(buffer, offset)
