"""The meter as a callback of the Hugging Face Trainer."""

import sys
from collections.abc import Iterator
from itertools import count
from traceback import walk_stack
from typing import Any

from transformers import Trainer, TrainerCallback

from stepscope.common.errors import UsageError
from stepscope.live.meter.recorder import Recorder
from stepscope.live.trainers import TrainerMeter

_NO_MORE = object()


class TransformersCallback(TrainerMeter, TrainerCallback):
    """`Trainer(..., callbacks=[TransformersCallback("runs/a")])`, with any of `Meter`'s options."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if recorder := self._start(state.global_step):
            self._watch(_calling_trainer(), recorder)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._recorder:
            self._recorder.end_step()
        self._pause_for(_next_chore(control))

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._pause_for(_next_chore(control))

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._pause:  # it lasts until the next batch: there may be more sets to evaluate on
            self._pause_for(_next_chore(control) or self._pause)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._pause_for(None)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()

    def _watch(self, trainer: Trainer, recorder: Recorder) -> None:
        """Callbacks see no batch and no exception, and a hook on the model would be compiled."""
        fetch, train = trainer.get_batch_samples, trainer.training_step

        def get_batch_samples(epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
            """Only the loader is input: the ranks go on to add up their counts of labels."""
            self._pause_for(None)
            fetched = fetch(_timed(epoch_iterator, recorder), *args, **kwargs)
            batches = fetched[0]
            if batches and not recorder.in_body:
                recorder.begin_step()
            for batch in batches:
                recorder.add(batch)
            return fetched

        def training_step(*args: Any, **kwargs: Any) -> Any:
            try:
                return train(*args, **kwargs)
            except BaseException:
                recorder.end_step(failure=True)
                raise

        self._wrap(trainer, "get_batch_samples", get_batch_samples)
        self._wrap(trainer, "training_step", training_step)


def _timed(batches: Iterator[Any], recorder: Recorder) -> Iterator[Any]:
    for number in count():
        recorder.begin_wait()
        batch = next(batches, _NO_MORE)
        recorder.end_wait(exhausted=batch is _NO_MORE and not number)
        if batch is _NO_MORE:
            return
        yield batch


def _next_chore(control: Any) -> str | None:
    return "eval" if control.should_evaluate else "save" if control.should_save else None


def _calling_trainer() -> Trainer:
    """The Trainer does not hand itself to its callbacks."""
    for frame, _ in walk_stack(sys._getframe(1)):
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer
    raise UsageError("TransformersCallback works only in a transformers.Trainer; else use Meter")
