import itertools
import json
import os
import random
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from processes import python

import plait as pt
from plait.cli import layout, main
from plait.formats.model import Model

NASTY = '[bold red]</text><script>&:smile:\x1b]0;title\x07\n\u202e="'
SHOWN = r'[bold red]</text><script>&:smile:\x1b]0;title\x07\n\u202e="'
X = np.float32([[1, 2, 3], [4, 5, np.inf]])
VERSION_1 = str(Path(__file__).parents[1] / "formats" / "version-1.plait")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weight, rows = pt.Variable([1.0, 10.0, 100.0]), pt.Spec(("batch", 3), pt.float32)
    pt.save("m.plait", lambda x: {"y": x * weight}, rows)
    pt.save("nasty.plait", Model(lambda **x: {NASTY: x[NASTY] * weight}, {NASTY: rows}, [NASTY], {NASTY: weight}))
    np.save("x.npy", X)


@pytest.fixture
def plait(capsys):
    def run(*arguments):
        status, (out, err) = main(arguments), capsys.readouterr()
        assert (status, err) == (0, "")
        return json.loads(out) if "--json" in arguments else out

    return run


def test_inspect(plait):
    typed = {"dtype": "float32", "shape": ["batch", 3]}
    assert plait("inspect", "m.plait", "--json") == {
        "inputs": {"x": typed},
        "outputs": {"y": typed},
        "file_bytes": os.path.getsize("m.plait"),
        "variables": 1,
        "variable_bytes": 12,
        "parameters": 3,
        "ops": {"broadcast": 1, "multiply": 1},
    }
    lines = [line.split() for line in plait("inspect", "m.plait", "--size", "batch=5").splitlines()]
    assert ["y", "float32[5,", "3]"] in lines and ["multiply", "1"] in lines


def test_run(plait):
    values = [[1, 20, 300], [4, 50, "inf"]]
    assert plait("run", "m.plait", "x=x.npy", "--json") == {
        "y": {"dtype": "float32", "shape": [2, 3], "values": values}
    }
    assert plait("run", "m.plait", "x.npy") == f"y: float32[2, 3]\n{X * np.float32([1, 10, 100])}\n"
    for name, load in (("y.npy", np.load), ("y.safetensors", lambda path: pt.checkpoint.load(path)["y"])):
        assert plait("run", "m.plait", "x.npy", "-o", name) == "y: float32[2, 3]\n"
        np.testing.assert_array_equal(load(name), X * [1, 10, 100])


@pytest.mark.parametrize("dtype", ["float64", ">f4", "float16", "int64", "uint8"])
def test_an_input_is_converted_to_the_models_dtype(plait, dtype):
    np.save("lr=1.npy", np.array([[1, 2, 3]], dtype))
    assert plait("run", "m.plait", "lr=1.npy", "--json")["y"]["values"] == [[1, 20, 300]]


def test_an_integer_input_takes_only_what_it_can_hold(plait, capsys):
    pt.save("ids.plait", lambda ids: ids, pt.Spec((1,), pt.int8))
    np.save("ids.npy", [-7.0])
    assert plait("run", "ids.plait", "ids.npy", "--json")["output0"]["values"] == [-7]
    for value in (0.5, 128, np.nan):
        np.save("ids.npy", [value])
        assert main(["run", "ids.plait", "ids.npy"]) == 1 and "int8, cannot hold" in capsys.readouterr().err


def test_an_archive_gives_inputs_by_name(plait):
    pt.save("two.plait", lambda a, b: a - b, pt.ones(1), pt.ones(1))
    np.savez_compressed("both.npz", b=[2.0], a=[7.0], labels=np.array([print], object))
    np.savez("lone.npz", [1.0])
    plait("run", "two.plait", "both.npz", "-o", "five.safetensors")
    for files, value in (
        (["both.npz"], 5),
        (["b=both.npz", "a=lone.npz"], -1),
        (["a=five.safetensors", "b=both.npz"], 3),
    ):
        assert plait("run", "two.plait", *files, "--json")["output0"]["values"] == [value]


def test_short_help(plait):
    assert plait("run", "-h") == plait("run", "--help")


def test_convert(plait):
    result = plait("convert", "m.plait", "fixed.plait", "--size", "batch=2", "--json")
    assert result == {"path": "fixed.plait", "bytes": os.path.getsize("fixed.plait")}
    model = pt.load("fixed.plait")
    assert model.inputs["x"].shape == (2, 3)
    np.testing.assert_array_equal(model(X)["y"], X * [1, 10, 100])


def test_bench(plait):
    for arguments, rows in (([], 1), (["--size", "batch=7"], 7), (["x.npy"], 2)):
        result = plait("bench", "m.plait", *arguments, "--seconds", "0", "--json")
        assert result["inputs"] == {"x": {"dtype": "float32", "shape": [rows, 3]}} and result["calls"] == 1
        assert list(result["seconds"]) == ["load", "first_call", "fastest", "median", "p90"]


def test_cache_clears_only_its_own_entries(plait, tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path))
    assert plait("cache", "--json")["entries"] == 0
    pt.function(lambda x: x * 1234.5)(X)
    (tmp_path / "code" / "notes.txt").write_text("mine")
    assert plait("cache", "show", "--json")["bytes"] > 0
    assert "Cleared" in plait("cache", "clear")
    assert os.listdir("code") == ["notes.txt"]


def test_names_stay_text(plait):
    for arguments in (["inspect", "--svg", "g.svg"], ["run", f"{NASTY}=x.npy"], ["bench", "--seconds", "0"]):
        out = plait(*arguments[:1], "nasty.plait", *arguments[1:])
        assert SHOWN in out and out.replace("\n", "").isprintable()
    assert list(plait("run", "nasty.plait", "x.npy", "--json")) == [NASTY]
    svg = ElementTree.parse("g.svg")
    assert {each.tag.partition("}")[2] for each in svg.iter()} == {"svg", "g", "rect", "path", "text", "title"}
    assert sum(SHOWN in each.text for each in svg.findall(".//{*}title")) == 3


def test_the_drawing_has_every_op_of_every_inner_graph(plait):
    ops = plait("inspect", VERSION_1, "--svg", "g.svg", "--json")["ops"]
    titles = [each.text.split()[0] for each in ElementTree.parse("g.svg").findall(".//{*}title")]
    assert {name: titles.count(name) for name in ops} == ops and {"scan", "while_loop", "cond"} <= ops.keys()


def test_boxes_never_overlap_and_edges_keep_their_ends():
    rng, boxes = random.Random(0), []
    for n in range(200):
        boxes.append(layout.Box(rng.randrange(30, 200), rng.sample(boxes[-30:], min(n, rng.randrange(4)))))
    wanted = [list(box.sources) for box in boxes]
    for row in layout.arrange(boxes):
        assert all(b.x - a.x > (a.width + b.width) / 2 for a, b in itertools.pairwise(row))
        assert all(source.row == box.row - 1 for box in row for source in box.sources)

    def origin(box):
        return box if box.width else origin(box.sources[0])

    assert [list(map(origin, box.sources)) for box in boxes] == wanted


@pytest.mark.parametrize(
    ("arguments", "status", "reason"),
    [
        (["inspect", "absent"], 1, "plait: load(absent): there is no file absent"),
        (["inspect", "x.npy"], 1, "is not a Plait model"),
        (["inspect", "m.plait", "--size", "n=1"], 1, "any of the sizes ['batch']"),
        (["run", "nasty.plait"], 1, "its inputs are"),
        (["run", "m.plait", f"{NASTY}.npy"], 1, SHOWN),
        (["run", "m.plait", "x.npy", "x=x.npy"], 1, "given twice"),
        (["run", "m.plait", "x=m.plait"], 1, "not a .npy file"),
        (["run", "m.plait", "x=pickled.npy"], 1, "not a .npy file"),
        (["run", "m.plait", "pickled.npz"], 1, "not a .npz file"),
        (["run", "m.plait", "cut.npz"], 1, "not a .npz file"),
        (["run", "m.plait", "others.npz"], 1, "none of the inputs ['x']; it holds ['a', 'b']"),
        (["run", "m.plait", "huge.npy"], 1, "float32, cannot hold"),
        (["run", "m.plait"], 1, "add x=FILE"),
        (["run", "m.plait", "x.npy", "-o", "y.txt"], 1, ".safetensors"),
        (["run", "m.plait", "x.npy", "--device", "CPU:9"], 1, "no device"),
        (["bench", "m.plait", "--size", f"batch={10**17}"], 1, "too large"),
        (["bench", "m.plait", "x.npy", "--size", "batch=7"], 1, "batch as 7, but in a file it is 2"),
        (["run", "m.plait", "dates.npy"], 1, "dates.npy is not"),
        (["convert", "m.plait", "m.tflite"], 1, "ends in .plait or .onnx"),
        (["convert", "m.plait"], 2, "Missing argument"),
        (["cache", "burn"], 2, "burn"),
        (["\x1b[2J"], 2, "No such command"),
    ],
)
def test_an_error_is_one_line(capsys, arguments, status, reason):
    np.save("pickled.npy", np.array([print], object))
    np.save("dates.npy", np.zeros(1, "M8[s]"))
    np.save("huge.npy", [[1, 2, 1e300]])
    np.savez("pickled.npz", x=np.array([print], object))
    np.savez("others.npz", a=X, b=X)
    Path("cut.npz").write_bytes(Path("others.npz").read_bytes()[:-40])
    assert main(arguments) == status
    out, err = capsys.readouterr()
    assert out == "" and reason in err and err.startswith("plait: ") and err[:-1].isprintable()


def test_starting_loads_nothing_heavy():
    source = """
        import sys
        from plait.cli import main
        main(["--version"]), main(["--help"]), main([])
        print({"numpy", "llvmlite", "rich"} & set(sys.modules))
    """
    lines = python(source).splitlines()
    assert (lines[0], lines[-1]) == (f"plait {pt.__version__}", "set()")
    assert sum(line.startswith("Usage: plait") for line in lines) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a pseudo-terminal")
def test_a_terminal_shows_progress():
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "plait.cli", "bench", "m.plait", "--seconds", "0.05", "--json"]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    with open(ours, "rb") as terminal:
        assert b"Loading m.plait" in terminal.read1()
    assert result.returncode == 0 and json.loads(result.stdout)["calls"] >= 1
