"""TensorFlow's lists of tensors. The items have one shape, and are held stacked."""

from dataclasses import dataclass
from typing import Any

import plait as pt
from plait.array.checks import check_indices
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.dims import Dim, Shape
from plait.base.dtypes import DType
from plait.base.errors import FailedPrecondition
from plait.formats.symbolic.values import Known, tensor
from plait.formats.tensorflow.ops.indexing import gather
from plait.formats.tensorflow.ops.registry import Size, op, size
from plait.formats.tensorflow.ops.sizes import elements, in_shape


@dataclass(frozen=True, eq=False)
class TensorList:
    """Until an item is set there is no stack, and the shape of an item may not be known."""

    length: Dim
    dtype: DType
    item_shape: Shape | None
    stack: Tensor | None = None

    @classmethod
    def of(cls, stack: Tensor) -> "TensorList":
        return cls(stack.shape[0], stack.dtype, stack.shape[1:], stack)

    def stacked(self, item_shape: Shape | None = None) -> Tensor:
        if self.stack is not None:
            return self.stack
        if (shape := self.item_shape if item_shape is None else item_shape) is None:
            raise FailedPrecondition("the shape of a list's items is not known, since none has been set")
        return pt.zeros((self.length, *shape), dtype=self.dtype)


def _definite(shape: Any) -> Shape | None:
    """-1 stands for a size, or a rank, that is not known."""
    return elements(shape) if isinstance(shape, Known) and -1 not in elements(shape) else None


@op("TensorListReserve")
def reserve(item_shape: Any, length: Size, *, element_dtype: DType) -> TensorList:
    return TensorList(length, element_dtype, _definite(item_shape))


@op("TensorListFromTensor")
def from_tensor(stack: Tensor, item_shape: Any) -> TensorList:
    return TensorList.of(stack)


@op("TensorListStack")
def to_tensor(items: TensorList, item_shape: Any, *, num_elements: int = -1) -> Tensor:
    stack = items.stacked(_definite(item_shape))
    return stack if num_elements < 0 else in_shape(stack, (num_elements, *stack.shape[1:]))


@op("TensorListLength")
def length(items: TensorList) -> Known:
    return Known(items.length, pt.int32)


@op("TensorListGetItem", "TensorListGather")
def get(items: TensorList, index: Tensor, item_shape: Any) -> Tensor:
    return gather(items.stacked(_definite(item_shape)), index, 0)


@op("TensorListSetItem")
def put(items: TensorList, index: Any, item: Tensor, *, resize_if_index_out_of_bounds: bool = False) -> TensorList:
    stack = Tensor(items.stacked(item.shape)._value)
    item = in_shape(item, stack.shape[1:])
    if resize_if_index_out_of_bounds:
        stack = pt.pad(stack, [(0, dims.greatest(size(index) + 1 - items.length, 0)), *[(0, 0)] * item.ndim])
    if isinstance(index, Known) and (size(index), stack.shape[0]) == (0, 1):
        return TensorList.of(pt.expand_dims(item, 0))
    check_indices(tensor(index), stack.shape[0])
    stack[tensor(index)] = item
    return TensorList.of(stack)
