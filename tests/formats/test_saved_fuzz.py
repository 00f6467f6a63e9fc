"""Files with right checksums and contents changed at random. Run this with two counts for a longer search."""

import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from msgspec.msgpack import decode as unpack
from msgspec.msgpack import encode as pack
from processes import python

import plait as pt
from plait.formats import graph_encoding
from plait.formats.capture import as_model
from plait.formats.checkpoint import encoding

ODD = [None, True, -1, 2**31, 2**62, -(2**63), 2**64 - 1, 1.5, "", "x\n", b"\xff", [], {}, [[0]], "string", "callback"]


def places(node):
    for key in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
        yield node, key
        yield from places(node[key])


def mutated(data, rng, numbers_only=False):
    found = list(places(tree := unpack(data)))
    numbers = [(node, key) for node, key in found if type(node[key]) is int]
    for _ in range(rng.choice([1, 1, 2, 3])):
        (node, key), (other, at) = rng.choice(found), rng.choice(found)
        if numbers_only or rng.random() < 0.4:
            node, key = rng.choice(numbers)
            node[key] = (node[key] if type(node[key]) is int else 0) % 2**62 + rng.choice([-9, -2, -1, 1, 2, 9, 1000])
        else:
            node[key] = unpack(pack(rng.choice([other[at], [node[key]] * 2, rng.choice(ODD)])))
    result = bytearray(pack(tree))
    if not numbers_only and rng.random() < 0.2:
        result[rng.randrange(len(result))] = rng.randrange(256)
    return bytes(result)


def outcome(call, *args):
    """The result, or the class of a Plait error. Any other exception ends the search."""
    try:
        return call(*args)
    except pt.errors.Error as error:
        assert not isinstance(error, pt.errors.Internal), error
        return type(error)


def read_files(count):
    arrays = {name: x.numpy() for name, x in pt.checkpoint.load(Path(__file__).with_name("version-1.plait")).items()}
    seen = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(count):
            record = np.frombuffer(mutated(arrays["plait.model"].tobytes(), random.Random(seed)), np.uint8)
            (path := Path(folder, "model")).write_bytes(b"".join(encoding.encode(arrays | {"plait.model": record})))
            seen[getattr(outcome(pt.load, path), "__name__", "loaded")] += 1
    return seen


def regions(x):
    pooled = pt.nn.max_pool2d(x[None, :, :, None], 2)
    return (
        pt.pad(x[1:, ::-2], ((1, 0), (0, 2))),
        pooled,
        pt.argsort(x[:, 0]),
        pt.scan(lambda c, r: (c + r[1], c), pt.zeros(()), x),
    )


def run_graphs(count):
    """Whatever decodes must give, as machine code, what NumPy gives with its own checks of bounds."""
    data, seen = graph_encoding.encode(as_model(regions, [pt.Spec(("n", 6), pt.float32)]).graph), Counter()
    for seed in range(100 * count):
        graph = outcome(graph_encoding.decode, mutated(data, random.Random(seed), numbers_only=True))
        if isinstance(graph, type):
            continue
        compiled = pt.function(graph)
        for rows in (0, 1, 2, 5):
            x = pt.reshape(pt.arange(rows * 6, dtype=pt.float32), (rows, 6))
            seen["refused" if isinstance(found := outcome(compiled, x), type) else "ran"] += 1
            if not isinstance(found, type):
                for a, b in zip(found, graph.replay([x._value]), strict=True):
                    np.testing.assert_array_equal(a, b.payload, f"seed {seed}", strict=True)
        if seen.total() == 4 * count:
            return seen


def search(files, graphs):
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
    print(*sorted(read_files(files) + run_graphs(graphs)))


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_changed_files_give_clear_errors_or_right_answers():
    source = f"import runpy; runpy.run_path({__file__!r})['search'](600, 8)"
    seen = python(source, PLAIT_THREADS=1, OPENBLAS_NUM_THREADS=1).split()
    assert {"DataLoss", "Unimplemented", "loaded", "ran", "refused"} <= set(seen)


if __name__ == "__main__":
    search(*map(int, sys.argv[1:]))
