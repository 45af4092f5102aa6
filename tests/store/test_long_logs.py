"""A long log's steps wait on the disk, which changes no result."""

import gc
import json
import random
import tempfile

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import stepscope
from stepscope.readers import meter_log
from stepscope.store import loading, workers
from stepscope.store.spilling import Scratch, spill


def write_log(folder, rank, seed):
    """Three attempts, the second on fewer ranks. Lines have any length, and optional columns."""
    chance, lines, now = random.Random(seed), [], 10**18
    for attempt, (world_size, first) in enumerate([(2, 0), (1, 30), (2, 20)]):
        own = {"attempt": f"{rank}-{attempt}"}
        lines.append({"kind": "start", "stepscope_meter": 1, "rank": rank, **own})
        lines[-1]["world_size"] = world_size
        for count in (chance.randrange(1, 9) for _ in range(12)):
            times = [chance.randrange(9_000_000, 11_000_000) for _ in range(count)]
            starts = [now + 11_000_000 * index for index in range(count)]
            line = {"kind": "steps", "first": first, "start_ns": starts, "time_ns": times, **own}
            optional = {
                "input_ns": [chance.choice([None, 5, 900_000]) for _ in times],
                "gc_ns": [0] * count,
                "excluded": [chance.choice([None, None, "warmup"]) for _ in times],
                "amounts": {"tokens": [chance.randrange(99) for _ in times]},
            }
            lines.append(line | {k: v for k, v in optional.items() if chance.random() < 0.7})
            first, now = first + count, starts[-1] + 11_000_000
    path = folder / f"meter_rank_{rank}.jsonl"
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path, lines


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "run").mkdir()
    for rank in range(2):
        write_log(folder, rank, seed=rank)
    return folder


def answers(folder):
    run = stepscope.load(folder)
    return run.report(), run.diff(run), run.sql("FROM meter ORDER BY ALL").rows()


@pytest.mark.parametrize("worker_count", [1, 2])
def test_the_answers_are_the_same_and_nothing_is_left(folder, tmp_path, monkeypatch, worker_count):
    expected = answers(folder)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(loading, "LONG_LOG_BYTES", 1)
    monkeypatch.setattr(workers, "worker_count", lambda *_: worker_count)
    run = stepscope.load(folder)
    assert len(list(scratch.glob("*/*"))) == 2
    assert answers(folder) == expected
    del run
    gc.collect()
    assert list(scratch.iterdir()) == []


def test_with_no_temporary_folder_the_steps_stay_in_memory(folder, monkeypatch):
    expected = stepscope.load(folder).report()
    monkeypatch.setattr(tempfile, "tempdir", str(folder / "missing"))
    monkeypatch.setattr(loading, "LONG_LOG_BYTES", 1)
    assert stepscope.load(folder).report() == expected


@pytest.mark.parametrize("seed", range(5))
def test_lines_become_the_same_rows_however_they_are_batched(tmp_path, monkeypatch, seed):
    path, lines = write_log(tmp_path, 0, seed)
    ragged = {**lines[3], "gc_ns": [1] * 99}
    path.write_text("".join(json.dumps(line) + "\n" for line in [*lines[:4], ragged, *lines[4:]]))
    monkeypatch.setattr(meter_log, "_STEPS_A_PIECE", 1 + 20 * seed)
    log = meter_log.read(path)
    expected = [
        (line["first"] + at, time, line.get("input_ns", [None] * 9)[at])
        for line in lines
        for at, time in enumerate(line.get("time_ns", []))
    ]
    assert log.steps.select("step", "time_ns", "input_ns").rows() == expected
    assert [(notice.kind, notice.count) for notice in log.notices] == [("damaged_log", 1)]


def test_a_spilled_table_keeps_its_types_nulls_and_zeros():
    table = pl.DataFrame(
        {
            "small": pl.Series([1, 2, 3], dtype=pl.Int32),
            "holes": [None, -5, 2**62],
            "text": ["a", None, "c"],
            "unknown": pl.Series([None] * 3, dtype=pl.Float64),
            "zeros": [0, 0, 0],
        }
    )
    assert_frame_equal(spill(table, Scratch())(), table)
