"""A meter's options, checked at once and merged with those of `stepscope run`."""

import os
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, Self

from stepscope.common.background import StalledError, patiently
from stepscope.common.errors import UsageError
from stepscope.common.records.run_settings import RunSettings
from stepscope.live import ranks
from stepscope.live.nsys_ranges import under_nsys

Flops = Literal["auto", False] | float | Callable[[Any], Any]


@dataclass(frozen=True, kw_only=True)
class Options:
    """`Meter` documents these."""

    folder: str | os.PathLike[str] | None = None
    log: Any = None
    log_every: int = 50
    warmup: int = 3
    flops: Flops = "auto"
    peak_flops: float | None = None
    sum_over: Any = None
    first_step: int = 0
    profile_steps: range | None = None
    profile_ranks: Collection[int] | None = None
    profile_stacks: bool = False
    capture_slowdowns: bool = False
    hang_after: float | Literal[False] | None = None
    run: RunSettings | None = None

    def __post_init__(self) -> None:
        for name, least in (("log_every", 1), ("warmup", 0), ("first_step", 0)):
            value = getattr(self, name)
            whole = isinstance(value, Integral) and int(value) >= least
            self._require(name, whole, f"a whole number from {least} up")
        flops, peak = self.flops, self.peak_flops
        fits = flops is False or callable(flops) or _is_positive(flops) or flops == "auto"
        self._require("flops", fits, '"auto", FLOPs a step, a function of the batch, or False')
        self._require("peak_flops", peak is None or _is_positive(peak), "FLOP/s, such as 989e12")
        fits = self.hang_after is None or self.hang_after is False or _is_positive(self.hang_after)
        self._require("hang_after", fits, "seconds, or False")
        folder, group = self.folder, self.sum_over
        self._require("folder", isinstance(folder, str | os.PathLike | None), "a path")
        fits = isinstance(group, bool | None) or callable(getattr(group, "size", None))
        self._require("sum_over", fits, "True, a process group or a 1-D device mesh")
        self._check_window()
        if folder is not None:  # the script may change its directory later
            path = Path(folder).expanduser().absolute()
            with suppress(StalledError):
                path = patiently(path.resolve, 1)
            object.__setattr__(self, "folder", path)

    def _check_window(self) -> None:
        steps, chosen = self.profile_steps, self.profile_ranks
        fits = isinstance(chosen, Collection) and all(isinstance(rank, int) for rank in chosen)
        self._require("profile_ranks", chosen is None or fits, "a list of ranks, such as [0]")
        if self.capture_slowdowns and not self.folders:
            raise UsageError('capture_slowdowns needs a folder for traces: Meter("runs/a", ...)')
        if steps is None:
            return
        fits = isinstance(steps, range) and steps.step == 1 and 0 <= steps.start < steps.stop
        self._require("profile_steps", fits, "consecutive steps, such as range(10, 13)")
        if self.folder is None and self.run is None and not under_nsys():
            raise UsageError('profile_steps needs a folder for the trace: Meter("runs/a", ...)')

    def _require(self, name: str, fits: bool, what: str) -> None:
        if not fits:
            raise UsageError(f"{name} takes {what}, not {getattr(self, name)!r}")

    def under_run(self) -> Self:
        """The launcher's window replaces the script's, and counts from this process's start."""
        run = self.run
        if run is None:
            return self
        steps = range(self.first_step + run.first_step, self.first_step + run.stop_step)
        window = None if run.profiler == "none" else steps
        return replace(
            self,
            flops=run.flops_per_step or self.flops,
            peak_flops=run.peak_flops or self.peak_flops,
            profile_steps=window,
            profile_ranks=run.ranks,
            profile_stacks=self.profile_stacks or run.stacks or run.memory_stacks,
            capture_slowdowns=self.capture_slowdowns
            or (run.capture_slowdowns and run.profiler == "torch"),
        )

    def group(self) -> Any:
        """Returns the process group that `sum_over` names, if there is anybody to sum with."""
        named = self.sum_over
        if named is None or named is False or not ranks.has_process_group():
            return None
        if named is True:
            return sys.modules["torch.distributed"].group.WORLD
        return named.get_group() if hasattr(named, "get_group") else named

    def replicas(self) -> int:
        """Returns how many ranks work on the same batch."""
        size, group = ranks.world_size(), self.group()
        return max(1, size // group.size()) if size and group else 1

    @property
    def folders(self) -> list[Path]:
        """Each gets the log. The first also gets the traces."""
        given = (self.run.out if self.run else None, self.folder)
        paths = (Path(each) for each in given if each is not None)
        return list(dict.fromkeys(paths))

    @property
    def profiler(self) -> Literal["torch", "nsys"]:
        return "nsys" if (self.run.profiler == "nsys" if self.run else under_nsys()) else "torch"


def _is_positive(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < inf
