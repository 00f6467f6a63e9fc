"""Turn facts into one straight-line function that checks them all."""

import reprlib
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from plait.base.errors import FailedPrecondition
from plait.transforms.guards.facts import (
    MISSING,
    Fact,
    Facts,
    Match,
    Node,
    class_member,
    contents,
    dump,
    holds_bytes,
    raw_dict,
)
from plait.transforms.guards.keys import is_scalar, snapshot_key

# How each kind of read is written in the check, and in a message.
READS = {
    "attr": ("{owner}.{name}", "{owner}.{key}"),
    "member": ("class_member({owner}, {key})", "{owner}.{key}"),
    "own": ("{key} in {owner}.__dict__", "whether {owner}.{key} is set"),
    "hasattr": ("hasattr({owner}, {key})", "whether {owner}.{key} is set"),
    "names": ("tuple({owner}.__dict__)", "the attribute names of {owner}"),
    "item": ("{owner}[{key}]", "{owner}[{key!r}]"),
    "has": ("{key} in {owner}", "whether {owner}[{key!r}] is set"),
    "keys": ("tuple({owner})", "list({owner})"),
    "len": ("len({owner})", "len({owner})"),
    "contents": ("contents({owner})", "{owner}"),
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
        self.is_trivial = not facts.log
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
            **{
                helper.__name__: helper
                for helper in (class_member, contents, dump, holds_bytes, raw_dict, snapshot_key)
            },
        }
        self._attributes: dict[str, str] = {}
        self._tests: list[tuple[str, str, str]] = []  # a variable, its expression, and when it fails
        self._leaves: list[str] = []
        variables: dict[Node, str] = {}
        paths: dict[Node, str] = {}
        for fact in facts.log:
            owner, found = fact.owner, fact.found
            for node in (owner, found):
                if node.label is not None and node not in variables and (node is owner or node.match is Match.TYPE):
                    variables[node], paths[node] = self._constant(node.value), node.label
            variable = f"v{len(self._tests)}"
            failure = f"{variable} is not {variables[found]}" if found in variables else self._differs(variable, found)
            self._tests.append((variable, self._expression(fact, variables[owner]), failure))
            variables.setdefault(found, variable)
            path, noun = _path(fact, paths[owner])
            paths.setdefault(found, path[-_LONGEST_PATH:])
            self.descriptions.append((noun + path, None if fact.read in _UNSHOWN else _describe(found.value)))
        replaceable = [name for node, name in variables.items() if node.match is Match.TYPE]
        if facts.compares_identity and len(replaceable) > 1:
            ids = ", ".join(f"id({name})" for name in replaceable)
            self._tests.append(("distinct", f"len({{{ids}}})", f"distinct != {len(replaceable)}"))
            self.descriptions.append(("which containers are the same object", None))

    def _constant(self, value: object) -> str:
        name = f"c{len(self._namespace)}"
        self._namespace[name] = value
        return name

    def _expression(self, fact: Fact, owner: str) -> str:
        template = READS[fact.read][0]
        name = self._attributes.setdefault(fact.key, f"a{len(self._attributes)}") if fact.read == "attr" else None
        return template.format(owner=owner, name=name, key=self._constant(fact.key) if "{key}" in template else None)

    def _differs(self, variable: str, node: Node) -> str:
        value = node.value
        if node.match is Match.LEAF:
            self._leaves.append(variable)
            return f"type({variable}) is not {self._constant(type(value))} and not is_leaf({variable})"
        if node.match is Match.TYPE:
            return f"type({variable}) is not {self._constant(type(value))}"
        if node.match is Match.VALUE:
            same, key = self._constant(value), self._constant(snapshot_key(value))
            if type(value) is tuple and all(type(item) in (int, str) for item in value):  # a shape, or a dict's keys
                types = self._constant([type(item) for item in value])
                return f"type({variable}) is not tuple or [*map(type, {variable})] != {types} or {variable} != {same}"
            return f"{variable} is not {same} and snapshot_key({variable}) != {key}"
        if type(value).__weakrefoffset__ and _may_hold_tensors(value):
            return f"{variable} is not {self._constant(weakref.ref(value))}() or {variable} is None"
        return f"{variable} is not {self._constant(value)}"

    def compile(self, explain: bool) -> Callable[[], Any]:
        lines = ["def check():", " try:", "  pass"]
        for index, (variable, expression, failure) in enumerate(self._tests):
            if explain:
                lines.append(f"  at = {index}")
            lines.append(f"  {variable} = {expression}")
            lines.append(f"  if {failure}: return {f'at, {variable}' if explain else None}")
        lines.append(f" except Exception: return {'at, MISSING' if explain else None}")
        if not explain:
            lines.append(f" return ({''.join(f'{leaf}, ' for leaf in self._leaves)})")
        scope: dict[str, Any] = {}
        exec(compile("\n".join(lines), "<plait guard>", "exec"), scope)
        code = scope.pop("check").__code__
        names = {placeholder: str(name) for name, placeholder in self._attributes.items()}
        return FunctionType(code.replace(co_names=tuple(names.get(n, n) for n in code.co_names)), self._namespace)


def _may_hold_tensors(value: object) -> bool:
    if type(value) is FunctionType:
        return bool(value.__closure__ or value.__defaults__ or value.__kwdefaults__)
    return not issubclass(type(value), (type, ModuleType, CodeType))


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
