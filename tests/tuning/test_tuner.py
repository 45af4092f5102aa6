"""The course of a tuning, with real edits and checks, and a clock that depends only on the text."""

import os
from pathlib import Path

import pytest
from rich.console import Console
from support.trials import TRANSFORMER, changed

from stepscope.launch.guard import TrialError
from stepscope.render.terminal.answers import tuning_view
from stepscope.tuning.runs import BudgetError, Check, TimedRun, TimedStep, steady
from stepscope.tuning.tuner import Tuner


class FakeRunner:
    """A step is 40 ms of input, 10 of optimizer and 50 more. Workers take 2 s to start."""

    seconds_left = budget_s = 100

    def __init__(self, check, script, timed_runs):
        self._check, self._script, self._timed_runs = check, script, timed_runs

    def _text(self, files):
        return files.get("train.py", self._script.encode()).decode()

    def _run(self, files, steps):
        text = self._text(files)
        has_workers = "num_workers" in text
        input_ms = 0 if has_workers else 40
        ms = input_ms + (50 if "fused" in text else 60)
        timed = {
            n: TimedStep(2 * has_workers + n * ms / 1000, ms, input_ms) for n in range(3, steps)
        }
        return TimedRun(3, [timed], steps, 1000 + 500 * has_workers)

    def check(self, files, _):
        if "autocast" in self._text(files):
            raise TrialError("it ran out of memory")
        updates, survey, _ = self._check(self._text(files))
        survey.has_bf16 = True
        return Check(self._run(files, 8), updates, survey)

    def time(self, files, steps, _):
        self._timed_runs -= 1
        if self._timed_runs < 0:
            raise BudgetError
        return self._run(files, steps)

    def diagnose(self, files, steps, _):
        savings = {"optimizer": 8, "attention": 20}
        savings |= {} if "num_workers" in self._text(files) else {"input": 40}
        findings = [
            {"kind": kind, "fix_id": "", "fix": f"Mend {kind}.", "saving_ms": ms}
            for kind, ms in savings.items()
        ]
        return self._run(files, steps), {"findings": findings}


@pytest.fixture
def tune(check, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})

    def run(script=TRANSFORMER, timed_runs=1000, **options):
        Path("train.py").write_text(script)
        runner = FakeRunner(check, script, timed_runs)
        return Tuner(runner=runner, folder=Path.cwd(), progress=print, on_trial=print).tune(
            **options
        )

    return run


def test_fixes_are_tried_best_first_and_on_top_of_each_other_and_a_failure_stops_none(tune):
    result = tune()

    workers, fused, bf16, threads = result.trials
    assert [each.name for each in result.trials] == [
        "workers",
        "fused-optimizer",
        "bf16",
        "threads",
    ]
    assert [each.kept for each in result.trials] == [True, True, False, False]
    assert (bf16.reason, threads.reason) == ("it ran out of memory", "it showed no gain of 2%")
    assert (fused.before_ms, fused.predicted_ms, fused.step_ms) == pytest.approx((60, 52, 50))
    assert (workers.startup_s, workers.added_memory_bytes) == pytest.approx((2, 500))
    assert workers.payback_steps in (50, 51)  # 2 s at 40 ms a step, rounded up
    assert (result.baseline_ms, result.tuned_ms) == pytest.approx((100, 50))
    assert [(each.name, each.fix) for each in result.advice] == [("attention", "Mend attention.")]
    added = [line for line in Path(result.patch).read_text().splitlines() if line.startswith("+")]
    assert added[1:] == [
        "+optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)",
        "+for tokens in DataLoader(Rows(), batch_size=4, shuffle=True, num_workers=2):",
    ]
    console = Console(record=True, width=200)
    console.print(tuning_view(result))
    assert "2.00 times as fast (1.78 to 2.24×), with the same training" in console.export_text()


def test_compiling_in_a_later_step_is_start_up_and_no_part_of_either_pace():
    old = TimedRun(9, [{n: TimedStep(n / 10, 100 + 90 * (n == 7), 0) for n in range(20)}], 20, 0)
    steps = {n: TimedStep(n / 20 + 3 * (n > 7), 50 + 3000 * (n == 7), 0) for n in range(20)}
    new = TimedRun(9, [steps], 20, 0, compiling_s={7: 3})

    places = steady(range(4, 20), old, new)

    assert (old.step_ms(places), new.step_ms(places)) == (100, 50)
    assert new.startup_s(places) - old.startup_s(places) == pytest.approx(3)


def test_what_was_proved_before_the_budget_ran_out_is_the_patch(tune):
    result = tune(timed_runs=10)

    assert (result.ended, [each.kept for each in result.trials]) == ("budget", [True, False])
    assert "num_workers" in Path(result.patch).read_text()
    assert "fused" not in Path(result.patch).read_text()


def test_a_faster_edit_of_a_script_that_is_too_random_is_left_out(tune):
    script = changed(TRANSFORMER, "random.randrange", "random.SystemRandom().randrange")

    result = tune(script, only=["workers"])

    (trial,) = result.trials
    assert trial.speedup[0] > 1.5
    assert (trial.numerics, trial.kept, result.patch) == ("unknown", False, None)
