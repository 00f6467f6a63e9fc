import itertools
import re

import pytest

import plait as pt

parse = pt.DeviceName.parse


def test_every_name_round_trips():
    for fields in itertools.product([None, "worker_1"], [None, 0], [None, 12], [None, "GPU"], [None, 0]):
        name = pt.DeviceName(*fields)
        assert parse(str(name)) == name
        assert (name.job, name.replica, name.task, name.type, name.index) == fields


def test_parts_come_in_any_order():
    for parts in itertools.permutations(["/job:w", "/replica:2", "/task:3", "/device:GPU:4"]):
        assert parse("".join(parts)) == pt.DeviceName("w", 2, 3, "GPU", 4)


def test_spellings():
    assert len({parse(text) for text in ("cpu:1", "/cpu:1", "/device:CPU:1", "/job:*/task:*/CPU:1")}) == 1
    assert parse("") == parse("/") == parse("/device:*:*") == pt.DeviceName()


@pytest.mark.parametrize(
    "text", ["/job:9a", "/task:-1", "CPU:", "CPU:x", "/cpu:0/x", "/task:0/task:1", "//", "/job", "CPU:0\n", "CPU:1:2"]
)
def test_a_bad_name_is_quoted(text):
    with pytest.raises(pt.errors.InvalidArgument, match=re.escape(repr(text))):
        parse(text)


def test_matching_and_merging():
    task, cpu, both = parse("/job:w/task:0"), parse("CPU:0"), parse("/job:w/task:0/cpu:0")
    assert task.matches(both) and cpu.matches(both) and parse("").matches(both)
    assert not both.matches(task) and not parse("CPU:1").matches(both) and not parse("/task:0").matches(cpu)
    assert task.merge(cpu) == cpu.merge(task) == both.merge(cpu) == both
    with pytest.raises(pt.errors.InvalidArgument, match="disagree"):
        both.merge(parse("/task:1"))


def test_selecting_a_device():
    first = pt.devices()[0]
    assert str(first) == "/job:localhost/replica:0/task:0/device:CPU:0"
    for wanted in ("cpu:0", "CPU", "", parse("/job:localhost"), first):
        assert pt.ones(1).to_device(wanted).device is first
    with pytest.raises(pt.errors.NotFound, match=f"CPU:7.*{first}"):
        pt.device("CPU:7")
