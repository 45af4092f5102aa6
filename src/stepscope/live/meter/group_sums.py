"""Sums a report's rates over a process group, without waiting for the device."""

import sys
from collections import defaultdict
from typing import Any

import msgspec

from stepscope.live import ranks
from stepscope.live.meter.amounts import LateValue
from stepscope.live.meter.output import Known

_MESSAGE_BYTES = 2048  # all ranks must send as much, though they may name different amounts
_MEANS = ("mfu", "hfu")


def process_group(sum_over: Any) -> Any:
    """The group that `sum_over=` names. None when there is nobody to sum with."""
    if sum_over is None or sum_over is False or not ranks.has_process_group():
        return None
    if sum_over is True:
        return sys.modules["torch.distributed"].group.WORLD
    return sum_over.get_group() if hasattr(sum_over, "get_group") else sum_over


class GroupSums:
    """Starts one all-gather, so every member must make one. On a GPU it ends some steps later."""

    def __init__(self, figures: Known, group: Any) -> None:
        import torch
        import torch.distributed as dist

        from stepscope.live.devices import cuda

        self._figures = {key: figures[key] for key in figures if not _is_summed(key)}
        shared = {key: figures[key] for key in figures if _is_summed(key)}
        while len(message := msgspec.json.encode(shared)) > _MESSAGE_BYTES:
            shared.popitem()
        own = torch.frombuffer(bytearray(message.ljust(_MESSAGE_BYTES)), dtype=torch.uint8)
        if "cpu" not in dist.get_backend_config(group):
            with cuda.as_current():
                own = own.pin_memory().to(
                    torch.accelerator.current_accelerator(), non_blocking=True
                )
        members = own.new_empty(group.size(), _MESSAGE_BYTES)
        dist.all_gather(list(members), own, group=group)
        self.members = LateValue(members)

    def read(self) -> Known:
        """Rates become the group's sums, and MFU and HFU its means."""
        values = defaultdict(list)
        for message in self.members.array():
            for key, value in msgspec.json.decode(message.tobytes()).items():
                values[key].append(value)
        return self._figures | {
            key: sum(each) / (len(each) if key in _MEANS else 1) for key, each in values.items()
        }


def _is_summed(key: str) -> bool:
    return key.endswith("_per_s") or key in _MEANS
