"""Puts one change on trial: is it the same training, and is it faster?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from math import ceil, inf
from statistics import geometric_mean, median

from stepscope.common.records.tuning import Trial
from stepscope.tuning import numerics, speed
from stepscope.tuning.numerics import Updates
from stepscope.tuning.patches import Files
from stepscope.tuning.runs import CHECKED_STEPS, Check, Runner, TimedRun, steady

_ROUND = 8  # steps; workers hand their batches over in bursts, and a window holds whole ones
_LEAST_S, _MOST_S, _MOST_STEPS = 1.0, 10.0, 4000  # of a window
_HUNG_TIMES, _HUNG_S = 5, 20  # a run that takes so many times the baseline's time, and so much more
_COMPILING_S = 5  # a first start that is this much slower than later ones has filled a cache


@dataclass
class Version:
    """The script with some edits, and what is known of it."""

    files: Files
    check: Check
    step_ms: float
    again: Updates | None = None  # of a second check


class Prover:
    def __init__(self, runner: Runner, base: Version, progress: Callable[[str], None]) -> None:
        self.base = base  # with all the changes that were kept
        self.speedups: list[speed.Speedup] = []  # theirs
        self._runner, self._progress = runner, progress
        self._most_steps: float = inf  # that the script has
        self._window_s = min(max(base.check.run.seconds / 2, _LEAST_S), _MOST_S)

    def window(self, batches_ahead: int = 0) -> range:
        """The steps to time. They begin once the batches that were read ahead are used up."""
        ahead = max(batches_ahead, self.base.check.survey.batches_ahead)
        count = max(min(1000 * self._window_s / self.base.step_ms, _MOST_STEPS), ahead)
        count = _ROUND * ceil(count / _ROUND)
        first = max(4, count // 4, ahead + ahead // 2)
        if first + count >= self._most_steps:
            first = min(first, int(self._most_steps) // 3)
            count = int(self._most_steps) - 1 - first
        return range(first, first + count)

    def limit_s(self, steps: int) -> float:
        usual = self.base.check.run.seconds + steps * self.base.step_ms / 1000
        return _HUNG_TIMES * usual + _HUNG_S

    def note_length(self, run: TimedRun, asked: int) -> None:
        if run.steps < asked - 1:  # the meter may not log the step from which it learns the loop
            self._most_steps = run.steps

    def prove(self, trial: Trial, files: Files, compiles: bool) -> None:
        """Fills in the trial as it goes, so that an error leaves what is known by then."""
        self._progress(f"{trial.name}: comparing the training")
        patience_s = self._runner.seconds_left if compiles else 0
        check = self._runner.check(files, max(patience_s, self.limit_s(CHECKED_STEPS)))
        trial.numerics, found = numerics.judge(self.base.check.updates, check.updates, self._again)
        if found.gradient_error or found.excess <= 1:
            trial.gradient_error, trial.update_error = found.gradient_error, found.update_error
        if trial.numerics == "differs":
            trial.reason = f"the training differs: {found.reason}"
            return
        pairs: list[tuple[TimedRun, TimedRun]] = []
        batches_ahead = check.survey.batches_ahead
        while True:
            self._progress(f"{trial.name}: timing pair {len(pairs) + 1}")
            pairs.append(self._pair(files, batches_ahead, patience_s, len(pairs)))
            window = steady(self.window(batches_ahead), *chain(*pairs))
            ratios = [old.step_ms(window) / new.step_ms(window) for old, new in pairs]
            self._describe(trial, pairs, window, speed.speedup(ratios), check)
            if verdict := speed.verdict(ratios):
                break
        trial.kept = verdict == "faster" and trial.numerics != "unknown"
        trial.reason = found.reason if trial.numerics == "unknown" else _REASONS[verdict]
        if trial.kept and trial.step_ms:
            self.speedups.append(speed.speedup(ratios))
            self.base = Version(files, check, trial.step_ms)

    def _again(self) -> Updates:
        if self.base.again is None:
            self.base.again = self._runner.check(self.base.files, inf).updates
        return self.base.again

    def _pair(
        self, files: Files, ahead: int, patience_s: float, number: int
    ) -> tuple[TimedRun, TimedRun]:
        """The two take turns to go first, so that a machine that drifts favours neither."""
        steps = self.window(ahead).stop + 1
        limit_s = max(patience_s, self.limit_s(steps))
        versions, order = [self.base.files, files], slice(None, None, -1 if number % 2 else 1)
        runs = [self._runner.time(each, steps, limit_s) for each in versions[order]]
        old, new = runs[order]
        self.note_length(old, steps)
        return old, new

    def _describe(
        self,
        trial: Trial,
        pairs: list[tuple[TimedRun, TimedRun]],
        window: Sequence[int],
        found: speed.Speedup,
        check: Check,
    ) -> None:
        olds, news = zip(*pairs, strict=True)
        trial.pairs, trial.speedup = len(pairs), found.interval if len(pairs) > 1 else None
        trial.before_ms = geometric_mean(run.step_ms(window) for run in olds)
        trial.step_ms = trial.before_ms / found.estimate
        added = [new.startup_s(window) - old.startup_s(window) for old, new in pairs]
        first = max(added[0], check.run.seconds - self.base.check.run.seconds)
        trial.startup_s = first if first > median(added) + _COMPILING_S else median(added)
        saved_s = (trial.before_ms - trial.step_ms) / 1000
        trial.payback_steps = ceil(max(trial.startup_s, 0) / saved_s) if saved_s > 0 else None
        before, after = (max(run.peak_memory_bytes or 0 for run in runs) for runs in (olds, news))
        if before and after:
            trial.peak_memory_bytes, trial.added_memory_bytes = after, after - before


_REASONS: dict[speed.Verdict, str] = {
    "faster": "it is faster, and the training is the same",
    "slower": "it is slower",
    "no gain": "it showed no gain of 2%",
    "unclear": "any gain is too small to tell from this machine's noise",
}
