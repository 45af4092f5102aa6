"""What a job's processes note of how far they got, and what `run` tells from that."""

import json
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType

from stepscope.common.background import patiently
from stepscope.common.records.run_settings import NOTES, RunSettings

OPTIMIZER = "optimizer"
UNFINISHED = ".unfinished_rank_"
_METER = "stepscope.live.meter.meter"
MODULES = ("torch", "jax", "keras", _METER)  # whose import is noted
_NAME_IT = "give --step-function MODULE:NAME, or use stepscope.Meter"


@cache
def note(what: str) -> None:
    def touch(folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        (folder / what).touch()

    if (run := RunSettings.from_environment()) and os.environ.get("RANK", "0") in ("0", "-1"):
        with suppress(OSError):
            patiently(lambda: touch(Path(run.out, NOTES)), 1)


def note_import(module: ModuleType) -> None:
    note(module.__name__)


def note_unfinished(run: RunSettings, rank: int, step: int) -> None:
    """Notes a step that the script never ran, for a file that nsys has yet to write.

    Hooks open the next step's range as soon as an optimizer has stepped. If the script ends there,
    within the window, that range covers its shutdown and would be read as a step.
    """
    text = json.dumps([rank, step, step == run.first_step])
    with suppress(OSError):
        patiently(lambda: Path(run.out, f"{UNFINISHED}{rank}").write_text(text))


def needs_a_step_function(folder: Path) -> bool:
    """Whether the job runs a framework in which nothing shows a step."""
    seen = _seen(folder)
    return "jax" in seen and not seen & {"torch", "keras", _METER}


def why_no_step(folder: Path, step_function: str | None) -> str:
    seen = _seen(folder)
    if step_function:
        return f"A step is a call of {step_function}, which must be set at its module's top level"
    if _METER in seen:
        return "The script imported stepscope.Meter, but no `with meter.step()` ran to its end"
    if OPTIMIZER in seen:
        return "The script made an optimizer, but ended before that finished a step"
    if "keras" in seen:
        return f"The script imported Keras, but did not call fit(): {_NAME_IT}"
    if "torch" in seen:
        return f"A step ends when a torch.optim optimizer steps, and none was made: {_NAME_IT}"
    if "jax" in seen:
        return f"Nothing shows where a step of JAX ends: {_NAME_IT}"
    return (
        "No Python that stepscope reached imported torch or JAX. If the training runs in a "
        "container, on another machine or with a cleared environment, put `stepscope run` there; "
        f"for another framework, {_NAME_IT}"
    )


def _seen(folder: Path) -> set[str]:
    return {path.name for path in (folder / NOTES).glob("*")}
