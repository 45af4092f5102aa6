"""`Meter`, the one object that a training loop holds."""

import io
import os
import pickle
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from multiprocessing.util import Finalize
from typing import Any, Generic, Literal, Protocol, Self, TypeVar

from stepscope.common.errors import UsageError
from stepscope.common.records.run_settings import RunSettings
from stepscope.live.log import loaders
from stepscope.live.meter.aggregator import Figures, Totals
from stepscope.live.meter.amounts import is_tensor
from stepscope.live.meter.options import Flops, Options
from stepscope.live.meter.recorder import Recorder

# Called just before an enabled Meter is set up. `stepscope run` then stops its own Recorder.
on_created: list[Callable[[], None]] = []
Batch = TypeVar("Batch")
_NO_CAPTURES: dict[str, Any] = {"profile_steps": None, "capture_slowdowns": False}


class Step(Protocol):
    """What `with meter.step() as step` gives."""

    def add(
        self,
        batch: object = None,
        *,
        samples: Any = None,
        tokens: Any = None,
        amounts: Mapping[str, Any] | None = None,
    ) -> None:
        """Adds a further batch, or further counts, to this step."""
        return

    def wait_for(self, outputs: object) -> None:
        """Under JAX, the step ends when these arrays are ready. The call does not wait."""
        return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: object, /) -> None:
        return


class _NoStep(Step):
    """A disabled meter's step, whose methods do nothing."""


_NO_STEP = _NoStep()


class Meter:
    """Measures step time, throughput and MFU from the steps that really run.

    Args:
        folder: Where each rank appends its log and writes its traces.
        log: Gets a flat dict every `log_every` steps: a function such as `wandb.log`, or a
            TensorBoard writer. By default rank 0 prints a line; False for nothing.
        log_every: Steps between reports.
        warmup: First steps of this process, which are left out of the timing.
        flops: The model's FLOPs a step on this rank: "auto" to count them, a number, a function
            of each batch, or False.
        peak_flops: One device's FLOP/s. By default it comes from the table of devices.
        sum_over: The data-parallel process group or 1-D mesh, or True for all ranks. `log` then
            gets rates summed over it, at the cost of one collective a report.
        first_step: The first step's number, for a resumed run.
        profile_steps: Steps to capture, with torch's or JAX's profiler, or under nsys.
        profile_ranks: The ranks that capture. By default, all.
        profile_stacks: Record Python stacks in those steps.
        capture_slowdowns: Capture a few steps, with stacks, when steps become clearly slower.
        hang_after: Seconds without progress after which the rank saves its stacks in `folder`.
            By default it is learnt from the steps; False for no watchdog.
        enabled: False turns every method into a no-op.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        log: Any = None,
        log_every: int = Options.log_every,
        warmup: int = Options.warmup,
        flops: Flops = "auto",
        peak_flops: float | None = None,
        sum_over: Any = None,
        first_step: int = 0,
        profile_steps: range | None = None,
        profile_ranks: Collection[int] | None = None,
        profile_stacks: bool = False,
        capture_slowdowns: bool = False,
        hang_after: float | Literal[False] | None = None,
        enabled: bool = True,
    ) -> None:
        self._recorder: Recorder | None = None
        self._options: Options | None = None
        if not enabled:
            return
        self._options = Options(
            folder=folder,
            log=log,
            log_every=log_every,
            warmup=warmup,
            flops=flops,
            peak_flops=peak_flops,
            sum_over=sum_over,
            first_step=first_step,
            profile_steps=profile_steps,
            profile_ranks=profile_ranks,
            profile_stacks=profile_stacks,
            capture_slowdowns=capture_slowdowns,
            hang_after=hang_after,
            run=RunSettings.from_environment(),
        )
        self._start(self._options)

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on from the next step, as a new attempt, with the options that pickle."""
        if self._options is None:
            return {"enabled": False}
        options = {name: value for name, value in vars(self._options).items() if name != "run"}
        for name, stand_in in (("log", False), ("flops", False), ("sum_over", None)):
            options[name] = options[name] if _pickles(options[name]) else stand_in
        if self._recorder:
            options["first_step"] = self._recorder.next_number
        folder = options["folder"]
        return options | {"folder": folder and os.fspath(folder)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._recorder = None
        self._options = None
        if released := state.get("_recorder"):  # as release 0.1.0 pickled it
            state = vars(released._options)
            state |= {"first_step": state["first_step"] + released._steps}
        if "folder" in state:
            if state["folder"] is None:  # only `stepscope run` gave its captures a folder
                state |= _NO_CAPTURES
            state["run"] = RunSettings.from_environment()
            self._options = Options(**state)

    def _start(self, options: Options) -> Recorder:
        for listener in list(on_created):
            listener()
        self._recorder = Recorder(options)
        Finalize(self, self._recorder.close)  # when it is dropped
        return self._recorder

    def _ensure_recorder(self) -> Recorder | None:
        """A copy makes its own only when it is used: reading a checkpoint writes nothing."""
        if self._recorder is None and self._options:
            try:
                self._start(self._options)
            except UsageError as error:  # a checkpoint may be resumed on another machine
                recorder = self._start(replace(self._options, folder=None, **_NO_CAPTURES))
                recorder.warn("log_not_written", str(error))
        return self._recorder

    def step(
        self,
        batch: object = None,
        *,
        samples: Any = None,
        tokens: Any = None,
        amounts: Mapping[str, Any] | None = None,
    ) -> Step:
        """Use as `with meter.step(batch):` around one optimizer step.

        Samples, tokens and bytes come from the batch's shapes, unless they are given. A count may
        be a tensor on the device: it is read later.
        """
        recorder = self._recorder or self._ensure_recorder()
        if recorder is None:
            return _NO_STEP
        recorder.begin_step()
        try:
            recorder.add(batch, samples=samples, tokens=tokens, amounts=amounts)
        except BaseException:
            recorder.end_step(failure=True)  # the `with` block that would end it never starts
            raise
        return recorder

    def batches(self, loader: Iterable[Batch]) -> "Batches[Batch]":
        """`loader`, with the wait for each batch timed. It never reads ahead."""
        return Batches(loader, self._ensure_recorder)

    @contextmanager
    def paused(self, name: str = "pause") -> Iterator[None]:
        """Leaves a block, such as evaluation, out of the step time, and reports it by name."""
        if not isinstance(name, str):
            raise UsageError(f'paused takes a name, such as "eval", not {name!r}')
        recorder = self._ensure_recorder()
        with recorder.paused(name) if recorder else nullcontext():
            yield

    def summary(self) -> Figures:
        """This rank's figures over all timed steps so far. What is not known is None."""
        if self._recorder is None:
            return {"steps": 0, **Totals().figures(None)}
        return self._recorder.summary()

    def close(self) -> None:
        """Writes the last steps now, rather than when the meter is dropped or the process ends."""
        if self._recorder:
            self._recorder.close()


class _TrialPickler(pickle.Pickler):
    """`log=self.log` leads to the trainer, and so to its weights and back to its Meter."""

    def persistent_id(self, value: object) -> str | None:
        return "left out" if isinstance(value, Meter) or is_tensor(value) else None


def _pickles(value: object) -> bool:
    try:
        _TrialPickler(io.BytesIO()).dump(value)
    except Exception:  # noqa: BLE001 (each type refuses in its own way)
        return False
    return True


class Batches(Generic[Batch]):
    """Loops as often as its loader can, and has its length. `next` keeps a place of its own."""

    def __init__(self, loader: Iterable[Batch], recorder: Callable[[], Recorder | None]) -> None:
        self._loader = loader
        self._recorder = recorder
        self._iterator: Iterator[Batch] | None = None

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Batch:
        if self._iterator is None:
            self._iterator = iter(self)
        return next(self._iterator)

    def __iter__(self) -> Iterator[Batch]:
        recorder = self._recorder()
        return _TimedIterator(self._loader, recorder) if recorder else iter(self._loader)


class _TimedIterator(Generic[Batch]):
    def __init__(self, loader: Iterable[Batch], recorder: Recorder) -> None:
        self._recorder = recorder
        self._left = -1
        if recorder.has_window and isinstance(loader, Sized):
            # A trace cannot take back a step that the loader's end seemed to begin.
            with suppress(TypeError, NotImplementedError):  # a DataLoader over a stream
                self._left = len(loader)
        # A DataLoader draws a random number here, so this cannot be put off. It also starts its
        # workers, which is a wait for input unless the script is still setting up.
        recorder.begin_wait(starts_step=recorder.has_begun)
        try:
            self._iterator = iter(loader)
        finally:
            recorder.end_wait()
        loaders.note_start(loader, self._iterator)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        recorder = self._recorder
        recorder.begin_wait(self._left != 0)
        self._left -= 1
        exhausted = False
        try:
            return next(self._iterator)
        except StopIteration:
            exhausted = True
            raise
        finally:
            recorder.end_wait(exhausted)
