import bz2
import gzip
import json
import lzma
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chunked import in_chunks, read_both_ways
from support.written import Written, figures, kinds, step_times, training
from xopen import xopen

import stepscope
from stepscope.readers import kineto, source
from stepscope.readers.kineto import chunks, stream
from stepscope.readers.kineto.repair import repair_value

DOCUMENT = training().document()
TEXT = json.dumps(DOCUMENT, indent=2).encode()


def report_of(folder, data, name="trace.json"):
    (folder / name).write_bytes(data)
    return stepscope.load(folder / name).report()


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return figures(report_of(tmp_path_factory.mktemp("clean"), TEXT))


@pytest.fixture(params=["whole", "in_pieces", "in_chunks"])
def blocks(request, monkeypatch):
    if request.param == "in_pieces":
        monkeypatch.setattr(chunks, "BLOCK_BYTES", 97)
        monkeypatch.setattr(stream, "BLOCK_BYTES", 97)
    if request.param == "in_chunks":
        monkeypatch.setattr(chunks, "CHUNK_BYTES", 700)


LAYOUTS = {
    "one line": json.dumps(DOCUMENT, separators=(",", ":")).encode(),
    "sorted keys": json.dumps(DOCUMENT, sort_keys=True, indent="\t").encode(),
    "events first": json.dumps(dict(reversed(DOCUMENT.items()))).encode(),
    "bom": b"\xef\xbb\xbf" + TEXT,
    "crlf": TEXT.replace(b"\n", b"\r\n"),
    "gzip": gzip.compress(TEXT),
    "xz": lzma.compress(TEXT),
    "bzip2": bz2.compress(TEXT),
    "gzip members": gzip.compress(TEXT[:999]) + gzip.compress(TEXT[999:]) + bytes(9),
    "objects in args": TEXT.replace(b'"args": {}', b'"args": {"a": [{"ph": "X"}, {"ph": "X"}]}'),
    "foreign args": TEXT.replace(b'"args": {}', b'"args": {"Sequence number": [1], "bytes": {}}'),
    "null args": TEXT.replace(b'"args": {}', b'"args": null'),
    "exponents": re.sub(rb'("dur": \d+)000', rb"\1e3", TEXT),
}
FAULTS = {
    "empty value": TEXT.replace(b'"stream": 7', b'"Process Group Description": , "stream": 7'),
    "empty last value": TEXT.replace(b'"stream": 7', b'"stream": 7, "x": '),
    "nan": TEXT.replace(b'"stream": 7', b'"stream": 7, "a": NaN, "b": -inf'),
    "trailing comma": TEXT.replace(b"}\n  ]\n}", b"},\n  ]\n}"),
    "comma in event": TEXT.replace(b'"stream": 7', b'"stream": 7,'),
    "quoted numbers": re.sub(rb'("(?:ts|dur|pid|tid|correlation)": )(\d+)', rb'\1"\2"', TEXT),
    "bad metadata": TEXT.replace(b'"schemaVersion": 1,', b'"schemaVersion": 1, "note": a "b,'),
    "unstamped kernel": json.dumps(
        {
            **DOCUMENT,
            "traceEvents": [
                *DOCUMENT["traceEvents"],
                {**DOCUMENT["traceEvents"][-1], "ts": 0, "dur": 0},
            ],
        }
    ).encode(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_same_report(tmp_path, clean, blocks, layout):
    report = report_of(tmp_path, LAYOUTS[layout], "TRACE.TXT")
    assert (figures(report), report["warnings"]) == (clean, [])


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_are_repaired_with_a_warning(tmp_path, clean, blocks, fault):
    assert FAULTS[fault] != TEXT
    report = report_of(tmp_path, FAULTS[fault])
    assert figures(report) == clean
    assert len(report["warnings"]) == 1


def test_content_tells_the_compression_whatever_the_name(tmp_path, clean):
    with xopen(tmp_path / "packed.zst", "wb", threads=0) as file:
        file.write(TEXT)
    for data in (TEXT, (tmp_path / "packed.zst").read_bytes()):
        assert figures(report_of(tmp_path, data, "trace.json.gz")) == clean


def test_a_bare_array_is_read(tmp_path, clean):
    report = report_of(tmp_path, json.dumps(DOCUMENT["traceEvents"]).encode())
    assert report["breakdown_ms"] == clean["breakdown_ms"]


@pytest.mark.parametrize(
    ("written", "name"),
    [
        (b'say "hi" twice', 'say "hi" twice'),
        (b'"quoted"', '"quoted"'),
        (b'odd " quote', 'odd " quote'),
        (b'f("a", "b")', 'f("a", "b")'),
        (b'cfg={"a": "b", "c": {"d": "e"}}', 'cfg={"a": "b", "c": {"d": "e"}}'),
        (b"two\nlines\x01\x1b", "two\nlines\x01\x1b"),
        (b"caf\xe9", "caf\ufffd"),
        (rb"C:\Users\me\new\train.py(3): f", r"C:\Users\me\new\train.py(3): f"),
        (rb"torch\nn\functional.py(3): f", r"torch\nn\functional.py(3): f"),
        (b"D:\\data\\", "D:\\data\\"),
    ],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_broken_names_come_out_as_they_were_written(tmp_path, blocks, written, name, indent):
    path = tmp_path / "trace.json"
    path.write_bytes(json.dumps(DOCUMENT, indent=indent).encode().replace(b"aten::mm", written))
    run = stepscope.load(path)
    assert run.table("operators").select("name", "count", "device_ms").rows() == [(name, 4, 200)]
    assert kinds(run.report()["warnings"]) == ["repaired_json"]


def test_fractional_epoch_times_are_exact(tmp_path):
    text = TEXT.replace(b"1700000000035000", b"1712195495505582.988", 1)
    (tmp_path / "trace.json").write_bytes(text.replace(b'"dur": 10000', b'"dur": 0.001'))
    events = stepscope.load(tmp_path).events(0).sort("start_ns")
    assert events.select("start_ns", "end_ns").row(-1) == (1712195495505582988, 1712195495505582989)


def test_a_kernel_just_before_its_launch_keeps_its_time(tmp_path):
    report = Written().steps(0, 10).kernel(2, 1.995, 5).load(tmp_path).report()
    assert (report["breakdown_ms"]["compute"], kinds(report["warnings"])) == (5, ["before_launch"])


def test_a_rocm_kernel_that_overruns_its_stream_ends_at_the_next(tmp_path):
    trace = Written().steps(0, 100)
    for start, length in ((0, 90), (10, 10), (30, 10)):
        trace.work("gemm", start, length, trace.call("hipLaunchKernel", start))
    report = trace.load(tmp_path).report()
    assert (report["breakdown_ms"]["compute"], kinds(report["warnings"])) == (30, ["overrun_work"])


def test_the_spellings_of_2021_are_read(tmp_path, clean):
    text = re.sub(rb'"tid": (\d+)', rb'"tid": "\1"', TEXT).replace(b'"7"', b'"stream 7"')
    for new, old in {
        "cpu_op": "Operator",
        "user_annotation": "Operator",
        "cuda_runtime": "Runtime",
        "kernel": "Kernel",
    }.items():
        text = text.replace(f'"cat": "{new}"'.encode(), f'"cat": "{old}"'.encode())
    assert figures(report_of(tmp_path, text)) == clean


@pytest.mark.parametrize("mark", [b"", "\N{BYTE ORDER MARK}".encode()])
@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, 0)[:-8]])
def test_a_cut_file_gives_its_complete_steps(tmp_path, pack, mark):
    third_kernel = [m.start() for m in re.finditer(b'"gemm"', TEXT)][2]
    report = report_of(tmp_path, pack(mark + TEXT[:third_kernel]))
    assert (step_times(report), report["breakdown_ms"]["compute"]) == ([100, 100], 50)
    assert kinds(report["warnings"]) == ["truncated"]


def test_a_cut_that_takes_all_device_events_is_not_taken_for_a_cpu_run(tmp_path):
    report = report_of(tmp_path, TEXT[: TEXT.index(b"cuda_runtime")])
    assert report["breakdown_ms"]["compute"] is None


@pytest.mark.parametrize(
    ("case", "share"),
    [
        ("ddp-collective-metadata", 0.6),
        ("two-of-128-ranks", 0.3),
        ("two-of-128-ranks", 0.7),
        ("h100-stacks-shapes", 0.5),
    ],
)
def test_a_step_that_lost_part_of_its_events_has_no_breakdown(tmp_path, traces, case, share):
    text = gzip.decompress(min((traces / "torch" / case).iterdir()).read_bytes())
    report = report_of(tmp_path, text[: int(len(text) * share)])
    assert report["step_time_ms"]["count"] > 0
    assert report["breakdown_ms"]["compute"] is None


@pytest.mark.parametrize("share", [0.75, 0.95])
def test_the_steps_of_a_cut_real_trace_are_the_whole_files(tmp_path, traces, share):
    (path,) = (traces / "torch/host-runs-ahead").iterdir()
    packed = path.read_bytes()
    cut = report_of(tmp_path, packed[: int(len(packed) * share)])["ranks"][0]["steps"]
    whole = stepscope.load(path).report()["ranks"][0]["steps"]
    assert 0 < len(cut) < len(whole)
    assert all(step in whole for step in cut)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"loss 1.0\n", "not a PyTorch trace"),
        (b'{"lr": 0.1}', 'no "traceEvents"'),
        (b"[1, 2]", "not a PyTorch trace"),
        (b'{"schemaVersion": 1, "traceEvents": []}', "no events"),
        (b'{"traceEvents": [{"ph": "X", "cat": "v8", "ts": 1, "dur": 1}]}', "no PyTorch events"),
        (TEXT[:200], "cut short"),
        (b"PK\x03\x04" + bytes(50), "not a PyTorch trace"),
        (b"\x1f\x8b" + bytes(50), "compressed stream is damaged"),
        (b'{"traceEvents": [{"args": {"a": ' + b"[" * 100_000, "nested past the limit"),
    ],
)
def test_unreadable_files_name_themselves_and_the_cause(tmp_path, data, cause):
    with pytest.raises(stepscope.InputError, match=rf"trace\.json: .*{cause}"):
        report_of(tmp_path, data)


def test_the_size_limits_hold(tmp_path, monkeypatch):
    with pytest.raises(stepscope.InputError, match="limit of 64 MB"):
        report_of(tmp_path, gzip.compress(b'{"traceEvents": [{"name": "' + b"a" * (140 << 20), 1))
    monkeypatch.setattr(source, "_RATIO_APPLIES_FROM", 1 << 20)
    with pytest.raises(stepscope.InputError, match="500 times its size"):
        report_of(tmp_path, gzip.compress(b'{"traceEvents": [' + b" " * (8 << 20)))


values = st.recursive(
    st.booleans() | st.integers(-(2**60), 2**60) | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3)
    ),
    max_leaves=8,
)


@given(values, st.sampled_from([None, 1]))
def test_repair_leaves_valid_json_as_it_is(value, indent):
    text = json.dumps({"args": value}, indent=indent).encode()
    repaired, end = repair_value(text, 0)
    assert (json.loads(repaired), end) == ({"args": value}, len(text))


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.integers(30, len(TEXT)), st.binary(max_size=3), st.integers(0, 40)),
        min_size=1,
        max_size=3,
    )
)
def test_any_damage_gives_traces_or_an_input_error(tmp_path_factory, edits):
    text, path = TEXT, tmp_path_factory.mktemp("damaged") / "trace.json"
    for at, inserted, removed in edits:
        text = text[:at] + inserted + text[at + removed :]
    path.write_bytes(text)
    try:
        (trace, *_) = kineto.read(path)
    except stepscope.InputError as error:
        assert str(error).startswith(str(path))
    else:
        assert 0 < len(trace.host) <= 16


@pytest.mark.parametrize(
    "data",
    [
        *LAYOUTS.values(),
        *FAULTS.values(),
        TEXT[:-900],
        json.dumps(DOCUMENT["traceEvents"]).encode(),
    ],
    ids=[*LAYOUTS, *FAULTS, "cut", "bare"],
)
def test_a_file_that_is_read_in_chunks_gives_the_same_trace(tmp_path, data):
    path = tmp_path / "trace.json"
    path.write_bytes(data)
    (whole,) = kineto.read(path)
    for size in (700, 1500):
        with in_chunks(size):
            (chunked,) = kineto.read(path)
        assert chunked.host.equals(whole.host)
        assert chunked.device.equals(whole.device)
        assert chunked.identity == whole.identity
        assert [each.kind for each in chunked.notices] == [each.kind for each in whole.notices]
        # Its events have two faults each. A bulk repair counts faults, and a single one events.
        if data is not FAULTS["nan"]:
            assert chunked.notices == whole.notices


@pytest.mark.parametrize("damage", ["none", "cut", "flipped"])
def test_a_gzipped_file_is_read_in_chunks_too(tmp_path, damage):
    text = json.dumps(training(steps=2500).document(), indent=2).encode()
    data = gzip.compress(text, compresslevel=0)  # larger than the unpacker's buffer
    damaged = {"none": data, "cut": data[:-9000], "flipped": data.replace(b"gemm", b"gemn", 1)}
    (path := tmp_path / "trace.json.gz").write_bytes(damaged[damage])
    if damage == "flipped":
        with in_chunks(100_000), pytest.raises(stepscope.InputError, match="stream is damaged"):
            kineto.read(path)
    else:
        assert read_both_ways(path, 100_000) > 11_000
