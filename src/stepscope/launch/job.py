"""What the user asked `stepscope run` to do."""

import os
import re
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass, fields
from math import inf
from pathlib import Path
from typing import Literal

from stepscope.common.errors import UsageError
from stepscope.common.records.run_settings import STARTUP_VARIABLE, RunSettings, Tracker
from stepscope.common.text import printable, require_positive
from stepscope.live.devices import host

Profiler = Literal["torch", "nsys", "none"]
_FUNCTION = re.compile(r"[\w.-]+(?<!\.py):\w+(\.\w+)*")


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    program: list[str]  # SCRIPT ARGS, -m MODULE ARGS, or a command on PATH
    out: Path | None = None
    profiler: Profiler = "torch"
    steps: range | None = None  # the window, if the user chose one
    ranks: list[int] | None = None
    nproc: int | None = None
    report: bool = True
    stacks: bool = False
    memory_stacks: bool = False
    step_function: str | None = None
    capture_slowdowns: bool = True
    progress: bool = True
    hang_after: float | None = None
    end_on_hang: bool = False
    stop_after: int | None = None
    flops_per_step: float | None = None
    peak_flops: float | None = None
    log: Tracker | None = None

    def __post_init__(self) -> None:
        if self.program in ([], ["-m"]):
            raise UsageError("name the script to run, as in: stepscope run -- train.py ARGS")
        if self.hang_after is not None and not 1 <= self.hang_after < inf:
            raise UsageError(f"--hang-after takes seconds, 1 or more, not {self.hang_after:g}")
        require_positive("--flops-per-step", self.flops_per_step)
        require_positive("--peak-flops", self.peak_flops)
        if self.stacks and self.profiler != "torch":
            raise UsageError("--stacks needs --profiler torch")
        if self.step_function is not None and not _FUNCTION.fullmatch(self.step_function):
            raise UsageError(
                "--step-function takes MODULE:NAME, such as train:train_step for a function in "
                f"train.py, not {self.step_function!r}"
            )

    @property
    def window(self) -> range:
        return self.steps or range(10, 13)

    def command(self) -> list[str]:
        """What one rank executes."""
        first = self.program[0]
        if first == "-m":
            return [sys.executable, *self.program]
        if not first.endswith(".py") and shutil.which(first):
            return self.program
        if first.startswith("-") or not Path(first).exists():
            raise UsageError(f"{first}: no such script or command; options go before the --")
        return [sys.executable, *self.program]

    def check_ranks(self, world_size: int) -> None:
        if self.ranks and self.ranks[-1] >= world_size:
            raise UsageError(f"--ranks names rank {self.ranks[-1]}; the last is {world_size - 1}")

    def environment(self, folder: Path) -> dict[str, str]:
        """This process's environment, plus what makes every Python below it meter itself."""
        shared = {field.name for field in fields(RunSettings)} - {"out"}
        settings = RunSettings(
            out=str(folder),
            first_step=self.window.start,
            stop_step=self.window.stop,
            steps_given=self.steps is not None,
            started_ns=host.process_start_ns(),
            **{name: value for name, value in vars(self).items() if name in shared},
        )
        startup = str(Path(__file__).with_name("startup"))
        python_path = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
        paths = {"PYTHONPATH": python_path, STARTUP_VARIABLE: startup}
        return {**os.environ, **settings.as_environment(), **paths}


def say(message: str) -> None:
    """Standard output belongs to the script and the report."""
    with suppress(OSError):  # as when its reader has gone
        print(f"stepscope: {printable(message)}", file=sys.stderr, flush=True)
