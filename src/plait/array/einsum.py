"""Sums of products in Einstein's notation, as a series of matrix products."""

import re
import sys
from collections.abc import Sequence
from string import ascii_letters
from typing import NamedTuple

import numpy as np

from plait.array.composite import composite
from plait.array.convert import Operand, as_tensor
from plait.array.elementwise import astype
from plait.array.manipulation import diagonal, moveaxis, permute_dims, reshape
from plait.array.products import matmul
from plait.array.promotion import result_type
from plait.array.statistics import sum
from plait.array.tensor import Tensor
from plait.base import dims, dtypes
from plait.base.dims import Dim
from plait.base.errors import InvalidArgument

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


class _Term(NamedTuple):
    tensor: Tensor
    labels: str

    def arranged(self, labels: str) -> Tensor:
        return permute_dims(self.tensor, [self.labels.index(label) for label in labels])


@composite(0)
def einsum(subscripts: str, /, *operands: Operand) -> Tensor:
    """A sum of products, as by `numpy.einsum`: `einsum("bij,jk->bik", a, b)`. It picks a cheap order for them."""
    tensors = [as_tensor(x) for x in operands]
    inputs, output = _parse(subscripts, [x.ndim for x in tensors])
    dtype = result_type(*tensors)
    wide = dtypes.int64 if dtype is dtypes.bool_ else dtype.widened
    terms = [_Term(astype(x, wide), labels) for x, labels in zip(tensors, inputs, strict=True)]
    sizes = _sizes(terms)
    terms = [_simplified(term, sizes) for term in terms]
    for chosen in _order(terms, output, sizes):
        group, terms = [terms[n] for n in sorted(chosen)], [term for n, term in enumerate(terms) if n not in chosen]
        result = group.pop(0)
        while group:
            other = group.pop(0)
            result = _contract(result, other, output + "".join(term.labels for term in terms + group), sizes)
        terms.append(result)
    return astype(_summed(terms[0], output).arranged(output), dtype)


def _parse(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with spare letters in place of `...`."""
    if not isinstance(subscripts, str):
        raise InvalidArgument("the first argument must be a string such as 'ij,jk->ik'")
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    written = left.split(",")
    if not all(map(_TERM.fullmatch, [*written, right])):
        raise InvalidArgument(f"{subscripts!r} is not of the form 'ij,...jk->...ik'")
    if len(written) != len(ranks):
        raise InvalidArgument(f"{subscripts!r} names {len(written)} operands, but there are {len(ranks)}")
    unnamed = [rank - len(labels.replace("...", "")) for labels, rank in zip(written, ranks, strict=True)]
    spare = "".join(letter for letter in ascii_letters if letter not in subscripts)[: max(0, *unnamed)]
    inputs = [
        labels.replace("...", spare[len(spare) - count :]) for labels, count in zip(written, unnamed, strict=True)
    ]
    for given, labels, rank in zip(written, inputs, ranks, strict=True):
        if len(labels) != rank:
            raise InvalidArgument(f"{given!r} does not label the {rank} axes of its operand")
    if not arrow:
        right = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    output = right.replace("...", spare)
    if len(set(output)) != len(output) or not set(spare) <= set(output) <= set("".join(inputs)):
        raise InvalidArgument(f"the result's labels {right!r} must be distinct, come from the operands, and keep '...'")
    return inputs, output


def _sizes(terms: Sequence[_Term]) -> dict[str, Dim]:
    sizes: dict[str, Dim] = {}
    for tensor, labels in terms:
        for label, size in zip(labels, tensor.shape, strict=True):
            known = sizes[label] = size if sizes.get(label, 1) == 1 else sizes[label]
            if size not in (1, known) or size != tensor.shape[labels.index(label)]:
                other = known if size != known else 1
                raise InvalidArgument(f"the label {label!r} stands for axes of sizes {other} and {size}")
    return sizes


def _simplified(term: _Term, sizes: dict[str, Dim]) -> _Term:
    """The term without its broadcast axes, and with a diagonal for each repeated label."""
    x, labels = term
    labels = "".join(label for label, size in zip(labels, x.shape, strict=True) if size == sizes[label])
    x = reshape(x, [sizes[label] for label in labels])
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        x = moveaxis(x, (labels.index(repeated), labels.rindex(repeated)), (-2, -1))
        x = diagonal(x)
        rest = labels.replace(repeated, "", 1)
        labels = "".join(rest.rsplit(repeated, 1)) + repeated
    return _Term(x, labels)


def _order(terms: Sequence[_Term], output: str, sizes: dict[str, Dim]) -> list[tuple[int, ...]]:
    """Which terms to multiply at each step. Their product goes to the end of the list."""
    if len(terms) <= 2:
        return [tuple(range(len(terms)))]
    models = [np.broadcast_to(False, [dims.estimate(sizes[label]) for label in term.labels]) for term in terms]
    search = "optimal" if len(terms) <= 5 else "greedy"
    text = f"{','.join(term.labels for term in terms)}->{output}"
    return np.einsum_path(text, *models, optimize=(search, sys.maxsize))[0][1:]


def _summed(term: _Term, needed: str) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    total = sum(term.tensor, axes, dtype=term.tensor.dtype) if axes else term.tensor
    return _Term(total, "".join(label for label in term.labels if label in needed))


def _contract(a: _Term, b: _Term, needed: str, sizes: dict[str, Dim]) -> _Term:
    a, b = _summed(a, needed + b.labels), _summed(b, needed + a.labels)
    batch = "".join(label for label in a.labels if label in b.labels and label in needed)
    inner = "".join(label for label in a.labels if label not in needed)
    rows = "".join(label for label in a.labels if label not in b.labels)
    columns = "".join(label for label in b.labels if label not in a.labels)

    def matrices(term: _Term, *groups: str) -> Tensor:
        shape = [dims.product(sizes[label] for label in group) for group in (*batch, *groups)]
        return reshape(term.arranged(batch + "".join(groups)), shape)

    left, right, labels = matrices(a, rows, inner), matrices(b, inner, columns), batch + rows + columns
    product = matmul(left, right) if inner else left * right
    return _Term(reshape(product, [sizes[label] for label in labels]), labels)
