"""Schedules a matrix product: how it is cut among tiles, and how its operands reach the registers."""

import dataclasses

from plait.base import dims, dtypes, expr
from plait.base.dims import Dim, Var, estimate
from plait.base.expr import Expr
from plait.compiler.axes import normalize, split_divisions
from plait.compiler.contraction import Contraction, matrix_strides
from plait.compiler.cpu.loops.schedule import REPACK_CYCLES, add_loops, stored
from plait.compiler.cpu.nests import FEW_ROWS, LONG, PARALLEL_CYCLES, Pack, Product
from plait.compiler.cpu.plan import Plan, is_outer
from plait.compiler.cpu.products.gemm import Panels
from plait.compiler.cpu.products.register_tiles import HEIGHT, panel_width
from plait.compiler.cpu.target import Target
from plait.compiler.program import Stage, extent

_ROWS_IN_STEP = 12  # memory is quickest when about this many long rows are read side by side
_SLIM_BYTES = 20  # of a row of the result: a register tile takes as long for this as for half a vector
_INLINE_ROWS, _INLINE_STEPS = 5 * HEIGHT, 128


class Sizes:
    """A product's likely sizes, and the choices that follow from them."""

    def __init__(self, parts: Contraction, target: Target) -> None:
        self.parts, self.target, dtype = parts, target, parts.a.dtype
        self.m, self.n, self.k = (estimate(var.extent) for var in (parts.m, parts.n, parts.k))
        self.fewest_rows = dims.small_estimate(parts.m.extent, 1)
        self.batch = estimate(extent(parts.batch))
        self.width, self.lanes = panel_width(target, dtype), target.lanes(dtype)
        self.cycles = self.batch * self.m * self.k * -(-self.n // self.lanes)
        self.b_bytes = self.k * self.n * dtype.itemsize
        self.is_k_major = is_outer(parts.a, parts.k, parts.m)

    def suit_register_tiles(self, plan: Plan) -> bool:
        """Few rows or columns leave a tile mostly empty, and then vectors along `k` do better."""
        parts = self.parts
        a_along_k, b_along_k = (
            dims.stride(x.position, parts.k) == 1 and self.k >= 2 * self.lanes for x in (parts.a, parts.b)
        )
        is_packed_once = parts.b.op == "load" and parts.b.attr[0] in plan.invariant
        is_slim = self.n < self.lanes and self.n * parts.a.dtype.itemsize <= _SLIM_BYTES
        is_narrow = (a_along_k and is_slim) or (b_along_k and self.m < HEIGHT and not is_packed_once)
        return parts.a.dtype.itemsize >= 4 and not is_narrow

    def is_transposed_each_time(self, plan: Plan) -> bool:
        b = self.parts.b
        return b.op == "load" and b.attr[0] not in plan.invariant and dims.stride(b.position, self.parts.k) == 1

    def suit_turning(self, plan: Plan) -> bool:
        """Whether the second operand lies transposed, and the first has too few rows to repay undoing that."""
        parts = self.parts
        if parts.batch or not self.is_transposed_each_time(plan):
            return False
        is_large = self.b_bytes > self.target.l2_bytes and min(self.n, self.k) >= 16 * self.m
        return is_large and dims.surely_at_most(parts.m.extent, self.width)

    def axis_to_cut(self, plan: Plan) -> Var:
        """Rows let the product fuse with its neighbours, so the other axes must have a reason."""
        m, n, k, parts, cache = self.m, self.n, self.k, self.parts, self.target.l2_bytes
        # With batch axes, the tiles of `k` add to the result itself, so it would stay unwritten if there were none.
        has_terms = dims.surely_at_most(1, parts.k.extent) or parts.k.extent == parts.m.extent
        may_cut_terms = has_terms or not parts.batch
        if self.batch != 1:  # a large, transposed operand was made along `k`, and so need never be whole
            rows, terms = (dims.small_estimate(var.extent, LONG) for var in (parts.m, parts.k))
            is_large = rows * terms * parts.a.dtype.itemsize > cache // 2 and 2 * n <= min(rows, terms)
            return parts.k if self.is_k_major and is_large and may_cut_terms else parts.m
        is_deep = k >= max(128, 4 * m * n // (m + n), m, n) and (self.is_k_major or m < 8 * HEIGHT)
        if is_deep and may_cut_terms and self.cycles > PARALLEL_CYCLES:
            return parts.k
        rows = 4 * self.fewest_rows if self.fewest_rows != m and self.b_bytes > 4 * cache else m
        # Few rows do not repay a copy of a transposed operand that then has to reach every core.
        fewest = 10 if self.is_transposed_each_time(plan) and self.b_bytes > cache // 4 else 4
        is_wide = (self.b_bytes > cache * 4 and 2 * n >= rows) or m < fewest * HEIGHT
        return parts.n if is_wide and n >= 2 * self.width else parts.m

    def panels(self, b: Expr, cut: Var, may_fuse: bool, is_invariant: bool) -> Panels:
        """How the second operand is read, as it is finally laid out."""
        parts = self.parts
        is_shared = b.unknowns.isdisjoint(parts.batch)
        is_by_rows = dims.stride(b.position, parts.n) == 1
        if is_shared and is_invariant and (not is_by_rows or (self.n > self.width and self.fewest_rows < 20 * HEIGHT)):
            return Panels.PACKED
        if is_by_rows:
            # Cut along `k`, a tile's part of it is small, and was likely just made.
            is_small_part = cut is parts.k and self.n <= self.width * (16 if may_fuse else 1)
            return Panels.DIRECT if is_small_part or self.b_bytes <= self.target.l1_bytes else Panels.STREAMED
        # Each tile would transpose it again, and fusion may leave tiles of few rows. But a large one is far away.
        least_rows = 128 * HEIGHT if self.b_bytes > self.target.l2_bytes // 2 else 0 if may_fuse else 32 * HEIGHT
        is_reused = is_shared and cut is parts.m and self.batch * self.fewest_rows >= least_rows
        return Panels.PACKED if is_reused else Panels.STREAMED

    def depth(self, b: Expr, k: Var) -> tuple[int, Dim]:
        """The most of `k` that one pass over a panel covers, and how much it does cover."""
        most = self.target.l2_bytes // 8 // self.target.panel_bytes
        if isinstance(k.extent, int):
            most = max(1, -(-k.extent // max(1, -(-k.extent // most))))
        is_far = self.b_bytes > self.target.l2_bytes // 2
        if is_far and dims.stride(b.position, self.parts.n) == 1 and most > _ROWS_IN_STEP:
            has_many_rows = dims.least(self.parts.m.extent // (FEW_ROWS + 1), 1)
            return most, _ROWS_IN_STEP + has_many_rows * (most - _ROWS_IN_STEP)
        return most, most

    @property
    def is_tiny(self) -> bool:
        """Whether it is one panel, and has few rows, gives each little work, or needs tall tiles to be efficient."""
        m, n, k = (var.extent for var in (self.parts.m, self.parts.n, self.parts.k))
        if not isinstance(n, int) or n > self.width or not dims.surely_at_most(1, k):
            return False
        is_brief = dims.surely_at_most(k * -(-n // self.lanes), _INLINE_STEPS)
        return is_brief or dims.surely_at_most(m, _INLINE_ROWS) or n <= self.lanes

    @property
    def suit_pairs(self) -> bool:
        """Whether the operands are bfloat16, and large enough to repay putting them in pairs."""
        are_halves = all(map(_is_widened_bfloat16, (self.parts.a, self.parts.b)))
        is_large = isinstance(self.parts.k.extent, int) and min(4 * self.m, self.n, self.k) >= 2 * self.lanes
        return self.target.multiplies_pairs and are_halves and is_large


def _is_widened_bfloat16(x: Expr) -> bool:
    return x.op == "call" and x.attr.name == "to_float32" and x.args[0].dtype is dtypes.bfloat16


def add_product(plan: Plan, stage: Stage, parts: Contraction, sizes: Sizes) -> None:
    def laid_out(operand: Expr, *matrix: Var) -> Expr:
        return stored(plan, operand, [*[v for v in parts.batch if v in operand.unknowns], *matrix], stage.line)

    if sizes.suit_turning(plan):
        return _add_turned(plan, stage, parts)
    a, b, m, n, k, cut = parts.a, parts.b, parts.m, parts.n, parts.k, sizes.axis_to_cut(plan)
    tables: tuple[Expr, ...] = ()
    if is_paired := sizes.suit_pairs:
        k = Var("k", dims.ceil_divide(k.extent, 2))
        cut = k if cut is parts.k else cut
        a, b = (_in_pairs(plan, x.args[0], parts, axes, k, stage.line) for x, axes in ((a, (m, k)), (b, (k, n))))
    elif matrix_strides(a, m, k) is None:
        if offsets := _separated(a, parts):
            tables = tuple(stored(plan, expr.index(part), [var], stage.line) for var, part in offsets.items())
        else:
            a = laid_out(a, k, m) if sizes.is_k_major else laid_out(a, m, k)
    if 1 not in (matrix_strides(b, k, n) or ()):
        b = laid_out(b, n, k) if is_outer(b, n, k) else laid_out(b, k, n)
    panels = Panels.STREAMED if is_paired else sizes.panels(b, cut, plan.may_fuse, b.attr[0] in plan.invariant)
    if panels is Panels.PACKED:
        b = _packed(plan, b, parts, sizes.width, stage.line)
    stage = dataclasses.replace(stage, value=Expr("mul", (a, b, *tables), stage.out.dtype, None), over=(k,))
    stage = split_divisions(stage, keep=(m, n, k))
    is_inline = sizes.is_tiny and panels is not Panels.STREAMED
    batch = stage.axes[:-2]
    tiled = batch if is_inline and sizes.batch >= 64 and sizes.m <= 16 * HEIGHT and cut is m else (*batch, cut)
    cycles = sizes.cycles // (1 + is_paired)
    nest = Product(stage, tiled, cycles, sizes.width, *sizes.depth(b, k), panels, is_inline)
    if nest.crosses:
        plan.add_crossing(nest, stage.out.dtype)
    else:
        plan.steps.append(nest)


def _add_turned(plan: Plan, stage: Stage, parts: Contraction) -> None:
    """Make the transpose of the result, for which the small operand is transposed in place of the large."""
    m, n, k = parts.m, parts.n, parts.k
    turned = Contraction((), n, m, k, parts.b, stored(plan, parts.a, [k, m], stage.line))
    buffer, offset = plan.new_buffer(m.extent * n.extent, stage.out.dtype), n.dim * m.extent + m.dim
    product = dataclasses.replace(stage, out=buffer, offset=offset, axes=(n, m), value=turned.a * turned.b)
    add_product(plan, product, turned, Sizes(turned, plan.target))
    add_loops(plan, normalize(dataclasses.replace(stage, value=expr.load(buffer, offset), combine=None, over=())))


def _in_pairs(plan: Plan, x: Expr, parts: Contraction, matrix: tuple[Var, Var], k: Var, line: str | None) -> Expr:
    """A load of the kth two terms of `x` as one word. An odd term is paired with zero."""
    axes = (*[var for var in parts.batch if var in x.unknowns], *matrix)
    offset = dims.offset([var.dim for var in axes], dims.row_major(tuple(var.extent for var in axes)))
    buffer, (whole, odd) = plan.new_buffer(extent(axes), dtypes.uint32), divmod(int(parts.k.extent), 2)

    def term(index: Dim) -> Expr:
        return expr.substitute(x, {parts.k: index}).bitcast(dtypes.uint16).convert(dtypes.uint32)

    pair = Var("pair", whole)
    stages = [({k: pair.dim}, term(2 * pair.dim) | term(2 * pair.dim + 1) << 16, (pair,))]
    for place, value, along in stages + [({k: whole}, term(2 * whole), ())] * odd:
        loops = tuple(each for var in axes for each in (along if var is k else (var,)))
        add_loops(plan, normalize(Stage(buffer, dims.substitute(offset, place), loops, value, line=line)))
    return expr.load(buffer, offset)


def _separated(a: Expr, parts: Contraction) -> dict[Var, Dim] | None:
    """If `a` is loaded from an offset for its row plus one for its column, as windows are, those two."""
    if a.op != "load" or expr.lookups(a.position):
        return None
    terms = dims.terms(a.position)
    offsets = {
        var: dims.from_terms({term: n for term, n in terms.items() if any(var in atom.unknowns for atom in term)})
        for var in (parts.m, parts.k)
    }
    is_apart = all(atom is var or not atom.varies for var, part in offsets.items() for atom in dims.unknowns(part))
    return offsets if is_apart else None


def _packed(plan: Plan, b: Expr, parts: Contraction, width: int, line: str | None) -> Expr:
    n, k = parts.n, parts.k
    offset = (n.dim // width * k.extent + k.dim) * width + n.dim % width
    size = dims.ceil_divide(n.extent, width) * width * k.extent
    stage = Stage(plan.new_buffer(size, b.dtype), offset, (n, k), b, line=line)
    buffer = plan.copies.setdefault((Pack, stage.axes, b), stage.out)
    if buffer is stage.out:
        plan.steps.append(Pack(stage, (n,), REPACK_CYCLES * estimate(size) // plan.target.lanes(b.dtype), width))
    return expr.load(buffer, offset)
