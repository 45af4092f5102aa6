"""Meters a script that has no Meter, from what the other hooks tell it.

A step runs from the end of one update of the weights to the end of the next, unless
`--step-function` names the call that is a step. A step leaves none of this in the CPU's caches,
so each call on the usual path costs microseconds: `benchmarks/run_overhead.py` holds their sum.
"""

import os
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from multiprocessing.util import Finalize
from threading import get_ident
from types import ModuleType
from typing import TYPE_CHECKING

from stepscope.common.errors import StepscopeError
from stepscope.common.records.run_settings import RunSettings
from stepscope.launch import sightings
from stepscope.launch.hooks.boundaries import BATCH, FORWARD, Iterations, Jobs, OptimizerCycles
from stepscope.launch.hooks.loaders import Loaders, loading_on_a_thread
from stepscope.launch.hooks.observer_guard import ObserverGuard
from stepscope.live import stderr

if TYPE_CHECKING:
    from stepscope.launch.hooks.models import Models
    from stepscope.live.meter.recorder import Recorder

EVALUATION = "evaluation"


def say(message: str) -> None:
    stderr.say(f"stepscope: {message}")


class AutoMeter:
    def __init__(self) -> None:
        self._run = RunSettings.from_environment()  # None once retired
        self.follows_optimizers = not (self._run and self._run.step_function)
        self.forget()

    def forget(self) -> None:
        """Starts afresh, as a forked process must: its parent's log is not its own."""
        self.recorder: Recorder | None = None
        self.loaders = Loaders()
        self.iterations = Iterations()
        self.models: Models | None = None  # from the first update on
        self.knows_amounts = False  # from a loader or a trainer, which beats the model's inputs
        self.steps = 0
        self._thread = None if self.follows_optimizers else get_ident()
        self._cycles, self._jobs = OptimizerCycles(), Jobs()
        self._guard = ObserverGuard()
        self._nodes: int | None = None  # how many autograd had made by the last update
        self._updating = 0  # how many optimizers' steps are running, one inside the other
        self._stepped_in_backward = False
        self._waiting = False  # for a loader, or for a chore
        self._evaluating = False
        self._until_training_mode = False  # the evaluation has shown no loader

    def expect_training(self) -> None:
        """This thread has made an optimizer, or calls the step function."""
        if not self.recorder:
            self._thread = get_ident()

    def follow_calls(self) -> bool:
        """A trainer offers to say what a step is. Returns whether nothing else does."""
        if self._run and not self._run.step_function and self._thread is None:
            self.follows_optimizers = False
        return bool(self._run and not (self._run.step_function or self.follows_optimizers))

    def retire(self) -> None:
        """The script made its own Meter, which knows its steps better."""
        self._run = None
        self._discard()
        if self.models:
            self.models.remove()

    def note_step_in_backward(self) -> None:
        """Autograd would undo the start of a profiler there, so the next batch ends the step."""
        self._stepped_in_backward = self.follows_optimizers

    def note_eval_mode(self, module: object, was_training: bool) -> None:
        self.loaders.note_eval_mode(module, was_training)
        models = self.models
        if not (models and self.recorder and was_training and models.is_trained(module)):
            return
        if self.is_free() and not self._updating and models.evaluates_rarely():
            has_begun = self._evaluating
            self._set_evaluating(True)
            self._until_training_mode = not has_begun

    def note_training_mode(self, module: object) -> None:
        models = self.models
        if self._until_training_mode and models and models.is_trained(module) and self.is_free():
            self._set_evaluating(False)

    def add_batch(self, batch: object) -> None:
        if self.recorder:
            self.recorder.add(batch)
            if self.follows_optimizers and not self.knows_amounts:
                self.knows_amounts = bool(self._record.extents)

    def enter_optimizer(self, optimizer: object) -> None:
        if not self.follows_optimizers:
            return
        if self._jobs.last() is not optimizer and not self._updating and self.is_free():
            self._meet(optimizer)
        if not self.recorder and self._run and not (self._updating or self._waiting):
            self._thread = get_ident()
            self._start(step_0_is_whole=False)
        if self._thread == get_ident():
            self._updating += 1

    def _meet(self, optimizer: object) -> None:
        """It may be new, and begin another job or take the place of all before it."""
        if self._jobs.begins_another(optimizer, self.steps):
            run, jobs = RunSettings.from_environment(), self._jobs
            say("a new model is being trained, so another run begins")
            self._close()
            self.forget()
            self._run, self._jobs = run, jobs
        elif self._jobs.has_one_optimizer and self._jobs.last() is optimizer:
            self._cycles = OptimizerCycles()

    def leave_optimizer(self, stepped: object | None, count_nodes: Callable[[], int]) -> None:
        """`stepped` is the optimizer, or None if it raised. The nodes are those of autograd."""
        if self._thread != get_ident() or not self.follows_optimizers:
            return
        self._updating -= 1
        if self._updating or stepped is None or not self.recorder:
            return  # of optimizers that wrap others, only the outermost counts
        if self._waiting:  # an evaluation may fit a probe, and a dataset may optimise its samples
            return
        self._record.updates += 1
        if self.models and self.models.calls:
            self.models.end_rollout()
        elif not self.models:
            from stepscope.launch.hooks.models import Models

            self.models = Models()
            with self.recorder.log.guarding():
                self.models.watch()
        if not self._cycles.ends_step(id(stepped)):
            if self.steps == 1 and self._cycles.in_first:  # this was the end of step 0
                self._record.updates = 0
                if observer := self.recorder.observer:
                    observer.tally.work.clear()
            return
        if self.iterations.learning:
            if (nodes := count_nodes()) != self._nodes:
                self.iterations.note(FORWARD)
            self._nodes = nodes
            if self.iterations.learn(time.perf_counter(), self.loaders.has_evaluated):
                self._start_over()
        if self.iterations.sign is None or self.iterations.ends_step():
            self._next_step()

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Around code that steps an optimizer only to have it create its state."""
        self._updating += 1
        try:
            yield
        finally:
            self._updating -= 1

    def note_sign(self, sign: Hashable) -> None:
        """Something happened with which a step may begin: see `Iterations`."""
        if self.is_free() and not self._updating and self.iterations.note(sign):
            self._next_step()

    def begin_call(self) -> bool:
        """Whether this call of the step function is a step. If so, end it with `end_call`."""
        self.expect_training()
        if self._run and not self.recorder:
            self._start(step_0_is_whole=True)
        if not self.recorder or self.recorder.in_body or not self.is_free():
            return False
        self.loaders.end_step(self._evaluating)
        self._set_evaluating(False)
        self.recorder.begin_step()
        return True

    def end_call(self, failed: bool) -> None:
        if self.recorder:
            self.recorder.end_step(failure=failed)
            self.steps += 1

    def fetch(
        self,
        loader: object,
        call: Callable[[object], object],
        source: object,
        is_batch: bool,
        with_gradients: bool,
    ) -> tuple[object, bool]:
        """Times `call(source)`. Returns its result, and whether training waited for it."""
        is_training_thread = self._thread == get_ident()
        if not is_training_thread and self._thread and self._run and is_batch:
            with loading_on_a_thread(self._awaiting_a_thread):
                return call(source), False
        if self._waiting or not is_training_thread or self._run is None:
            return call(source), False
        evaluates = self._judge_loader(loader, is_batch, with_gradients)
        if not (recorder := self.recorder):
            return call(source), False
        self._waiting = True
        recorder.begin_wait()  # which a pause ignores
        is_counting = recorder.observer or self._guard.stand_in
        observer = self._guard.leave_the_model(recorder) if is_counting else None
        try:
            return call(source), not evaluates
        finally:
            if observer:
                observer.attach()
            recorder.end_wait()
            self._waiting = False

    @contextmanager
    def _awaiting_a_thread(self) -> Iterator[None]:
        recorder = self.recorder
        if not (recorder and self.is_free()) or self._updating:
            yield
            return
        self._waiting = True
        recorder.begin_wait()
        try:
            yield
        finally:
            recorder.end_wait()
            self._waiting = False

    @contextmanager
    def paused(self, name: str) -> Iterator[None]:
        """Around a trainer's chore, such as saving a checkpoint."""
        if not self.is_free():
            yield
            return
        self._waiting = True
        try:
            self._set_evaluating(False)
            with self.recorder.paused(name) if self.recorder else nullcontext():
                yield
        finally:
            self._waiting = False

    def _judge_loader(self, loader: object, is_batch: bool, with_gradients: bool) -> bool:
        """Ends the step or the pause that this call into it ends. Says whether it evaluates."""
        if self._stepped_in_backward:
            self._next_step()
        # A step function may generate or evaluate, so the first loader, and any inside it, are its.
        may_evaluate = self.follows_optimizers or (
            self.steps > 0 and not (self.recorder and self.recorder.in_body)
        )
        evaluates = may_evaluate and self.loaders.is_for_evaluation(loader, with_gradients)
        if is_batch and not evaluates and self.follows_optimizers:
            if self.models and self.models.calls:
                self.models.end_rollout()
            if self.iterations.learning or self.iterations.sign == BATCH:
                self.note_sign(BATCH)
            if self._cycles.batch_ends_step() and self.iterations.ends_step():
                self._next_step()
        if not self.recorder and not evaluates:
            self._start(step_0_is_whole=True)
        if self.recorder:
            if evaluates or self._evaluating:
                self._set_evaluating(evaluates)
            self.loaders.note(loader, with_gradients, evaluates)
        return evaluates

    def is_free(self) -> bool:
        """Whether this is the training thread, outside loaders and chores."""
        return self._run is not None and not self._waiting and self._thread == get_ident()

    def _set_evaluating(self, evaluating: bool) -> None:
        if self.recorder and evaluating and not self._evaluating:
            self.recorder.begin_pause(EVALUATION)
        elif self.recorder and self._evaluating and not evaluating:
            self.recorder.end_pause()
        self._evaluating, self._until_training_mode = evaluating, False

    def _start(self, *, step_0_is_whole: bool) -> None:
        # Imported late, because the import of these may be what imports torch.
        from stepscope.live import ranks
        from stepscope.live.meter.options import Options
        from stepscope.live.meter.recorder import Recorder

        run, first = self._run, self.steps
        assert run
        least = first if step_0_is_whole else first + 1
        if run.first_step < least and run.profiler != "none":
            say(f"the start of step {first} is unknown, so the capture begins at {least}")
            stop = max(least + 1, run.stop_step)
            run = self._run = replace(run, first_step=least, stop_step=stop)
        self._rank = ranks.current_rank() or 0  # by the end, the process group may be gone
        # A recorder counts the window from its own first step.
        own = replace(run, first_step=run.first_step - first, stop_step=run.stop_step - first)
        try:
            self.recorder = Recorder(Options(log=False, first_step=first, run=own))
        except StepscopeError as error:
            say(f"not metering: {error}")
            self._run = None
            return
        if self.follows_optimizers:
            self._record = self.recorder.begin_step()
        Finalize(None, self._close, exitpriority=0)  # unlike atexit, also in a forked trainer

    def _start_over(self) -> None:
        """The steps so far were only the updates of step 0, and step 1 has begun."""
        if not self._rank:
            begins = self.iterations.sign if self.iterations.sign in (BATCH, FORWARD) else "rollout"
            updates = self.iterations.updates_a_step
            say(f"the optimizer steps {updates} times for each {begins}: those are one step")
        self._discard()
        self.steps = 1
        self._start(step_0_is_whole=False)

    def _discard(self) -> None:
        recorder, self.recorder, self._evaluating = self.recorder, None, False
        if recorder:
            self._guard.stop_counting(recorder, recorder.discard)

    def _next_step(self) -> None:
        if not (recorder := self.recorder):
            return
        # If no training batch ended the pause, it swallowed the step's work: leave the step out.
        swallowed = self._evaluating
        self.loaders.end_step(swallowed)
        if swallowed:
            self._set_evaluating(False)
        if recorder.observer or self._guard.stand_in:
            self._guard.stop_counting(recorder, partial(recorder.end_step, swallowed))
        else:
            recorder.end_step(swallowed)
        self.steps += 1
        self._stepped_in_backward = False
        self._record = recorder.begin_step()

    def _close(self) -> None:
        run, recorder = self._run, self.recorder
        if not run or not recorder:
            return
        self._set_evaluating(False)
        self._run = self.recorder = None
        self._guard.stop_counting(recorder, recorder.close)
        if self.models:
            self.models.remove()
        if run.first_step <= self.steps < run.stop_step:
            sightings.note_unfinished(run, self._rank, self.steps)


meter = AutoMeter()
os.register_at_fork(after_in_child=meter.forget)


def give_way_to(meter_module: ModuleType) -> None:
    meter_module.on_created.append(meter.retire)
