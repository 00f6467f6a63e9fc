"""Turn facts into one straight-line function that checks them all."""

import math
import reprlib
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from plait.base.errors import FailedPrecondition
from plait.compiler.lasting_code import lasting_code
from plait.transforms.guards.facts import MISSING, Fact, Facts, Match, Node, class_member, dump, holds_bytes, raw_dict
from plait.transforms.guards.keys import is_scalar, snapshot_key
from plait.transforms.guards.origin import is_constant

# How each kind of read is written in the check, and in a message.
READS = {
    "attr": ("{owner}.{name}", "{owner}.{key}"),
    "member": ("class_member({owner}, {key})", "{owner}.{key}"),
    "declared": ("{owner}.__dict__[{key}]", "{owner}.{key}"),
    "own": ("{key} in {owner}.__dict__", "whether {owner}.{key} is set"),
    "hasattr": ("hasattr({owner}, {key})", "whether {owner}.{key} is set"),
    "names": ("tuple({owner}.__dict__)", "the attribute names of {owner}"),
    "item": ("{owner}[{key}]", "{owner}[{key!r}]"),
    "has": ("{key} in {owner}", "whether {owner}[{key!r}] is set"),
    "keys": ("tuple({owner})", "list({owner})"),
    "len": ("len({owner})", "len({owner})"),
    "contents": ("{key}({owner})", "{owner}"),
    "cell": ("{owner}.__closure__[{key}].cell_contents", "{key}"),
    "context": ("{owner}.get(MISSING)", "{owner}.get()"),
    "referent": ("{owner}()", "{owner}()"),
    "raw": ("raw_dict({owner})", "vars({owner})"),
    "holds": ("holds_bytes({owner}, {key})", "the contents of {owner}"),
    "dump": ("dump({owner})", "the contents of {owner}"),
    "bytes": ("bytes({owner})", "the contents of {owner}"),
    "tobytes": ("{owner}.tobytes()", "the contents of {owner}"),
    "tolist": ("{owner}.tolist()", "{owner}"),
    "position": ("True", "the position of the iterator {owner}"),  # it cannot be read, so it never matches
}
_UNPACKED = {"keys": "{owner}", "names": "{owner}.__dict__"}
_PRESENCE = ("own", "has", "hasattr")  # only an absence is ever recorded
_UNSHOWN = ("holds", "dump", "bytes", "tobytes", "position")
_LONGEST_PATH = 200


class Leaves:
    """Owned by a recorder, so that a guard, which lives longer, keeps no captured tensor alive."""

    values: tuple[Any, ...] = ()


class Guard:
    """`check()` gives None if anything that the trace read has changed, else the leaves now at the guarded paths."""

    def __init__(self, facts: Facts, leaves: Leaves) -> None:
        leaves.values = tuple(fact.found.value for fact in facts.log if fact.found.match is Match.LEAF)
        self._leaves = weakref.ref(leaves)
        self._program = _Program(facts)
        self.is_trivial, self.compares_identity = not facts.log, facts.compares_identity
        self.check: Callable[[], tuple[Any, ...] | None] = self._program.compile(explain=False)

    @property
    def leaves(self) -> tuple[Any, ...]:
        """The leaves as they were before the trace. Read this while the recorder is alive."""
        leaves = self._leaves()
        if leaves is None:
            raise FailedPrecondition("a guard's first leaves are released with its recorder; check() gives today's")
        return leaves.values

    def explain(self) -> str:
        """Name the first path that has changed."""
        failure = self._program.compile(explain=True)()
        if failure is None:
            return "nothing"
        index, now = failure
        path, before = self._program.descriptions[index]
        if before is None:
            return path
        after = _describe(now)
        return f"{path} ({before}, now {'another' if after == before else after})"


class _Program:
    """Source that holds only names of our own making: keys are constants, and attribute names are patched in."""

    def __init__(self, facts: Facts) -> None:
        leaf_type, opaque_types = facts.leaf_type, facts.opaque_types
        self.descriptions: list[tuple[str, str | None]] = []
        self._namespace: dict[str, Any] = {
            "__name__": __name__,
            "MISSING": MISSING,
            "is_leaf": lambda value: isinstance(value, leaf_type) and not isinstance(value, opaque_types),
            **{helper.__name__: helper for helper in (class_member, dump, holds_bytes, raw_dict, snapshot_key)},
        }
        self._constants: dict[int, str] = {}
        self._attributes: dict[str, str] = {}
        self._tests: list[tuple[str, str, str]] = []  # a variable, its expression, and when it fails
        self._quick: list[str] = []  # the same tests, in a form that need not say which one failed
        self._leaves: list[str] = []
        variables: dict[Node, str] = {}
        paths: dict[Node, str] = {}
        names = {(fact.owner, fact.read, fact.key): f"v{index}" for index, fact in enumerate(facts.log)}
        self._assigned: set[str] = set()
        for fact, variable in zip(facts.log, names.values(), strict=True):
            owner, found = fact.owner, fact.found
            for node in (owner, found):
                if node.label is not None and node not in variables and (node is owner or node.match is Match.TYPE):
                    is_weak = id(node.value) in facts.weak_roots
                    held = f"{self._constant(weakref.ref(node.value))}()" if is_weak else self._constant(node.value)
                    variables[node], paths[node] = held, node.label
            if found not in variables and _is_pinned(found):
                variables[found] = self._constant(found.value)
            failure = f"{variable} is not {variables[found]}" if found in variables else self._differs(variable, fact)
            self._tests.append((variable, self._expression(fact, variables[owner]), failure))
            self._quick += self._quick_lines(fact, variables[owner], _item_variables(fact, names))
            variables.setdefault(found, variable)
            path, noun = _path(fact, paths[owner])
            paths.setdefault(found, path[-_LONGEST_PATH:])
            self.descriptions.append((noun + path, None if fact.read in _UNSHOWN else _describe(found.value)))
        replaceable = [name for node, name in variables.items() if node.match is Match.TYPE]
        if facts.compares_identity and len(replaceable) > 1:
            count = f"len({{{', '.join(f'id({name})' for name in replaceable)}}})"
            self._tests.append(("distinct", count, f"distinct != {len(replaceable)}"))
            self._quick.append(f"if {count} != {len(replaceable)}: return")
            self.descriptions.append(("which containers are the same object", None))

    def _quick_lines(self, fact: Fact, owner: str, items: list[str] | None) -> list[str]:
        """The latest test in as few bytecodes as will do."""
        variable, expression, failure = self._tests[-1]
        if items:  # unpacking checks the length, and reads every item
            self._assigned.update(items)
            return [f"[{', '.join(items)}] = {owner}"]
        if fact.read in _UNPACKED and fact.found.match is Match.VALUE:
            keys = {f"k{index}": key for index, key in enumerate(fact.found.value)}
            tests = [f"if {self._unequal(name, key)}: return" for name, key in keys.items()]
            return [f"[{', '.join(keys)}] = {_UNPACKED[fact.read].format(owner=owner)}", *tests]
        if variable in self._assigned:
            return [f"if {failure}: return"]
        if fact.found.match is Match.VALUE or _is_pinned(fact.found):  # no later test needs the variable
            return [f"if {failure.replace(variable, f'({expression})')}: return"]
        return [f"{variable} = {expression}", f"if {failure}: return"]

    def _constant(self, value: object) -> str:
        name = self._constants.setdefault(id(value), f"c{len(self._constants)}")
        self._namespace[name] = value
        return name

    def _expression(self, fact: Fact, owner: str) -> str:
        if fact.read == "cell" and fact.owner.label is not None:  # a root is held anyway, and so may its cells be
            return f"{self._constant(fact.owner.value.__closure__[fact.key])}.cell_contents"
        template = READS[fact.read][0]
        name = self._attributes.setdefault(fact.key, f"a{len(self._attributes)}") if fact.read == "attr" else None
        return template.format(owner=owner, name=name, key=self._constant(fact.key) if "{key}" in template else None)

    def _differs(self, variable: str, fact: Fact) -> str:
        node, value = fact.found, fact.found.value
        if node.match is Match.LEAF:
            self._leaves.append(variable)
            return f"type({variable}) is not {self._constant(type(value))} and not is_leaf({variable})"
        if node.match is Match.TYPE:
            return f"type({variable}) is not {self._constant(type(value))}"
        if node.match is Match.IDENTITY:
            return f"{variable} is not {self._constant(weakref.ref(value))}() or {variable} is None"
        if fact.read in _PRESENCE:
            return variable
        is_shape = type(fact.owner.value) is np.ndarray and (fact.read, fact.key) == ("attr", "shape")
        if is_shape or fact.read in ("len", *_UNSHOWN):  # a new object each time, but always of one plain type
            return f"{variable} != {self._constant(value)}"
        return self._unequal(variable, value)

    def _unequal(self, variable: str, value: Any) -> str:
        """The same object passes at once. `!=` sees only a value of the right type, and so never a tensor."""
        kind = type(value)
        if value is None or kind is bool:
            return f"{variable} is not {value}"
        same = self._constant(value)
        if kind in (int, str, bytes) or (kind is float and value and not math.isnan(value)):
            return f"{variable} is not {same} and (type({variable}) is not {kind.__name__} or {variable} != {same})"
        return f"{variable} is not {same} and snapshot_key({variable}) != {self._constant(snapshot_key(value))}"

    def compile(self, explain: bool) -> Callable[[], Any]:
        if explain:
            body: list[str] = []
            for index, (variable, expression, failure) in enumerate(self._tests):
                body += f"at = {index}", f"{variable} = {expression}", f"if {failure}: return at, {variable}"
        else:
            body = [*self._quick, f"return ({''.join(f'{leaf}, ' for leaf in self._leaves)})"]
        lines = ["def check():", " try:", "  pass", *[f"  {line}" for line in body]]
        lines.append(f" except Exception: return {'at, MISSING' if explain else None}")
        code = lasting_code("\n".join(lines))
        names = {placeholder: str(name) for name, placeholder in self._attributes.items()}
        return FunctionType(code.replace(co_names=tuple(names.get(n, n) for n in code.co_names)), self._namespace)


def _item_variables(fact: Fact, names: dict[tuple[Node, str, Any], str]) -> list[str] | None:
    """If `fact` is the length of a list or tuple whose items are all read, the variables for those."""
    owner = fact.owner
    if fact.read == "len" and type(owner.value) in (list, tuple):
        with suppress(KeyError):
            return [names[owner, "item", index] for index in range(fact.found.value)]
    return None


def _is_pinned(node: Node) -> bool:
    """Whether the guard holds the object outright. One that may hold tensors, such as a model, is held weakly.

    Variables are pinned, since the trace holds their values anyway.
    """
    value = node.value
    if node.match is not Match.IDENTITY:
        return node.match is Match.VARIABLE
    if type(value) is FunctionType:
        return is_constant(value) or not (value.__closure__ or value.__defaults__ or value.__kwdefaults__)
    return not type(value).__weakrefoffset__ or issubclass(type(value), (type, ModuleType, CodeType))


def _path(fact: Fact, owner: str) -> tuple[str, str]:
    """The path that a fact reads, and the words that go before it in a message."""
    if owner == "globals()" and fact.read in ("item", "has"):
        return fact.key, "the global " if fact.read == "item" else "whether there is a global "
    if fact.read == "cell":
        return fact.owner.value.__code__.co_freevars[fact.key], "the closure variable "
    key = fact.key
    if owner == "os.environ" and isinstance(key, bytes):
        key = key.decode(errors="replace")
    return READS[fact.read][1].format(owner=owner, key=key if is_scalar(key) else ...), ""


def _describe(value: Any) -> str:
    if value is MISSING:
        return "missing"
    if type(value) is int and value.bit_length() > 256:
        return "a huge int"
    if is_scalar(value) or (type(value) is tuple and all(type(item) in (int, str) for item in value)):
        return reprlib.repr(value)
    return f"a {type(value).__name__}"
