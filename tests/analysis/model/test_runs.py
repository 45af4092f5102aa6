"""Folders that hold more than one start of a job."""

import itertools
import json

import pytest
from click.testing import CliRunner
from support.loops import warning
from support.written import EPOCH_US, PROCESS, Written, finding, kinds, step_times, training
from support.xplane_files import Plane, write

import stepscope
from stepscope.analysis.model.runs.process import RankProcess
from stepscope.cli.main import stepscope as command

IDS = itertools.count()
KILLED, FINISHED = None, {"how": "finished"}
CTRL_C = {"how": "exception", "error": "KeyboardInterrupt"}
DAY_S = 24 * 3600


def attempt(folder, at_s, ms, size=1, first=0, end=FINISHED, slow=None, steps=20, **start):
    """Appends one start of a job. Its rank `slow` waits for input half of each step."""
    folder.mkdir(exist_ok=True)
    number, began = next(IDS), EPOCH_US * 1000 + at_s * 10**9
    released, load = start.pop("released", False), start.pop("loads_file_of_s", None)
    for rank in start.pop("ranks", range(size)):
        times = [began + ms * 10**6 * step + rank for step in range(steps + 1)]
        lines = [{"kind": "start", "stepscope_meter": 1, "rank": rank, "world_size": size}]
        if not released:
            lines[0] |= {"pid": 100 * number + rank + 1, "start_ns": began, "first_step": first}
            lines[0] |= {"process_start_ns": began - 5 * 10**9, **start}
        if load is not None:
            details = {"path": "last.pt", "modified_ns": EPOCH_US * 1000 + load * 10**9}
            lines.append({"kind": "event", "name": "load", "start_ns": began, "details": details})
        columns = {"time_ns": ms * 10**6, "input_ns": ms * 10**6 // 2 * (rank == slow)}
        columns = {name: [value] * steps for name, value in columns.items()}
        lines.append({"kind": "steps", "first": first, "start_ns": times[:-1], **columns})
        if end and not released:
            lines.append({"kind": "end", "at_ns": times[-1], **end})
        with (folder / f"meter_rank_{rank}.jsonl").open("a") as file:
            file.writelines(json.dumps({**x, "attempt": f"{number}.{rank}"}) + "\n" for x in lines)


def read(*paths, **options):
    report = stepscope.load(*paths, **options).report()
    return report["step_time_ms"]["mean"], kinds(report["warnings"])


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ({}, {}),
        ({"released": True}, {"released": True}),
        ({"end": CTRL_C}, {}),
        ({"first": 1}, {"first": 1}),
        ({"first": 500}, {"first": 500}),
        ({"size": 4}, {"size": 2}),
        ({"end": KILLED}, {"at_s": 3 * DAY_S}),
        ({"job": "7"}, {"job": "8", "restarts": 1}),
        ({}, {"loads_file_of_s": -DAY_S}),
    ],
    ids=str,
)
def test_a_rerun_is_a_run_of_its_own(tmp_path, earlier, later):
    attempt(tmp_path, 0, 100, **earlier)
    attempt(tmp_path, **{"at_s": 60, "ms": 150, **later})
    assert read(tmp_path) == (150, ["several_runs"])
    assert (read(tmp_path, run=1), read(tmp_path, run=-1)) == ((100, []), (150, []))


@pytest.mark.parametrize("folder", ["", "again"])
@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ({}, {"first": 20}),
        ({"released": True}, {"released": True, "first": 20}),
        ({"end": KILLED}, {"first": 10}),
        ({"end": KILLED, "first": 500}, {"first": 500}),
        ({"end": KILLED, "job": "7"}, {"job": "7", "restarts": 1}),
        ({"end": KILLED}, {"loads_file_of_s": 1}),
    ],
    ids=str,
)
def test_a_restart_goes_on_with_the_run(tmp_path, folder, earlier, later):
    attempt(tmp_path, 0, 100, size=2, **earlier)
    attempt(tmp_path / folder, 60, 150, size=2, **later)
    report = stepscope.load(tmp_path).report()
    assert report["step_time_ms"]["mean"] == 125
    assert "several_runs" not in kinds(report["warnings"])
    assert [rank["attempts"] for rank in report["meter"]["ranks"]] == [2, 2]


def test_a_start_after_a_failure_that_may_be_either_is_not_pooled(tmp_path):
    attempt(tmp_path, 0, 100, end=KILLED)
    attempt(tmp_path, 60, 150)
    report = stepscope.load(tmp_path).report()
    assert report["step_time_ms"]["mean"] == 150
    assert "first_step=" in warning(report, "earlier_attempts")


def test_runs_at_the_same_time_keep_their_own_ranks(tmp_path):
    attempt(tmp_path / "a", 0, 100, size=2)
    attempt(tmp_path / "b", 0, 150, size=2)
    assert (read(tmp_path), read(tmp_path, run=1)) == ((150, ["several_runs"]), (100, []))


def test_nodes_with_folders_and_clocks_of_their_own_are_one_run(tmp_path):
    attempt(tmp_path / "node0", 0, 100, size=4, ranks=[0, 1])
    attempt(tmp_path / "node1", 300, 100, size=4, ranks=[2, 3])
    assert read(tmp_path) == (100, ["clocks_differ"])
    assert stepscope.load(tmp_path).report()["goodput"]["restarts"] == 0


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("earlier", [{"size": 2}, {"size": 4, "ranks": [0, 1]}], ids=str)
def test_a_straggler_is_found_though_some_ranks_have_fewer_attempts(tmp_path, earlier, released):
    attempt(tmp_path, 0, 100, released=released, **earlier)
    attempt(tmp_path, 60, 100, size=4, first=20, slow=3, released=released)
    report = stepscope.load(tmp_path).report()
    assert finding(report, "straggler")["ranks"] == [3]
    assert kinds(report["warnings"]) == ["meter_layout_changed"] * (earlier["size"] == 2)


def test_the_gate_fails_a_rerun_that_is_slower_by_half(tmp_path):
    for folder, at_s, ms in (("base", 0, 100), ("new", 10, 100), ("new", 3600, 150)):
        attempt(tmp_path / folder, at_s, ms, steps=20 if ms == 150 else 400)

    def status(before, *more):
        arguments = ["diff", str(tmp_path / before), str(tmp_path / "new"), "--fail-above=10"]
        environment = {"OPENBLAS_NUM_THREADS": "1"}
        return CliRunner().invoke(command, [*arguments, *more], env=environment).exit_code

    assert (status("base"), status("base", "--run=1")) == (1, 0)
    assert (status("new"), status("new", "--before-run=-2")) == (0, 1)
    with pytest.raises(stepscope.UsageError, match=r"no run 3; 1 is 400 steps.*; 2 is 20 steps"):
        stepscope.load(tmp_path / "new", run=3)


@pytest.mark.parametrize(
    ("log", "stray"),
    [
        ({"pid": PROCESS}, {"clock_ms": -1000 * DAY_S}),
        ({"pid": PROCESS}, {"clock_ms": -20_000}),
        ({"pid": PROCESS}, {"clock_ms": 100, "process": 7}),
        ({"released": True}, {"clock_ms": -20_000}),
        ({"released": True}, {"clock_ms": 100, "rank": 1, "world_size": 8}),
    ],
    ids=str,
)
def test_another_jobs_trace_beside_a_log_is_left_out(tmp_path, log, stray):
    attempt(tmp_path, 0, 100, **log)
    training(first=10, rank=0, clock_ms=1000).save(tmp_path / "own.json")
    Written(**{"rank": 0, **stray}).steps(0, 7, 14).save(tmp_path / "stray.json")
    report = stepscope.load(tmp_path).report()
    assert (len(report["ranks"]), step_times(report)) == (1, [100] * 4)
    assert "stray.json" in warning(report, "several_runs")
    assert read(tmp_path, run=1)[0] == 7


def test_each_run_of_a_process_has_its_own_trace(tmp_path):
    for at_s, steps in ((0, 2), (3, 3)):
        attempt(tmp_path, at_s, 100, pid=PROCESS)
        training(steps, rank=0, clock_ms=1000 * at_s + 500).save(tmp_path / f"{at_s}.json")
    counts = [len(step_times(stepscope.load(tmp_path, run=run).report())) for run in (1, 2)]
    assert counts == [2, 3]


def test_a_trace_from_before_the_job_grew_is_left_out(tmp_path):
    attempt(tmp_path, 0, 100, pid=PROCESS)
    attempt(tmp_path, 60, 100, size=2, first=20)
    training(rank=0).save(tmp_path / "early.json")
    assert read(tmp_path) == (100, ["earlier_trace", "meter_layout_changed"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([{"process": 7}], [{}]),
        ([{}], [{}]),
        ([{"rank": 0, "process": 7}], [{"rank": 0}]),
        ([{"rank": 1, "world_size": 2, "process": 7}], [{"rank": r} for r in (0, 1)]),
        ([{"rank": 3, "world_size": 4}], [{"rank": r, "world_size": 2} for r in (0, 1)]),
        ([{"process": 7}, {"process": 8}], [{"process": 9}, {"process": 10}]),
        ([{"rank": 1, "process": 7, "clock_ms": -1000 * DAY_S}], [{"rank": 0}]),
    ],
    ids=str,
)
def test_traces_of_two_jobs_with_no_log(tmp_path, old, new):
    for index, identity in enumerate(old):
        Written(**{"clock_ms": -9000, **identity}).steps(0, 7, 14).save(tmp_path / f"z{index}.json")
    for index, identity in enumerate(new):
        training(**identity).save(tmp_path / f"a{index}.json")
    report = stepscope.load(tmp_path).report()
    assert (len(report["ranks"]), report["step_time_ms"]["min"]) == (len(new), 100)
    assert "several_runs" in kinds(report["warnings"])
    assert len(stepscope.load(tmp_path, run=1).report()["ranks"]) == len(old)


@pytest.mark.parametrize(("first", "steps"), [(0, [0, 1]), (50, [0, 1, 50, 51])])
def test_two_xla_profiles_are_one_run_if_the_step_numbers_go_on(tmp_path, first, steps):
    for at, number in ((0, 0), (10**6, first)):
        host = Plane("/host:CPU")
        for step in range(2):
            host.event("python", "train", at + 100 * step, 100, step_num=number + step)
        write(tmp_path / f"{at}.xplane.pb", host)
    (rank,) = stepscope.load(tmp_path).report()["ranks"]
    assert [step["step"] for step in rank["steps"]] == steps


@pytest.mark.parametrize("rank", [None, 0])
@pytest.mark.parametrize("at_ms", [-5000, 5000])
def test_a_trace_of_validation_beside_one_of_training(tmp_path, rank, at_ms):
    training(rank=rank).range("Optimizer.step#SGD.step", 91, 1).save(tmp_path / "a.json")
    Written(rank, clock_ms=at_ms).steps(0, 7, 14).save(tmp_path / "b.json")
    assert read(tmp_path) == (100, ["evaluation_trace"])
    assert read(tmp_path / "b.json")[0] == 7


def test_a_report_looks_for_each_logs_processes_once(tmp_path, monkeypatch):
    attempt(tmp_path, 0, 100, size=2, end=KILLED)
    attempt(tmp_path, 60, 100, size=2, first=20)
    looked, all_in = [], RankProcess.all_in
    monkeypatch.setattr(RankProcess, "all_in", lambda log: looked.append(log.rank) or all_in(log))

    assert stepscope.load(tmp_path).report()["goodput"]["restarts"] == 1
    assert sorted(looked) == [0, 1]


def test_an_earlier_run_in_the_same_process_is_no_start_up(tmp_path):
    process = {"pid": 7, "process_start_ns": EPOCH_US * 1000 - 5 * 10**9}
    attempt(tmp_path, 0, 100, **process)
    attempt(tmp_path, 600, 100, **process)

    assert stepscope.load(tmp_path).report()["goodput"]["wall_s"] == pytest.approx(2)
    assert stepscope.load(tmp_path, run=1).report()["goodput"]["wall_s"] == pytest.approx(7)


@pytest.mark.parametrize(
    ("step", "since_s", "hung"),
    [(2, 20, False), (None, -5, False), (20, 200, True), (2, 200, True), (None, 200, True)],
)
def test_a_stall_is_over_once_later_steps_are_logged(tmp_path, step, since_s, hung):
    """A rank can die before its watchdog sees it go on. A second meter counts from 0 again."""
    attempt(tmp_path, 0, 10_000, end=KILLED, pid=7, host="node")
    began = EPOCH_US * 1000
    since = began + since_s * 10**9
    watching = {"rank": 0, "world_size": 1, "host": "node", "pid": 7, "thread": 1, "limit_s": 2}
    stacks = [{"thread": "MainThread", "frames": [["train.py", 4, "upload"]]}]
    stall = {"since_ns": since, "step": step, "pause": None, "stacks": stacks}
    lines = [
        {"kind": "progress", "stepscope_watchdog": 1, "step": step, "at_ns": since},
        {"kind": "watching", "at_ns": began, **watching},
        {"kind": "stall", "at_ns": since + 5 * 10**9, "waiting": False, "peer": None, **stall},
    ]
    (tmp_path / "watchdog").mkdir()
    (tmp_path / "watchdog/rank_0_1.log").write_text("".join(json.dumps(x) + "\n" for x in lines))

    assert ("hang" in kinds(stepscope.load(tmp_path).report()["findings"])) == hung
