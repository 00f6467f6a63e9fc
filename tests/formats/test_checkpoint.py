"""What checkpoints hold, and what they refuse. The safetensors package is the independent reader and writer."""

import json
import threading
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import fsspec
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import plait as pt
from plait.base import dtypes
from plait.base.errors import DataLoss, FailedPrecondition, InvalidArgument, NotFound, Unimplemented
from plait.formats.checkpoint import load, restore, save

VERSION_1 = Path(__file__).with_name("version-1.safetensors")
STRINGS = np.array([[b"p\0q\0", b""], [b"\xff\xfe", "é".encode()]], object)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def described(tensors):
    arrays = {name: np.asarray(x) for name, x in tensors.items()}
    return {name: (x.dtype, x.shape, x.tolist() if x.dtype == object else x.tobytes()) for name, x in arrays.items()}


def handmade(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(dtype, shape, start, stop):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def test_every_dtype_and_layout_comes_back_with_the_same_bits(path):
    rng, tensors = np.random.default_rng(0), {}
    for name, dtype in dtypes.BY_NAME.items():
        bits = rng.integers(0, 2 if dtype is pt.bool else 256, (2, 3, 4 * dtype.itemsize), np.uint8)
        x = pt.asarray(np.resize(STRINGS, (2, 3, 4)) if dtype is pt.string else bits.view(dtype.dtype))
        layouts = [x, x[0, 1, 2], x[:, :0], x.mT, x[::-1, :, ::2], pt.broadcast_to(x[0, 0], (3, 4))]
        tensors |= {f"{name}.{n}": each for n, each in enumerate(layouts)}
    save(path, tensors)
    assert list(described(load(path)).items()) == list(described(tensors).items())
    variables = {name: pt.Variable(pt.zeros(x.shape, dtype=x.dtype)) for name, x in tensors.items()}
    restore(path, variables)
    assert described(variables) == described(tensors)
    plain = {name: x for name, x in tensors.items() if x.dtype not in (pt.string, pt.complex128)}
    assert described(safetensors.numpy.load_file(path)).items() >= described(plain).items()


def test_python_and_numpy_leaves_lose_nothing(path):
    save(path, {"rate": 0.1, "é\n": ["a\0", 2**63 + 1, np.int8(3), np.arange(2, dtype=">i4"), None], 5: b"x" * 10**6})
    assert {name: x.tolist() for name, x in load(path).items()} == {
        **{"rate": 0.1, "5": b"x" * 10**6},
        **{"é\n.0": b"a\0", "é\n.1": 2**63 + 1, "é\n.2": 3, "é\n.3": [0, 1]},
    }
    save(path, {})
    assert load(path) == {}
    save(path, pt.ones(2))
    restore(path, lone := pt.zeros(2))
    assert lone.tolist() == [1, 1]


def test_version_1_opens_for_ever():
    assert {name: (x.dtype.name, x.tolist()) for name, x in load(VERSION_1).items()} == {
        "layers.0.weight": ("float32", [[1, 2, 3], [4, 5, 6]]),
        "layers.1.weight": ("float32", [[1, 2, 3], [4, 5, 6]]),
        "half": ("bfloat16", [0.5, -2]),
        "step": ("int64", 7),
        "flags": ("bool", [True, False]),
        "wave": ("complex128", [1 + 2j]),
        "words": ("string", STRINGS.tolist()),
    }


def test_a_file_loads_from_inside_an_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(VERSION_1, "run/saved")
    assert described(load(f"zip://run/saved::{(tmp_path / 'all.zip').as_uri()}")) == described(load(VERSION_1))


def test_other_programs_files_load(path):
    arrays = {"b": np.arange(6.0).reshape(2, 3), "a": np.ones((), ml_dtypes.bfloat16), "none": np.zeros((0, 2), "u2")}
    safetensors.numpy.save_file(arrays, path, {"format": "pt"})
    assert described(load(path)) == described(arrays)
    path.write_bytes(handmade({"b": entry("BOOL", [2], 0, 2), "f": entry("F8_E4M3", [2], 2, 4)}, b"\2\0\x38\xfe"))
    assert [x.numpy().view("u1" if x.dtype is pt.bool else x.dtype).tolist() for x in load(path).values()] == [
        [1, 0],
        [1, -448],
    ]


def test_a_cut_or_a_flipped_bit_at_any_byte_is_noticed():
    good, files = VERSION_1.read_bytes(), fsspec.filesystem("memory")
    cuts = [good[:length] for length in range(len(good))]
    flips = [good[:n] + bytes([byte ^ bit]) + good[n + 1 :] for n, byte in enumerate(good) for bit in (1, 2, 32, 128)]
    for damaged in [good + b"\0", *cuts, *flips]:
        files.pipe_file("damaged", damaged)
        with pytest.raises(DataLoss, match="memory://damaged"):
            load("memory://damaged")


@pytest.mark.parametrize(
    "contents",
    [
        b"\xff" * 20,
        handmade(b"[" * 100_000),
        handmade([]),
        handmade({"a": 1}),
        handmade({"a": entry("F32", [2**40], 0, 4)}, b"1234"),
        handmade({"a": entry("F32", [2**40], 0, 2**42)}),
        handmade({"a": entry("F32", [0, 2**70], 0, 0)}),
        handmade({"a": entry("U8", [-2, -2], 0, 4)}, b"1234"),
        handmade({"a": entry("U8", [1] * 65, 0, 1)}, b"1"),
        handmade({"a": entry("U8", [4], 0, 4), "b": entry("U8", [4], 0, 4)}, b"1234"),
    ],
    ids=lambda contents: str(contents[8:60]),
)
def test_impossible_headers_are_refused(path, contents):
    path.write_bytes(contents)
    with pytest.raises(DataLoss, match=r"model\.safetensors"):
        load(path)


def test_another_format_is_named(tmp_path):
    np.savez(tmp_path / "a.npz", np.ones(9))
    np.save(tmp_path / "a.npy", np.ones(9))
    for name, kind in ("a.npz", "a zip archive"), ("a.npy", "a .npy file"):
        for read in load, pt.load:
            with pytest.raises(DataLoss, match=f"looks like {kind}"):
                read(tmp_path / name)


def test_a_later_version_is_not_called_damage(path):
    blank = handmade({"__metadata__": {"plait.crc32": "00000000", "plait.version": "2"}})
    path.write_bytes(blank.replace(b"00000000", b"%08x" % zlib.crc32(blank)))
    with pytest.raises(Unimplemented, match="version '2'"):
        load(path)


def test_a_restored_run_repeats_the_bits_of_an_unbroken_one(path):
    def start(seed):
        pt.random.seed(seed)
        model = pt.nn.Sequential(pt.nn.Linear(3, 4), pt.nn.BatchNorm(4), pt.nn.relu, pt.nn.Dropout())
        optimizer = pt.optim.Adam(model, lr=pt.optim.linear_decay(0.1, 10))
        step = pt.function(lambda: optimizer.update(pt.grad(lambda m: m(pt.random.normal((8, 3))).sum())(model)))
        return {"model": model, "optimizer": optimizer, "random": pt.random.default}, step

    state, step = start(0)
    step()
    save(path, state)
    step()
    expected = described(dict(enumerate(pt.tree.leaves(state))))
    state, step = start(1)
    step()
    restore(path, state)
    step()
    assert described(dict(enumerate(pt.tree.leaves(state)))) == expected
    assert "optimizer.params.0" in load(path).keys() - safetensors.numpy.load_file(path).keys()  # stored once
    restore(path, {"model": state["model"]}, partial=True)
    assert described({0: state["model"].layers[0].weight}) == described({0: load(path)["model.layers.0.weight"]})


@pytest.mark.parametrize(
    ("rest", "reason"),
    [
        (lambda a: {}, "no place for 'b'"),
        (lambda a: {"c": pt.Variable([0.0, 0.0])}, "lacks 'c'"),
        (lambda a: {"b": pt.Variable([0.0])}, r"b is float32\[2\] in the file, but float32\[1\]"),
        (lambda a: {"b": pt.Variable(np.zeros(2))}, "but float64"),
        (lambda a: {"b": np.zeros(2, "f4")}, "cannot be filled"),
        (lambda a: {"b": a}, "differ in the file"),
    ],
)
def test_a_restore_that_does_not_fit_changes_nothing(path, rest, reason):
    save(path, {"a": pt.ones(2), "b": pt.full(2, 2.0)})
    a = pt.Variable([0.0, 0.0])
    with pytest.raises(InvalidArgument, match=rf"test_checkpoint.py:\d+: .*{reason}"):
        restore(path, {"a": a} | rest(a))
    assert a.tolist() == [0, 0]


def test_a_restore_from_a_damaged_file_changes_nothing(path):
    save(path, [pt.ones(2), pt.ones(2)])
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    with pytest.raises(DataLoss):
        restore(path, variables := [pt.Variable([0.0, 0.0]), pt.Variable([0.0, 0.0])])
    assert [x.tolist() for x in variables] == [[0, 0], [0, 0]]


def test_tensors_that_were_stored_once_come_back_independent(path):
    x = pt.zeros(20_000) + 1
    save(path, [x, x])
    first, second = load(path).values()
    first[0] = 5
    assert second[0] == 1


def test_bad_calls_leave_the_old_file(path):
    save(path, {"a": 1})
    for error, reason, call in [
        (InvalidArgument, "a is a object", lambda: save(path, {"a": object()})),
        (InvalidArgument, "'a.b' is taken", lambda: save(path, {"a.b": 1, "a": {"b": 2}})),
        (InvalidArgument, "is taken", lambda: save(path, {"__metadata__": 1})),
        (InvalidArgument, "neither a path", lambda: save(None, 1)),
        (InvalidArgument, "save: its first argument, of type Linear", lambda: save(pt.nn.Linear(1, 1), path)),
        (InvalidArgument, "is a folder", lambda: save(path.parent, 1)),
        (InvalidArgument, "is a folder", lambda: load(path.parent)),
        (InvalidArgument, "is a file", lambda: save(path / "inner", 1)),
        (InvalidArgument, "cannot open", lambda: load("nonesuch://a")),
        (NotFound, "no file", lambda: load(path.with_name("absent"))),
        (FailedPrecondition, "outside pt.function", pt.function(lambda: save(path, 1))),
    ]:
        with pytest.raises(error, match=reason):
            call()
    assert (list(path.parent.iterdir()), load(path)["a"].item()) == ([path], 1)


def test_a_save_during_training_on_another_thread_holds_one_step(path):
    variables, done = [pt.Variable(pt.zeros(20_000)) for _ in range(4)], threading.Event()
    step = pt.function(lambda: [x.assign_add(1) for x in variables])
    step()

    def train():
        while not done.is_set():
            step()

    (thread := threading.Thread(target=train)).start()
    try:
        for _ in range(10):
            save(path, variables)
            assert len(np.unique([x.numpy() for x in load(path).values()])) == 1
    finally:
        done.set()
        thread.join()


def test_big_tensors_are_not_copied(path):
    x = pt.asarray(np.arange(2**23, dtype="i4").reshape(2**12, -1))
    tracemalloc.start()
    try:
        save(path, {"plain": x, "strided": x[::-1]})
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 2
        loaded = load(path)
        assert tracemalloc.get_traced_memory()[1] < 2.3 * x.nbytes
    finally:
        tracemalloc.stop()
    assert np.array_equal(loaded["strided"].numpy(), x.numpy()[::-1])
