"""Reading by templates gives what the JSON decoder gives."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chunked import in_chunks, read_both_ways
from support.loops import gpu_loop
from support.written import ALL_REDUCE, kinds, training

import stepscope
from stepscope.readers import kineto
from stepscope.readers.kineto import matching

TEXT = json.dumps(gpu_loop(40).document()).encode()
EVENTS = TEXT.count(b'"ph"')
USUAL = '{"ph": "X", "cat": "cpu_op", "name": "first", "pid": 1, "tid": 1, "ts": 0, "dur": 1}'


def saved(folder, data):
    (path := folder / "trace.json").write_bytes(data)
    return path


def among_others(folder, events):
    """Far enough from both ends of the file, which are always decoded."""
    return saved(folder, f"[{', '.join([USUAL] * 30 + events + [USUAL] * 30)}]".encode())


def test_numbers_and_names_are_exact(tmp_path):
    span = '{"ph": "X", "cat": "cpu_op", "name": "%s", "pid": 1, "tid": %s, "ts": %s, "dur": %s}'
    rows = [
        ("layer.17", "140737488355328", "1712195495516469.607", "0.001"),
        ("layer.71", "140737488355329", "9000000000000.5", "12345678.25"),
        ("layer.17", "-7", "3", "4"),
    ]
    with in_chunks(1500) as sizes:
        (trace,) = kineto.read(among_others(tmp_path, [span % row for row in rows]))
    assert sum(sizes) > 55
    assert trace.host.select("name", "thread", "start", "end")[30:33].rows() == [
        ("layer.17", 140737488355328, 1712195495516469607, 1712195495516469608),
        ("layer.71", 140737488355329, 9000000000000500, 9000012345678750),
        ("layer.17", -7, 3000, 7000),
    ]


numbers = st.from_regex(r"-?(0|[1-9][0-9]{0,20})(\.[0-9]{1,9})?(e[12])?", fullmatch=True)
usual = st.from_regex(r"[1-9][0-9]{0,2}(\.[0-9]{1,3})?", fullmatch=True)
texts = st.text('a07 {},"\\é', max_size=8).map(json.dumps)
values = usual | numbers | numbers.map(json.dumps) | texts | st.sampled_from(["null", "[[1, 2]]"])
KEYS = ["correlation", "Sequence number", "Input Dims", "Collective name", "Bytes", "Device Type"]
CATEGORIES = ["cpu_op", "kernel", "cuda_runtime", "cuda_sync", "new", "new1", "new2", "async_npu"]


def as_object(members):
    return "{" + ", ".join(f'"{key}": {value}' for key, value in members) + "}"


events = st.fixed_dictionaries(
    {
        "ph": st.sampled_from("XXXXBEsfi").map(json.dumps),
        "cat": st.sampled_from(CATEGORIES).map(json.dumps),
        "name": texts | st.just('"[memory]"'),
        "ts": usual | values,
    },
    optional={
        "tid": st.sampled_from(["7", "8", '"stream 7"', '"stream 8"']),
        "dur": usual | values,
        "args": st.dictionaries(st.sampled_from(KEYS), values).map(lambda d: as_object(d.items())),
    },
).flatmap(lambda members: st.permutations(list(members.items())).map(as_object))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(events=st.lists(events, min_size=1, max_size=6))
def test_any_events(tmp_path_factory, events):
    twins = [event.replace("7", "8").replace("1", "2") for event in events]  # of the same templates
    assert read_both_ways(among_others(tmp_path_factory.mktemp("any"), events + twins), 1500) > 0


def test_rare_events_among_usual_ones(tmp_path):
    trace = training(100)
    for at in range(0, 10_000, 100):
        trace.kernel(at + 91, at + 91, 5, ALL_REDUCE, args={"Collective name": "allreduce"})
        if at % 3000 == 0:
            trace.add("cuda_sync", "Stream Sync", at, 1, args={"stream": 7, "wait_on_stream": 9})
            trace.add("unknown", "odd", at, 1)
    assert read_both_ways(trace.save(tmp_path / "trace.json"), 10_000) > 0.95 * len(trace.events)


@pytest.mark.parametrize(
    "layout",
    [{"separators": (",", ":")}, {"indent": "\t", "sort_keys": True}, {"indent": 8}],
    ids=["compact", "sorted", "wide"],
)
def test_any_layout_is_matched(tmp_path, layout):
    path = saved(tmp_path, json.dumps(json.loads(TEXT), **layout).encode())
    assert read_both_ways(path, 20_000) > 0.95 * EVENTS


@pytest.mark.parametrize(
    ("old", "new", "faults"),
    [
        (b'"ProfilerStep#', b'"a "step" #', 1),
        (b'"ProfilerStep#', b'"f("a", "b") #', 1),
        (b'"ProfilerStep#', '"é", "b #'.encode(), 1),
        (b'"ProfilerStep#', b'"C:\\Users\\a.py\xff\t#', 1),
        (b'"stream": 20', b'"Description": , "stream": 20', 1),
        (b'"tid"', b'"a": -Infinity, "b": "\\x", "c":, "tid"', 3),
    ],
)
def test_a_writers_usual_faults_are_repaired_and_counted(tmp_path, old, new, faults):
    path = saved(tmp_path, TEXT.replace(old, new))
    assert read_both_ways(path, 20_000) > 0.95 * EVENTS
    with in_chunks(20_000):
        (notice,) = kineto.read(path)[0].notices
    assert notice.count == pytest.approx(faults * TEXT.count(old), abs=faults - 1)


def test_a_name_that_looks_like_the_end_of_an_event(tmp_path):
    path = saved(tmp_path, TEXT.replace(b'"aten::mm"', b'"f(}, {", "x": "y"', 20))
    for size in range(3000, 3400, 37):
        assert 0.5 * EVENTS < read_both_ways(path, size) < EVENTS - 20


def test_digits_that_make_a_value_invalid(tmp_path):
    event = '{"ph": "X", "cat": "cpu_op", "name": "a\\ud%d00", "ts": 1, "dur": 1}'
    for digits in ([7, 8], [8, 7]):  # U+D800 is half of a pair
        assert read_both_ways(among_others(tmp_path, [event % each for each in digits]), 1500) > 0


@pytest.mark.parametrize("seed", range(10))
def test_damage_has_the_same_effect(tmp_path, seed):
    pick, damaged = random.Random(seed), bytearray(TEXT)
    for _ in range(3):
        damaged[pick.randrange(2000, len(TEXT))] = pick.choice(b'"{},:x\xff')
    assert read_both_ways(saved(tmp_path, damaged[: -pick.randrange(1, 900)]), 5000) > 0.7 * EVENTS


def test_events_that_are_all_unlike_are_left_to_the_decoder(tmp_path, monkeypatch):
    monkeypatch.setattr(matching, "MOST_TEMPLATES", 50)
    events = [USUAL.replace("first", "x" * length) for length in range(300)]
    assert 50 < read_both_ways(among_others(tmp_path, events), 1500) < 120


def test_the_report_is_the_same(tmp_path):
    whole = stepscope.load(saved(tmp_path, TEXT)).report()
    with in_chunks(9000) as sizes:
        report = stepscope.load(saved(tmp_path, TEXT)).report()
    assert (report, kinds(report["warnings"]), bool(sizes)) == (whole, [], True)


@pytest.mark.parametrize("case", ["dlrm-8-ranks", "h100-stacks-shapes", "ddp-collective-metadata"])
def test_real_profiles(traces, case):
    path = max((traces / "torch" / case).glob("*.json*"), key=lambda each: each.stat().st_size)
    assert read_both_ways(path, 200_000) > 1000
