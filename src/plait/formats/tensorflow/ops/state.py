"""Ops on variables. TensorFlow's handle to one is the `Variable` itself."""

from plait.array.tensor import Tensor
from plait.array.variable import Variable
from plait.formats.tensorflow.ops.registry import op
from plait.formats.tensorflow.ops.sizes import in_shape


@op("ReadVariableOp")
def read(variable: Variable) -> Tensor:
    return variable.read()


@op("AssignVariableOp", "Assign", has_effect=True)
def assign(variable: Variable, value: Tensor) -> Tensor:
    variable.assign(in_shape(value, variable.shape))
    return variable.read()


@op("AssignAddVariableOp", "AssignAdd", has_effect=True)
def assign_add(variable: Variable, amount: Tensor) -> Tensor:
    return assign(variable, variable + in_shape(amount, variable.shape))


@op("AssignSubVariableOp", "AssignSub", has_effect=True)
def assign_sub(variable: Variable, amount: Tensor) -> Tensor:
    return assign(variable, variable - in_shape(amount, variable.shape))
