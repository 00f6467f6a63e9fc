"""Tell users' code, whose reads are guarded, from the libraries that a trace runs through."""

import os
import sys
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

from plait.array.composite import composite
from plait.transforms.guards.keys import is_a

_LIBRARIES = frozenset({"plait", "numpy", "ml_dtypes", "optree", "llvmlite"})
# Layers, optimizers and generators read their own attributes, which are a user's to change.
_USER_PACKAGES = ("plait.nn.", "plait.optim.", "plait.array.random.")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def package_of(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def is_user_namespace(namespace: Mapping[str, Any]) -> bool:
    package = package_of(namespace)
    if package in _LIBRARIES:
        return f"{namespace['__name__']}.".startswith(_USER_PACKAGES)
    if package.startswith("namedtuple_"):  # the constructors that `collections` writes
        return False
    if package in sys.stdlib_module_names:  # a user's module may share a name with a standard one
        file = namespace.get("__file__")
        return isinstance(file, str) and file.endswith(".py") and not file.startswith(_STANDARD_LIBRARY)
    return True


def namespace_of(value: Any) -> Mapping[str, Any]:
    """The globals of the module that defines a function, a class or an instance's class."""
    if type(value) is FunctionType:
        return value.__globals__
    if is_a(value, ModuleType):
        return vars(value)
    name = (value if is_a(value, type) else type(value)).__module__
    return getattr(sys.modules.get(name), "__dict__", {"__name__": name})


def is_user_defined(value: object) -> bool:
    return is_user_namespace(namespace_of(value))


def is_ours(value: object) -> bool:
    return package_of(namespace_of(value)) == "plait"


def is_constant(value: object) -> bool:
    """Whether `value` is a module, function, public op or private helper of Plait's.

    A closure or a callable object is not, since it may hold a user's function.
    """
    kind = type(value)
    if type(value) is FunctionType:
        is_op = value.__globals__ is composite.__globals__
        return is_op or (is_ours(value) and "<locals>" not in value.__code__.co_qualname)
    is_helper = kind.__name__.startswith("_") and kind.__bases__ == (object,) and not callable(value)
    return (is_helper or is_a(value, ModuleType)) and is_ours(value)
