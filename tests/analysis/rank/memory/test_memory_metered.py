import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from stepscope.analysis.findings.kinds import memory
from stepscope.analysis.job.job import gather
from stepscope.analysis.model.runs.attempts import find_attempts
from stepscope.analysis.model.runs.choice import TrainingRun
from stepscope.common.records.meter_log import HeartbeatLine
from stepscope.readers import meter_log
from stepscope.trace.meter_schema import PAUSES, STEPS, LoggedAttempt, MeterLog
from stepscope.trace.schema import conform

MB = 10**6
STEP = np.arange(200)


def log(levels, device="NVIDIA H200", profiled=(), rank=0):
    steps = pl.DataFrame(
        {
            "attempt": 0,
            "start_ns": np.arange(len(levels)) * 1000,
            "time_ns": 1000,
            "step": np.arange(len(levels)),
            "peak_memory_bytes": np.maximum.accumulate(levels).astype(np.int64),
            "excluded": pl.Series(
                ["profiled" if step in profiled else None for step in range(len(levels))],
                dtype=pl.String,
            ),
        }
    )
    attempt = LoggedAttempt(
        0, f"a{rank}", rank, 2, 1, None, device, 80_000 * MB if device else None
    )
    return MeterLog("log", [attempt], conform(steps, STEPS), pl.DataFrame(schema=PAUSES), [])


def risks(logs):
    return memory.find(gather(TrainingRun(find_attempts(logs)), []))


@pytest.mark.parametrize("device", ["NVIDIA H200", None])
@pytest.mark.parametrize("every", [1, 10])
def test_steady_growth(device, every):
    leaking = log(1000 * MB + STEP // every * every * 5 * MB, device, profiled=(10, 11), rank=1)

    [finding] = risks([log(np.full(200, 1000 * MB), device), leaking])

    assert finding.ranks == [1]
    assert finding.details.growth_bytes_per_step == pytest.approx(5 * MB, rel=0.05)
    assert (finding.details.steps_left is None) == (device is None)


def with_levels(metered, **columns):
    metered.table = metered.steps.with_columns(**{k: pl.Series(v) for k, v in columns.items()})
    return metered


def test_a_leak_below_an_earlier_peak_with_the_step_at_which_it_runs_out():
    metered = with_levels(log(np.full(200, 70_000 * MB)), allocated_bytes=(1000 + STEP * 10) * MB)

    [finding] = risks([metered])

    assert finding.details.runs_out_at_step == pytest.approx(200 + 10_000 / 10, abs=1)
    assert finding.message.startswith("Device memory grows by 10 MB a step, and would run out at")


def test_the_ranks_of_a_machine_fill_its_memory_together():
    logs = [log(np.full(200, MB), rank=rank) for rank in (0, 1)]
    for metered in logs:
        with_levels(metered, rss_bytes=(1000 + STEP * 5) * MB)
        metered.attempts[0].heartbeat = HeartbeatLine("a", 1, "step", host_available_bytes=10**10)

    [finding] = risks(logs)

    assert (finding.details.memory, finding.ranks) == ("host", [0, 1])
    assert finding.details.runs_out_at_step == pytest.approx(200 + 10_000 / (2 * 5), abs=1)


def test_a_leak_that_begins_late_and_one_that_takes_a_week():
    late = 1000 * MB + (np.arange(2000) - 1400).clip(0) * 5 * MB
    slow = 1000 * MB + np.arange(500_000) * 10_000

    found = [risks([log(levels)])[0].details.growth_bytes_per_step for levels in (late, slow)]

    assert found == pytest.approx([5 * MB, 10_000])


def test_a_peak_near_the_devices_size():
    [finding] = risks([log(np.full(3, 78_000 * MB))])

    assert (finding.details.risk, finding.details.peak_allocated_bytes) == ("peak", 78e9)


def test_harmless_growth_is_no_finding():
    random = np.random.default_rng(0)
    logs = [
        log(500 * MB * (2 - np.exp(-STEP / 30)), None),  # a heap that settles
        log(500 * MB + STEP * 50_000, None),  # one that creeps
        log(500 * MB + STEP.clip(50, 150) * 5 * MB, None, profiled=range(50, 151)),
        log(500 * MB + STEP[:8] * 5 * MB),  # too short to tell
        log(np.array([])),
        *(log(1000 * MB * random.lognormal(0, 0.5, 200)) for _ in range(30)),  # varying batches
    ]

    assert [risks([each]) for each in logs] == [[]] * len(logs)


SCRIPT = """
import sys, time, stepscope
kept = []
for folder, size in zip(sys.argv[1:], (0, 3_000_000)):
    meter = stepscope.Meter(folder, flops=1)
    for _ in range(40):
        with meter.step(samples=1):
            kept.append(b"x" * size)
            time.sleep(0.002)
    meter.close()
"""


def test_a_real_process_with_and_without_a_leak(tmp_path):
    folders = [tmp_path / "healthy", tmp_path / "leaking"]
    # Through a shell that forks: a child of pytest would start at pytest's own high-water mark.
    command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", SCRIPT, *folders]
    subprocess.run(command, check=True, timeout=300)

    healthy, leaking = ([meter_log.read(path) for path in f.rglob("*.jsonl")] for f in folders)

    assert healthy and risks(healthy) == []
    [finding] = risks(leaking)
    assert finding.details.growth_bytes_per_step == pytest.approx(3 * MB, rel=0.2)
