"""Chooses the trials from the diagnosis, best first, each on top of those that were kept."""

import os
import re
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path
from typing import Any

import msgspec

from stepscope.common.errors import UsageError
from stepscope.common.records.tuning import Advice, Trial, Tuning
from stepscope.launch.guard import TrialError
from stepscope.tuning import edits, patches, speed
from stepscope.tuning.edits import Edit, NoEditError
from stepscope.tuning.fixes import FIXES, Candidate, Script
from stepscope.tuning.patches import Files
from stepscope.tuning.prover import Prover, Version
from stepscope.tuning.records import Survey
from stepscope.tuning.runs import CHECKED_STEPS, BudgetError, Runner, steady

_DIAGNOSED_STEPS = 20  # at least
_REPORTING_S = 120
_INPUT_BOUND = 0.7  # of a step; beyond it, quicker compute would only wait longer


@dataclass(kw_only=True)
class Tuner:
    runner: Runner
    folder: Path
    progress: Callable[[str], None]
    on_trial: Callable[[Trial], None]
    result: Tuning = field(default_factory=Tuning)
    _prover: Prover | None = None
    _findings: list[dict[str, Any]] = field(default_factory=list)
    _outcomes: dict[Candidate, str] = field(default_factory=dict)  # why it had no edit; "" if tried

    def tune(self, only: Collection[str] = (), own: Files | None = None) -> Tuning:
        """Tries the fixes, or `only` those, or the user's `own` edit. Ctrl-C ends it early."""
        start = time.monotonic()
        try:
            prover, survey = self._begin()
            if own is None:
                self._try_fixes(prover, survey, only)
            else:
                compiles = re.search(rb"^\+.*compile", patches.diff(own), re.MULTILINE)
                self._try(prover, Trial(name="patch", change="Your patch"), own, bool(compiles))
        except BudgetError:
            self.result.ended = "budget"
        except (KeyboardInterrupt, SystemExit):
            self.result.ended = "interrupted"
        except TrialError as error:
            raise UsageError(f"the unchanged script cannot be tuned: {error}") from None
        self.result.seconds = time.monotonic() - start
        return self._finish(is_whole=self.result.ended == "finished" and not only)

    def _begin(self) -> tuple[Prover, Survey]:
        self.progress("running the unchanged script")
        check = self.runner.check({}, inf)
        step_ms = check.run.step_ms(range(CHECKED_STEPS))
        base = Version({}, check, step_ms)
        prover = self._prover = Prover(self.runner, base, self.progress)
        prover.note_length(check.run, CHECKED_STEPS)
        return prover, check.survey

    def _try_fixes(self, prover: Prover, survey: Survey, only: Collection[str]) -> None:
        fixes = [fix for fix in FIXES if not only or fix.name in only]
        kept: list[Edit] = []
        cores = max(1, len(os.sched_getaffinity(0)) // survey.ranks)
        job = Script(survey, kept, self._diagnose(prover), cores)
        while choice := self._choose(fixes, job, forced=bool(only)):
            fix, new = choice
            edited, share = replace(job, kept=kept + new), self._saving(fix, job)
            if edited.workers > job.workers:  # they divide the work, and do not remove it
                share = min(share, 1 - max(job.workers, 1) / edited.workers)
            trial = Trial(name=fix.name, change=fix.change)
            if earlier := sum(each.change == fix.change for each in self.result.trials):
                trial.name += f"-{earlier + 1}"
            self._outcomes[fix] = ""
            files = edits.apply(edited.kept)
            self._try(prover, trial, files, fix.compiles, share)
            if only or not (trial.kept and fix.repeats):
                fixes.remove(fix)
            if trial.kept and fixes:
                kept += new
                job = Script(survey, kept, self._diagnose(prover), cores)
        for fix in fixes if only else ():
            self.result.advice.append(Advice(fix.name, "it does not suit this script", fix.change))

    def _diagnose(self, prover: Prover) -> float:
        """Profiles the script with the edits so far. Returns the input's share of a step."""
        self.progress("finding where the time goes")
        steps = max(_DIAGNOSED_STEPS, prover.window().stop + 1)
        try:
            run, report = self.runner.diagnose(
                prover.base.files, steps, prover.limit_s(steps) + _REPORTING_S
            )
        except TrialError:  # the profiler needs memory, and the trials can do without it
            run, report = prover.base.check.run, {}
        else:
            prover.note_length(run, steps)
        window = steady(range(prover.window().start if report else 0, steps), run)
        prover.base.step_ms = run.step_ms(window)
        if not prover.speedups:
            self.result.baseline_ms = prover.base.step_ms
        self._findings = [each for each in report.get("findings", []) if each["saving_ms"]]
        return run.input_share(window)

    def _saving(self, fix: Candidate, job: Script) -> float:
        """The share of a step that the diagnosis expects the fix to save."""
        assert self._prover
        savings = [each["saving_ms"] for each in self._findings if fix.answers(each)]
        share = max(savings, default=0) / self._prover.base.step_ms
        # One rank's slow input is reported as a straggler.
        return float(min(share or (job.input_share if "input" in fix.findings else 0), 0.95))

    def _choose(
        self, fixes: list[Candidate], job: Script, forced: bool
    ) -> tuple[Candidate, list[Edit]] | None:
        """Compiling comes last while half the budget is left, as later trials would repeat it."""
        has_time = self.runner.seconds_left > self.runner.budget_s / 2
        for fix in sorted(fixes, key=lambda f: (f.compiles and has_time, -self._saving(f, job))):
            is_hopeful = fix.always and job.input_share < _INPUT_BOUND
            try:
                if (forced or is_hopeful or self._saving(fix, job)) and (new := fix.edits(job)):
                    return fix, new
            except NoEditError as error:
                fixes.remove(fix)
                self._outcomes[fix] = str(error)
                if not self._saving(fix, job):  # or else its finding gives the advice
                    self.result.advice.append(Advice(fix.name, str(error), fix.change))
        return None

    def _try(
        self, prover: Prover, trial: Trial, files: Files, compiles: bool, saving: float = 0
    ) -> None:
        self.result.trials.append(trial)
        path = self.folder / "trials" / f"{len(self.result.trials):02}-{trial.name}.patch"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(patches.diff(files, prover.base.files))
        trial.patch, step_ms, is_first = str(path), prover.base.step_ms, not prover.speedups
        try:
            prover.prove(trial, files, compiles)
        except TrialError as error:
            trial.reason = str(error)
        except BudgetError:
            trial.reason = "the budget ran out before the answer was clear"
            raise
        finally:
            trial.reason = trial.reason or "it was interrupted"
            trial.predicted_ms = (trial.before_ms or step_ms) * (1 - saving) if saving else None
            if is_first:
                self.result.baseline_ms = trial.before_ms or self.result.baseline_ms or step_ms
        self.on_trial(trial)

    def _finish(self, is_whole: bool) -> Tuning:
        result, prover = self.result, self._prover
        result.tuned_ms = result.baseline_ms
        if prover and prover.speedups and result.baseline_ms:
            overall = speed.combined(prover.speedups)
            result.speedup = overall.interval
            result.tuned_ms = result.baseline_ms / overall.estimate
            result.patch = str(self.folder / "tuned.patch")
            Path(result.patch).write_bytes(patches.diff(prover.base.files))
        unreached = "tune has no edit for it" if is_whole else "it was not tried"
        for finding in reversed(self._findings):
            reasons = [reason for fix, reason in self._outcomes.items() if fix.answers(finding)]
            if reason := min(reasons, default=unreached):
                fix, saving_ms = finding["fix"], finding["saving_ms"]
                result.advice.insert(0, Advice(finding["kind"], reason, fix, saving_ms))
        (self.folder / "tuning.json").write_bytes(msgspec.json.format(msgspec.json.encode(result)))
        return result
