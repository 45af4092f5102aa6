"""Notes where the script's course or shapes depend on values that no kernel computed."""

import linecache
import re
import sys
from pathlib import PurePath
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch

from stepscope.common.records.fit import FitRequest
from stepscope.launch.hooks.torch_loop import Method, patch
from stepscope.live.torch_private import compiler
from stepscope.virtual_gpu import probe

# These read values only to log them, to skip a step that overflowed, or to drop a mask of ones.
_KNOWN = re.compile(
    r"(torch|stepscope|accelerate|(pytorch_)?lightning|torchmetrics)\b"
    r"|transformers\.(trainer|masking_utils|modeling_(attn_mask_)?utils|utils)"
)
_CHECK = re.compile(r"\b(is(finite|nan|inf)|assert)\b")
_HOLDS = re.compile(r"isfinite|^\s*assert (?!not\b)")  # which a healthy job passes

places: dict[str, None] = {}  # in order


def watch(_: FitRequest) -> None:
    patch(torch.Tensor, "__bool__", _as_branch)
    for name in ("item", "tolist", "cpu", "__int__", "__index__", "__float__"):
        patch(torch.Tensor, name, _as_read)


def _as_branch(read: Method) -> Method:
    def noted(tensor: torch.Tensor) -> Any:
        value, frame = read(tensor), sys._getframe(1)
        if value or not tensor.is_cuda:  # what is not zero was copied or filled there
            return value
        if _CHECK.search(line := linecache.getline(frame.f_code.co_filename, frame.f_lineno)):
            return bool(_HOLDS.search(line))
        _note(frame)
        return value

    compiler.run_uncompiled(noted, with_callees=True)
    return noted


def _as_read(read: Method) -> Method:
    def noted(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # Outside a model's forward pass, a value is read for the log.
        if tensor.is_cuda and _in_forward(frame := sys._getframe(1)):
            _note(frame)
        return read(tensor, *args, **kwargs)

    compiler.run_uncompiled(noted, with_callees=True)
    return noted


def _in_forward(frame: FrameType) -> bool:
    return any(each.f_code.co_name == "forward" for each, _ in walk_stack(frame))


def _note(frame: FrameType) -> None:
    if not _KNOWN.match(frame.f_globals.get("__name__", "")):
        places[f"{PurePath(frame.f_code.co_filename).name}:{frame.f_lineno}"] = None


def doubts() -> list[str]:
    found = []
    if places:
        listed = ", ".join(list(places)[:3]) + (", …" if len(places) > 3 else "")
        found.append(f"the script decides by a GPU's values at {listed}, which read as zero here")
    if probe.counts()["selections"]:
        found.append("masks, nonzero or unique select by values, and select nothing here")
    return found
