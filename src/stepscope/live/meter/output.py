"""Where a meter's figures go: the terminal, the user's logger, or the script's tracker."""

import inspect
import json
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from stepscope.common.background import patiently
from stepscope.common.errors import UsageError
from stepscope.common.metrics import in_words
from stepscope.common.records.run_settings import NOTES, Tracker
from stepscope.common.text import amount, format_ms, printable
from stepscope.live import heap, stderr
from stepscope.live.log.attempt import AttemptLog

PREFIX = "perf/"
_MOST_REGIONS = 4  # in a printed line
_MOST_ROWS = 10_000
ADDRESS = Path(NOTES, "tracker.json")  # from which `run` finds it again when the script has ended
_MOST_SEARCHES = 5
_WRITERS = (("torch.utils.tensorboard", "SummaryWriter"), ("tensorboardX", "SummaryWriter"))
_Found = tuple[object, dict[str, Any]] | None  # what `log=` takes, and the address
Known = dict[str, float]
Logger = Callable[[Known, int], None]


def logger_for(log: Any) -> Logger | None:
    """Adapts whatever `log=` was given to a function of the figures and the step count."""
    if log is None or log is False:
        return print_line if log is None else None
    if hasattr(log, "add_scalar"):

        def write_scalars(figures: Known, step: int) -> None:
            for name, value in figures.items():
                log.add_scalar(PREFIX + name, value, step)

        return write_scalars
    if not callable(log):
        raise UsageError(
            f"log takes a function of a dict, a TensorBoard writer or False, not {log!r}"
        )
    parameters = _parameters(log)
    if "commit" in parameters:
        log, parameters = WandbRows(log), []

    def call(figures: Known, step: int) -> None:
        named = {PREFIX + name: value for name, value in figures.items()}
        # MLflow files everything under step 0 unless told.
        log(named, **({"step": step} if "step" in parameters else {}))

    return call


def _parameters(log: Callable[..., object]) -> list[str]:
    """The names of those after the first."""
    try:
        return list(inspect.signature(log).parameters)[1:]
    except ValueError:  # a built-in with no signature
        return []


def print_line(figures: Known, step: int) -> None:
    stderr.say(format_line(figures, step))


def format_line(figures: Known, step: int) -> str:
    if "step_time_ms" not in figures:
        return f"step {step:,} | no timed step since the last line"
    time_ms = figures["step_time_ms"]
    parts = [f"step {step:,}", f"{format_ms(time_ms)}/step"]
    for key, value in figures.items():
        if key.endswith("_per_s") and key not in ("bytes_per_s", "hardware_flops_per_s"):
            name = "FLOP" if key == "model_flops_per_s" else printable(key.removesuffix("_per_s"))
            parts.append(f"{amount(value).replace(' ', '')} {name}/s")
    if figures.get("padding_fraction", 0) > 0.01:
        parts.append(f"padding {figures['padding_fraction']:.0%}")
    if "mfu" in figures:
        parts.append(f"MFU {100 * figures['mfu']:.3g}%")
        if figures.get("hfu", 0) > 1.005 * figures["mfu"]:
            parts.append(f"HFU {100 * figures['hfu']:.3g}%")
    outermost = (key for key in figures if key.startswith("region_") and "/" not in key)
    longest = sorted(outermost, key=lambda key: -figures[key])[:_MOST_REGIONS]
    regions = ((key, key.removeprefix("region_").removesuffix("_ms")) for key in longest)
    parts += in_words(figures, time_ms, but=["peak_memory_bytes"])
    parts += [
        f"{name} {figures[key] / time_ms:.0%}"
        for key, name in regions
        if figures[key] > 0.01 * time_ms > 0
    ]
    if "peak_memory_bytes" in figures:
        parts.append(f"peak {figures['peak_memory_bytes'] / 2**30:.2f} GiB")
    return " | ".join(parts)


class WandbRows:
    """Logs to W&B without moving its step, behind which it would drop the script's own values.

    The figures join the script's next row. If it logs none, they get rows as the run ends.
    """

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


class ScriptsTracker:
    """The logger of `run --log`. It starts no tracker, and its failures never reach the script."""

    def __init__(self, name: Tracker, log: AttemptLog) -> None:
        self._name, self._log, self._searches = name, log, 0
        self._logger: Logger | None = None

    def __call__(self, figures: Known, step: int) -> None:
        try:
            if self._logger is None and self._searches < _MOST_SEARCHES:
                self._search()
            if self._logger:
                self._logger(figures, step)
        except Exception as error:  # noqa: BLE001 (each tracker has errors of its own)
            self._log.warn("log_failed", f"--log could not record the figures: {error!r}")

    def _search(self) -> None:
        self._searches += 1
        find = {"wandb": _wandb, "tensorboard": _tensorboard, "mlflow": _mlflow}[self._name]
        if found := find():
            self._logger = logger_for(found[0])
            address = {"tracker": self._name, **found[1]}
            patiently(partial(_write, self._log.folders[0] / ADDRESS, address), 1)
        elif self._searches == _MOST_SEARCHES:
            self._log.warn("no_tracker", f"--log: the script has started no {self._name} run")


def _write(path: Path, address: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.touch(0o600)  # a server's address may hold a password
    path.write_text(json.dumps(address))


def _wandb() -> _Found:
    if (run := getattr(sys.modules.get("wandb"), "run", None)) is None or run.disabled:
        return None
    mode = "offline" if run.offline else "online"
    init = {"id": run.id, "project": run.project, "entity": run.entity or None, "mode": mode}
    return run.log, init | {"dir": run.settings.root_dir}


def _tensorboard() -> _Found:
    writers = [each for found in heap.instances(*_WRITERS) for each in found if each.file_writer]
    if not writers:
        return None
    folder = writers[0].file_writer.get_logdir()
    return writers[0], {"dir": folder if "://" in folder else str(Path(folder).absolute())}


def _mlflow() -> _Found:
    mlflow = sys.modules.get("mlflow")
    if mlflow is None or (run := mlflow.active_run()) is None:
        return None
    log = partial(mlflow.log_metrics, run_id=run.info.run_id, synchronous=False)
    return log, {"uri": mlflow.get_tracking_uri(), "id": run.info.run_id}
