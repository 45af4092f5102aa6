import gzip
import json
import os
import pickle
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import to_builtins
from pytest import approx
from support.fake_clocks import Host

from stepscope import InputError, Meter, UsageError
from stepscope.analysis.documents.report import FlopOptions, as_plain, steps_report
from stepscope.analysis.job.job import gather
from stepscope.analysis.measure import meter as analysis
from stepscope.analysis.model.runs.attempts import find_attempts
from stepscope.analysis.model.runs.choice import TrainingRun
from stepscope.common.records.run_settings import VARIABLE, RunSettings
from stepscope.readers import meter_log
from stepscope.store.loading import read_job

VERSION_1 = Path(__file__).with_name("version_1.jsonl")
NAME = "meter_rank_0.jsonl"


@pytest.fixture
def run(monkeypatch):
    host = Host(monkeypatch)

    def steps(folder, times_ms, rank=None, world_size=None, tokens=100, **options):
        if rank is not None:
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("WORLD_SIZE", str(world_size))
        meter = Meter(folder, **{"log": False, "warmup": 1, **options})
        for ms in times_ms:
            with meter.step(tokens=tokens):
                host.spend(ms)
        host.spend(60_000)
        return meter.summary()

    return steps


def summarise(folder):
    job = read_job([folder]).job
    return as_plain(steps_report(job, FlopOptions()))["meter"], [each.kind for each in job.notices]


def test_each_report_covers_its_own_interval(run):
    reports = []
    summary = run(None, [10] * 9 + [20] * 11, log=reports.append, log_every=10)
    assert [report["perf/steps"] for report in reports] == [10, 20]
    assert [report["perf/tokens_per_s"] for report in reports] == approx([10_000, 5000])
    assert set(reports[0]) == {f"perf/{key}" for key, value in summary.items() if value is not None}


def test_mlflow_is_told_the_step_and_wandb_is_not(run):
    steps = []

    def log_metrics(metrics, step=None, synchronous=None):
        steps.append(step)

    def wandb_log(data, step=None, commit=None):
        steps.append(step)

    for log in (log_metrics, wandb_log):
        run(None, [10] * 8, log=log, log_every=4, first_step=100)
    assert steps == [104, 108, None, None]


def test_a_tensorboard_writer_gets_scalars(run, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        run(None, [10] * 8, log=writer, log_every=4)
    scalars = EventAccumulator(str(tmp_path)).Reload().Scalars("perf/step_time_ms")
    assert [(each.step, each.value) for each in scalars] == [(4, 10), (8, 10)]


def test_rank_0_alone_prints_a_line(run, capsys):
    for rank in (0, 1):
        run(None, [10] * 4, rank, 2, log=None, log_every=4, flops=4e9, peak_flops=1e12)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("step 4 | 10.0 ms/step | 10k tokens/s | 400G FLOP/s | MFU 40% | peak ")


def test_a_resumed_run_adds_to_a_cut_log(run, tmp_path):
    run(tmp_path, [900, 10, 10], log_every=3)
    path = tmp_path / NAME
    content = path.read_bytes()
    path.write_bytes(content[: content.rindex(b'"time_ns"')])  # the line with the third step
    run(tmp_path, [900, 30, 30, 30], first_step=2)
    summary, warnings = summarise(tmp_path)
    assert warnings == ["damaged_log"]
    assert summary["step_time_ms"] == {"median": 30, "mean": 25, "min": 10, "max": 30, "count": 4}
    assert summary["tokens_per_s"] == approx(4000)
    assert analysis.curves([meter_log.read(path)])["step"] == [1, 3, 4, 5]


def test_throughput_is_summed_over_ranks_and_mfu_is_not(run, tmp_path):
    for rank, tokens in enumerate([100, 300]):
        run(tmp_path, [10] * 5, rank, 2, tokens, flops=tokens * 1e7, peak_flops=1e12)
    summary, warnings = summarise(tmp_path)
    assert (summary["tokens_per_s"], summary["mfu"], warnings) == (approx(40_000), approx(0.2), [])
    assert [rank["mfu"] for rank in summary["ranks"]] == approx([0.1, 0.3])


def test_a_meter_that_is_run_twice_in_one_folder_makes_two_runs(run, tmp_path):
    for ms in (10, 15):
        run(tmp_path, [ms] * 3)
    summary, warnings = summarise(tmp_path)
    assert (summary["step_time_ms"]["min"], warnings) == (15, ["several_runs"])


def test_under_the_launcher_both_folders_get_the_log_and_it_counts_once(run, tmp_path, monkeypatch):
    settings = RunSettings(
        out=str(tmp_path / "out"), profiler="none", first_step=1, stop_step=2, ranks=None
    )
    monkeypatch.setenv(VARIABLE, settings.as_environment()[VARIABLE])
    run(tmp_path / "own", [10] * 4, profile_steps=range(1, 2))
    assert sorted(path.name for path in tmp_path.glob("*/*")) == [NAME, NAME]
    summary, warnings = summarise(tmp_path)
    assert (summary["step_time_ms"]["count"], warnings) == (3, [])


def test_thinned_curves_keep_a_spike(run, tmp_path):
    run(tmp_path, [10] * 40_000 + [500] + [10] * 999, log_every=5000)
    curves = analysis.curves([meter_log.read(tmp_path / NAME)], points=100)
    assert len(curves["step"]) == 100
    assert max(curves["max_step_time_ms"]) == 500
    assert curves["tokens_per_s"][0] == approx(10_000)
    assert "mfu" not in curves


def test_a_run_that_is_all_warmup_says_so(run, tmp_path):
    run(tmp_path, [10] * 2, warmup=5)
    summary, warnings = summarise(tmp_path)
    assert (summary["step_time_ms"]["mean"], summary["tokens_per_s"]) == (None, None)
    assert warnings == ["no_timed_steps"]


def test_an_unwritable_folder_raises_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="cannot write"):
        Meter(tmp_path / "file" / "below")


def test_a_full_disk_warns_and_training_goes_on(run, tmp_path, monkeypatch):
    def write(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space left"):
        patch.setattr(os, "write", write)
        assert run(tmp_path, [10] * 8, log_every=2)["steps"] == 8


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: data + b'{"kind":"new","attempt":"a"}\n' + b"\0" * 99,
        lambda data: data.replace(b'"first"', b'"new_column":[1],"first"'),
        gzip.compress,
    ],
    ids=["as recorded", "windows", "later kind", "later column", "gzipped"],
)
def test_version_1_stays_readable(tmp_path, change):
    (tmp_path / NAME).write_bytes(change(VERSION_1.read_bytes()))
    log = pickle.loads(pickle.dumps(meter_log.read(tmp_path / NAME)))
    summary = summarise(tmp_path)[0]
    assert log.notices == []
    assert (log.rank, log.device, summary["dtype"]) == (0, None, "fp32")
    assert log.steps["step"].to_list() == list(range(20))
    assert summary["step_time_ms"]["count"] == 9
    assert summary["model_flops_per_step"] == 7_962_624
    assert summary["tokens_per_s"] * summary["step_time_ms"]["mean"] == approx(48_000)
    assert summary["mfu"] == approx(7_962_624 / summary["step_time_ms"]["mean"] * 1000 / 1e11)
    assert [(each["name"], each["count"]) for each in summary["pauses"]] == [("eval", 1)]


def test_a_log_is_told_from_other_json():
    assert meter_log.recognises(b"\xef\xbb\xbf" + VERSION_1.read_bytes())
    assert not meter_log.recognises(b'{"traceEvents": [{"stepscope_meter": 1}]}')
    assert not meter_log.recognises(b'{"loss": 1}\n')


def test_a_newer_version_asks_for_an_upgrade(tmp_path):
    (tmp_path / NAME).write_text('{"stepscope_meter": 2, "all": "new"}\n')
    with pytest.raises(InputError, match=r"version 2 .* upgrade"):
        meter_log.read(tmp_path / NAME)


@settings(max_examples=150)
@given(st.data())
def test_damage_gives_a_summary_or_a_clear_error(tmp_path_factory, data):
    content = VERSION_1.read_bytes()
    start = data.draw(st.integers(0, len(content)))
    stop = start + data.draw(st.sampled_from([0, 1, 9, len(content)]))
    filler = data.draw(st.sampled_from([b"", b"\n", b"-", b"9" * 25, b"\xff", b"null", b",0"]))
    path = tmp_path_factory.getbasetemp() / "damaged.jsonl"
    path.write_bytes(content[:start] + filler + content[stop:])
    try:
        logs = gather(TrainingRun(find_attempts([meter_log.read(path)])), []).logs
    except InputError as error:
        assert str(error).startswith(str(path))
    else:
        assert sum(len(log.steps) for log in logs) <= 20
        json.dumps([to_builtins(analysis.summarise(logs)), analysis.curves(logs)], allow_nan=False)
