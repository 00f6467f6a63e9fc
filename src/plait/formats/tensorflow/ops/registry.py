"""The table of ops. A function's signature declares its op: inputs by position, and attributes by keyword.

The annotation of an input says what it is converted to. That of an attribute says which values are supported, and its
default is TensorFlow's, since files leave those out.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias, TypeVar, get_origin

import msgspec

from plait.array.tensor import Tensor
from plait.array.variable import Variable
from plait.base.dims import Dim
from plait.base.errors import InvalidArgument, Unimplemented
from plait.formats.symbolic import folding
from plait.formats.symbolic.values import only, tensor
from plait.formats.tensorflow.ops.sizes import MAX_SETTINGS, elements

F = TypeVar("F", bound=Callable[..., Any])

OPERATORS: dict[str, "Operator"] = {}


def size(x: Any) -> Dim:
    return only(list(elements(x)))


Ints: TypeAlias = tuple[int, ...]
Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=MAX_SETTINGS)]
Sizes: TypeAlias = Annotated[tuple[Dim, ...], elements]
Size: TypeAlias = Annotated[Dim, size]
Axis: TypeAlias = Annotated[int, lambda x: size(x).__index__()]
Moved: TypeAlias = Annotated[Tensor, tensor]
"""A tensor whose elements the op only rearranges, so that they may be symbolic sizes."""

_IMPLIED_BY_INPUTS = (
    "N U T TI Ta Tb Tin Tout Tcond Tidx Tindex Tindices Tparams Taxis Tshape Tdim Tlen Tperm Tmultiples Tpaddings "
    "Tshift Tblock_shape Tcrops Tnumsegments Tk Tseed Tlabels SrcT Index index_type shape_type dtype element_dtype"
)
_HINTS = (
    "use_cudnn_on_gpu grad_a grad_b grad_x grad_y output_shapes parallel_iterations config config_proto executor_type "
    "use_locking validate_shape validate_indices summarize"
)
_IGNORED = frozenset(f"{_IMPLIED_BY_INPUTS} {_HINTS}".split())


def is_ignored(attribute: str) -> bool:
    """Whether the results are the same without it. TensorFlow's notes to itself begin with an underscore."""
    return attribute.startswith("_") or attribute in _IGNORED


class Operator:
    def __init__(
        self,
        fn: Callable[..., Any],
        outputs: Sequence[str] = (),
        has_effect: bool = False,
        folds: bool = False,
        on_sizes: Callable[..., Any] | None = None,
        attributes_of: Callable[..., Any] | None = None,
        vet: Callable[..., None] = lambda **attributes: None,
    ) -> None:
        """`outputs` names them where there are several kinds.

        An op that `folds` is worked out while tracing if its inputs are known. `on_sizes` does that for symbolic
        ones: it gives the results, or None if it cannot. `vet` raises `Unimplemented` for attributes that no
        annotation can rule out.
        """
        self.fn, self.outputs, self.has_effect, self.on_sizes, self.vet = fn, outputs, has_effect, on_sizes, vet
        inputs = [p for p in inspect.signature(fn).parameters.values() if p.kind < p.KEYWORD_ONLY]
        self._kinds = [p.annotation for p in inputs]
        self._is_variadic = any(p.kind is p.VAR_POSITIONAL for p in inputs)
        self._folds = folds or on_sizes is not None or Moved in self._kinds
        keywords = inspect.signature(attributes_of or fn).parameters.values()
        self.attributes = {p.name: p for p in keywords if p.kind is p.KEYWORD_ONLY}
        self.required = {name for name, p in self.attributes.items() if p.default is p.empty}

    def takes(self, count: int) -> bool:
        return count >= len(self._kinds) - 1 if self._is_variadic else count == len(self._kinds)

    def checked(self, attribute: str, value: Any) -> Any:
        try:
            return msgspec.convert(value, self.attributes[attribute].annotation)
        except msgspec.ValidationError:
            raise Unimplemented(f"with the value {value!r:.100}") from None

    def __call__(self, *inputs: Any, **attributes: Any) -> Sequence[Any]:
        kinds = [self._kinds[min(n, len(self._kinds) - 1)] for n in range(len(inputs))]

        def run(values: Sequence[Any]) -> Sequence[Any]:
            results = self.fn(*map(_converted, kinds, values), **attributes)
            return results if isinstance(results, tuple | list) else [results]

        folded = None
        if self._folds and folding.is_foldable(inputs):
            if not folding.is_symbolic(inputs):
                folded = folding.computed(run, inputs)
            elif self.on_sizes:
                folded = self.on_sizes(*inputs, **attributes)
            elif Moved in kinds:
                folded = folding.moved(run, inputs, slice(first := kinds.index(Moved), first + kinds.count(Moved)))
        return folded or run(inputs)


def _converted(kind: Any, x: Any) -> Any:
    if get_origin(kind) is Annotated:
        return kind.__metadata__[0](x)
    if kind is Tensor or kind is inspect.Parameter.empty:
        return tensor(x)
    if kind is not Any and not isinstance(x, kind):
        wanted = "variable" if kind is Variable else kind.__name__
        raise InvalidArgument(f"a {type(x).__name__} stands where a {wanted} should")
    return x


def op(*names: str, **options: Any) -> Callable[[F], F]:
    def register(fn: F) -> F:
        OPERATORS.update(dict.fromkeys(names, Operator(fn, **options)))
        return fn

    return register


def unary(**functions: Callable[[Tensor], Tensor]) -> None:
    def register(name: str, fn: Callable[[Tensor], Tensor]) -> None:
        op(name, folds=True)(lambda x: fn(x))  # which hides any further parameters

    for name, fn in functions.items():
        register(name, fn)
