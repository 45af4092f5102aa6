"""Where each training step's time goes, why, and what a fix would gain."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stepscope.common.errors import InputError, StepscopeError, UsageError

if TYPE_CHECKING:
    from stepscope.api import Run, load
    from stepscope.live.capture.function_profile import profile
    from stepscope.live.graph import graph
    from stepscope.live.meter.meter import Meter
    from stepscope.live.meter.running import paused
    from stepscope.live.regions import region, tag_modules

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Meter",
    "Run",
    "StepscopeError",
    "UsageError",
    "graph",
    "load",
    "paused",
    "profile",
    "region",
    "tag_modules",
]

# Imported on first use, so that a trainer never loads Polars and a reader never loads torch.
_HOMES = {
    "Meter": "live.meter.meter",
    "Run": "api",
    "graph": "live.graph",
    "load": "api",
    "paused": "live.meter.running",
    "profile": "live.capture.function_profile",
    "region": "live.regions",
    "tag_modules": "live.regions",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'stepscope' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"stepscope.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
