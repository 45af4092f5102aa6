"""`stepscope watch`, on written logs. tests/launch/slurm watches a real job."""

import json
import os
import pty
import select
import subprocess
import sys
import time

import numpy as np
import pytest
from click.testing import CliRunner
from support.step_logs import append, noisy, steps_line, write

from stepscope.cli.following import watch
from stepscope.common.errors import InputError
from stepscope.common.records.log_events import Compile
from stepscope.common.records.meter_log import EndLine
from stepscope.readers import meter_log
from stepscope.store import following
from stepscope.store.following import follow

STEP = np.arange(400)
LATER_NS = time.time_ns() + 10**13  # so that no job looks silent, however slow the machine


def printed(*arguments):
    return CliRunner().invoke(watch, list(map(str, arguments)), catch_exceptions=False).stdout


def running(folder, ranks=6, now_ns=LATER_NS):
    """Rank 3 has waited 50 ms for input since step 300."""
    late = 50.0 * (STEP >= 300)
    compiled = Compile("forward", "model.py", 3, "0/1", True, "0/0: \x1b[2J[red]x == 1")
    for rank in range(ranks):
        write(
            folder,
            100 + late,
            rank,
            ranks,
            [(120, 5, compiled)],
            now_ns,
            input=late * (rank == 3),
            tokens=0 * STEP + 300,
            regions={"rollout": 0 * STEP + 75},
        )
    return folder


def test_the_figures_are_those_of_the_recent_steps(tmp_path):
    state = json.loads(printed(running(tmp_path), "--once", "--json"))

    assert (state["status"], state["step"], state["ended"]) == ("running", 400, False)
    assert state["step_time_ms"]["median"] == 150
    assert state["tokens_per_s"] == pytest.approx(6 * 300 / 0.15)
    assert [rank["late_ms"] for rank in state["ranks"]] == [0, 0, 0, 50, 0, 0]
    assert state["regions"] == [{"name": "rollout", "mean_ms": 75, "share": 0.5}]
    assert [event["kind"] for event in state["events"]] == ["recompile", "shift"]


def test_the_screen(tmp_path):
    screen = printed(running(tmp_path), "--once")

    assert "Since step 300 a step takes 150.0 ms, up from 100.0 ms" in screen
    assert "rollout 75.0 ms (50%)" in screen
    assert screen.partition("Slowest ranks")[2].splitlines()[2].split()[0] == "3"
    assert "\\x1b[2J[red]x == 1" in screen and "\x1b" not in screen
    assert len(screen.splitlines()) <= 30


def test_a_job_that_fell_silent_is_killed_and_its_data_old(tmp_path):
    state = json.loads(
        printed(running(tmp_path, 2, now_ns=time.time_ns() - 3600 * 10**9), "--json")
    )

    assert (state["status"], state["ended"]) == ("killed", True)
    assert state["age_s"] == pytest.approx(3600, abs=600)


def test_it_reads_only_what_is_new_and_ends_with_the_job(tmp_path, monkeypatch):
    states = follow(running(tmp_path, 1), every_s=0)
    assert next(states).step == 400
    fed, feed = [], meter_log._LogBuilder.feed
    monkeypatch.setattr(meter_log._LogBuilder, "feed", lambda *a: (fed.append(a[1]), feed(*a)))
    size = (tmp_path / "meter_rank_0.jsonl").stat().st_size

    now_ns = LATER_NS
    append(
        tmp_path, steps_line(noisy(10), 400, now_ns), EndLine("a", now_ns, "exception", 410, "E")
    )

    assert [(state.status, state.step) for state in states] == [("failed", 410)]
    assert sum(map(len, fed)) == (tmp_path / "meter_rank_0.jsonl").stat().st_size - size


def test_of_a_very_long_run_it_keeps_the_latest_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "MOST_STEPS", 4000)
    for rank in (0, 1):
        write(tmp_path, noisy(5000), rank, 2, now_ns=LATER_NS)

    state = next(follow(tmp_path, every_s=0))

    assert (state.status, state.step, state.curve.step[0]) == ("running", 5000, 3000)


def test_it_finds_the_newest_run_in_a_folder_and_follows_a_restart(tmp_path):
    os.utime(running(tmp_path / "old", 1) / "meter_rank_0.jsonl", (1, 1))
    states = follow(running(tmp_path / "new", 1).parent, every_s=0)

    assert next(states).folder == str(tmp_path / "new")
    running(tmp_path / "new-restart1", 2)
    assert len(next(states).ranks) == 2


def test_from_a_restarts_folder_it_follows_the_next_restart(tmp_path):
    states = follow(running(tmp_path / "run-restart1", 1), every_s=0)

    assert len(next(states).ranks) == 1
    running(tmp_path / "run-restart2", 2)
    assert len(next(states).ranks) == 2


def test_a_run_that_has_logged_nothing_yet(tmp_path):
    (tmp_path / ".launch-token").mkdir()

    assert "The job is starting" in printed(tmp_path, "--once")


@pytest.mark.parametrize(("name", "cause"), [("", "holds no meter log"), ("x", "no such folder")])
def test_a_wrong_folder(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        printed(tmp_path / name)


def read_until(terminal, text):
    shown = b""
    while text not in shown and select.select([terminal], [], [], 120)[0]:
        shown += os.read(terminal, 4096)
    return shown


def test_on_a_terminal_it_redraws_in_place_until_the_job_ends(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "stepscope", "watch", tmp_path]
    running(tmp_path, 1)
    with subprocess.Popen(command, stdout=theirs, env={**os.environ, "TERM": "xterm"}) as process:
        shown = read_until(ours, b"running")
        append(tmp_path, EndLine("a", LATER_NS, "finished"))
        shown += read_until(ours, b"\x1b[?25h")  # the cursor is back
    os.close(ours)
    os.close(theirs)

    assert process.returncode == 0 and b"finished" in shown
    assert b"\x1b[1A" in shown  # a line up
