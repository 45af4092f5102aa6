"""Logs to W&B without moving its step, behind which it would drop the script's own values."""

import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_MOST_ROWS = 10_000


class WandbRows:
    """The figures join the script's next row. If it logs none, they get rows as the run ends."""

    def __init__(self, log: Callable[..., object]) -> None:
        self._log = log
        self._run: Any = None
        self._first_step = 0
        self._rows: deque[dict[str, float]] = deque(maxlen=_MOST_ROWS)

    def __call__(self, figures: dict[str, float]) -> None:
        self._log(figures, commit=False)
        with suppress(KeyError, AttributeError):  # these names of W&B's are private
            wandb = sys.modules["wandb"]
            if (run := getattr(self._log, "__self__", wandb.run)) is not self._run:
                self._run, self._first_step = run, run._local_step
                self._rows.clear()
                hooks = wandb.sdk.wandb_run
                run._teardown_hooks.append(hooks.TeardownHook(self._end, hooks.TeardownStage.EARLY))
            self._rows.append(figures)

    def _end(self) -> None:
        if self._run._local_step <= self._first_step + 1:  # at most a row of final results
            while self._rows:
                self._run.log(self._rows.popleft())
