"""Damage costs no more than reading. The slow path is the repair, so these count repairs."""

import gzip
import json
import random

import pytest
from support.loops import gpu_loop
from support.written import kinds, write_meter_log

import stepscope
from stepscope.readers.kineto import stream

TEXT = json.dumps(gpu_loop(200).document()).encode()


@pytest.fixture
def repairs(monkeypatch):
    calls, repair = [], stream.repair_value
    monkeypatch.setattr(stream, "repair_value", lambda *text: calls.append(1) or repair(*text))
    return calls


def report_of(folder, data):
    (folder / "trace.json").write_bytes(data)
    return stepscope.load(folder).report()


@pytest.mark.parametrize("seed", range(8))
def test_a_flipped_bit_in_a_gzip_is_refused_unrepaired(tmp_path, repairs, seed):
    packed = bytearray(gzip.compress(TEXT))
    packed[random.Random(seed).randrange(20, len(packed) - 20)] ^= 4
    with pytest.raises(stepscope.InputError, match="damaged"):
        report_of(tmp_path, packed)
    assert len(repairs) <= 1


@pytest.mark.parametrize(
    "filler", [random.Random(0).randbytes(200_000), bytes(200_000)], ids=["noise", "zeros"]
)
def test_an_overwritten_stretch_is_stepped_over(tmp_path, repairs, filler):
    report = report_of(tmp_path, TEXT[:400_000] + filler + TEXT[600_000:])
    assert "skipped_events" in kinds(report["warnings"])
    assert len(repairs) < 10


@pytest.mark.parametrize(
    ("old", "new", "name", "count"),
    [
        (b'"aten::mm"', b'"f({"a": "b", "c": 1})"', 'f({"a": "b", "c": 1})', 1600),
        (b'"aten::mm"', rb'"C:\Users\new.py"', r"C:\Users\new.py", 1600),
        (b'"aten::mm"', b'"a\xff\tb"', "a\ufffd\tb", 1600),
        (b'"stream":', b'"a": , "stream":', "aten::mm", 1800),
        (b'"stream":', b'"a": -inf, "stream":', "aten::mm", 1800),
        (
            b'"stream":',
            rb'"a": "C:\Users", "b": "\u00e9 \": ,", "stream":',
            "aten::mm",
            1800,
        ),
    ],
)
def test_a_fault_in_every_event_is_repaired_in_bulk(tmp_path, repairs, old, new, name, count):
    (tmp_path / "trace.json").write_bytes(TEXT.replace(old, new))
    run = stepscope.load(tmp_path)
    assert run.table("operators").select("name", "device_ms").row(0) == (name, 2400)
    warnings = run.report()["warnings"]
    assert [(each["kind"], each["count"]) for each in warnings] == [("repaired_json", count)]
    assert len(repairs) < 10


@pytest.mark.parametrize("phase", [b"88", b';"X"'])
def test_a_file_that_is_damaged_throughout_is_refused(tmp_path, repairs, phase):
    with pytest.raises(stepscope.InputError, match="too damaged"):
        report_of(tmp_path, TEXT.replace(b'"ph": "X"', b'"ph": ' + phase))
    assert len(repairs) < 200


def test_zeros_after_a_trace_are_padding(tmp_path):
    report = report_of(tmp_path, TEXT + bytes(70 << 20))
    assert (report["step_time_ms"]["count"], report["warnings"]) == (200, [])


def test_zeros_after_a_meter_log_are_padding_too(tmp_path):
    steps = {"first": 0, "start_ns": [0, 10**7], "time_ns": [10**7] * 2}
    with (write_meter_log(tmp_path, steps) / "meter_rank_0.jsonl").open("ab") as file:
        file.truncate(100 << 20)
    report = stepscope.load(tmp_path).report()
    assert (report["step_time_ms"]["mean"], report["warnings"]) == (10, [])
