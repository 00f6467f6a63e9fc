"""List the access paths, such as `self.cfg["k"]`, that a code object can read."""

import dis
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, pairwise
from types import CodeType
from typing import Any, NamedTuple

# A step is a kind and a key. The value that a path ends on is used in some unknown way, unless the last step says how.
#   attr, item   `.key`, `[key]`                   probe   `.key`, where its absence is an answer too
#   get          `.get(key, ...)`                  len     `len(...)`
#   any          any attribute that starts `key`   super   `super().key`
#   variables    a search of `vars(...)`           write   a store, which reads nothing
Step = tuple[str, Any]
Path = tuple[Step, ...]

ANY: Path = (("any", ""),)
_LOCAL_LOADS = frozenset({"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"})
_GLOBAL_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
_ATTRIBUTE_LOADS = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
_ADD = 0  # the argument of BINARY_OP for `+`
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}


@dataclass
class Reads:
    globals: defaultdict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    locals: defaultdict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))  # arguments and cells
    floating: list[Path] = field(default_factory=list)  # these start at a value that is known only at run time
    stored: set[str] = field(default_factory=set)  # attributes, globals and cells that the code assigns
    imports: list[str] = field(default_factory=list)  # a relative name keeps its dots
    name_holders: set[str] = field(default_factory=set)  # each variable used as in `getattr(x, variable)`
    compares_identity: bool = False


class _Op(NamedTuple):
    name: str
    value: Any = None
    effect: int = 0  # on the depth of the stack
    joins: bool = False  # a jump lands here, so the operands may come from elsewhere


@lru_cache(maxsize=4096)
def reads_of(code: CodeType) -> Reads:
    ops = _decode(code)
    reads = Reads()
    assigned = {op.value for op in ops if op.name in ("STORE_FAST", "STORE_DEREF")}
    attribute = "probe" if "AttributeError" in code.co_names else "attr"
    understood: set[int] = set()  # the loads of builtins whose calls became steps
    at = 0
    while at < len(ops):
        op, start = ops[at], at
        at += 1
        if op.name in _LOCAL_LOADS or op.name in _GLOBAL_LOADS:
            path, at = _path(ops, at, attribute)
            if (ending := _builtin_call(ops, start - 1, at, reads)) is not None:
                understood.add(start - 1)
                path += ending
            if op.name in _GLOBAL_LOADS:
                reads.globals[op.value].append(path)
            elif op.value in code.co_freevars or op.value not in assigned:
                reads.locals[op.value].append(path)
            else:
                reads.floating.append(path)
        elif op.name in _ATTRIBUTE_LOADS or op.name == "IMPORT_FROM":
            path, at = _path(ops, at, attribute)
            reads.floating.append(((attribute, op.value), *path))
        elif op.name == "MATCH_CLASS":
            reads.floating += [ANY] if op.value else [(("probe", name),) for name in ops[start - 1].value]
        elif op.name == "IMPORT_NAME":
            reads.imports.append("." * ops[start - 2].value + op.value)
        elif op.name in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
            reads.stored.add(op.value)
    builtins = {op.value for at, op in enumerate(ops) if op.name in _GLOBAL_LOADS and at not in understood}
    if builtins & {"getattr", "hasattr", "vars", "dir"} or {"attrgetter", "methodcaller"} & set(code.co_names):
        reads.floating.append(ANY)
    reads.compares_identity = "id" in builtins or any(
        op.name == "IS_OP" and before.name != "LOAD_CONST" for before, op in pairwise(ops)
    )
    if "super" in code.co_names and code.co_argcount:
        reads.locals[code.co_varnames[0]] += [(("super", name),) for name in code.co_names]
    for inner in code.co_consts:
        if isinstance(inner, CodeType):  # a function made during the trace reaches older cells through this one
            for name in set(inner.co_freevars) & set(code.co_freevars):
                reads.locals[name] += reads_of(inner).locals.get(name, ())
    return reads


def _decode(code: CodeType) -> list[_Op]:
    """The instructions of `code`, less the differences between Python versions."""
    ops: list[_Op] = []
    joins = False
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        joins |= instruction.is_jump_target
        if name in ("EXTENDED_ARG", "PRECALL", "NOP"):
            continue
        if name in _PAIRS:
            for part, variable in zip(_PAIRS[name], value, strict=True):
                ops.append(_Op(part, variable, 1 if part == "LOAD_FAST" else -1, joins))
        elif name == "LOAD_FAST" and value in code.co_cellvars + code.co_freevars:
            ops.append(_Op("LOAD_CLOSURE", value, 1, joins))
        else:
            effect = -value - 1 if name == "CALL" else dis.stack_effect(instruction.opcode, instruction.arg)
            ops.append(_Op(name, value, effect, joins))
        joins = False
    return [*ops, _Op("END", joins=True), _Op("END", joins=True)]


def _path(ops: list[_Op], at: int, attribute: str) -> tuple[Path, int]:
    """The steps that `ops[at:]` apply to the value on top of the stack, and where they end."""
    steps: list[Step] = []
    while not ops[at].joins:
        op, following = ops[at], ops[at + 1]
        if op.name in _ATTRIBUTE_LOADS:
            if op.value == "get" and following.name == "LOAD_CONST" and _later_arguments(ops, at + 2) is not None:
                return (*steps, ("get", following.value)), at + 1
            steps.append((attribute, op.value))
            at += 1
        elif op.name == "LOAD_CONST" and following.name == "BINARY_SUBSCR" and not following.joins:
            steps.append(("item", op.value))
            at += 2
        else:
            if op.name == "STORE_ATTR" or (op.effect == 1 and following.name == "STORE_SUBSCR"):
                steps.append(("write", None))
            break
    return tuple(steps), at


def _later_arguments(ops: list[_Op], at: int) -> list[_Op] | None:
    """If the value on top of the stack is the whole first argument of a call, the code for the other arguments."""
    depth = 0
    for end in range(at, len(ops)):
        op = ops[end]
        if op.joins or "JUMP" in op.name:
            break
        if op.name == "CALL" and op.value == depth + 1:
            return ops[at:end]
        depth += op.effect
        if depth < 1:
            break
    return None


def _builtin_call(ops: list[_Op], callee: int, at: int, reads: Reads) -> Path | None:
    """The end of a path that lies between `callee` and `at`, if it is passed to a builtin that we know."""
    op = ops[callee]
    if op.name != "LOAD_GLOBAL" or op.effect != 2 or op.value not in ("len", "getattr", "hasattr", "vars"):
        return None
    arguments = _later_arguments(ops, at)
    if arguments is None:
        return None
    if op.value == "len":
        return (("len", None),)
    if op.value == "vars":
        return (("attr", "__dict__"),)
    # Each of these ops leaves a new version of the name on the stack; any default follows the last of them.
    ends = [end for end, depth in enumerate(accumulate(op.effect for op in arguments)) if depth == 1]
    if not ends:
        return ANY
    first, last = arguments[0], arguments[ends[-1]]
    is_text = first.name == "LOAD_CONST" and isinstance(first.value, str)
    if len(ends) == 1 and is_text:
        return (("probe", first.value),)
    if len(ends) == 1 and first.name in _LOCAL_LOADS | _GLOBAL_LOADS:
        reads.name_holders.add(first.value)
        return ()
    if len(ends) == 2 and is_text and (last.name == "BUILD_STRING" or (last.name, last.value) == ("BINARY_OP", _ADD)):
        return (("any", first.value),)
    return ANY
