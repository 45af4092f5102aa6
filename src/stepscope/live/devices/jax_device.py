"""JAX's devices. Their clock is the host's, read by a thread as each step's outputs arrive."""

import sys
import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from stepscope.common.errors import UsageError
from stepscope.live.devices import clocks
from stepscope.live.devices.clocks import MemoryInUse


def is_running() -> bool:
    """Whether JAX has run anything. Its public functions would start a backend to find out."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bool(getattr(bridge, "backends_are_initialized", bool)())


def has_work_queued() -> bool:
    return is_running() and not all(map(_is_ready, sys.modules["jax"].live_arrays()))


def wait_for_all_work() -> None:
    for array in sys.modules["jax"].live_arrays():
        with suppress(RuntimeError):  # deleted or failed: the script hears of it when it asks
            array.block_until_ready()


def arrays_in(outputs: object) -> list[Any]:
    jax = sys.modules.get("jax")
    if jax is None:
        return []
    leaves = jax.tree.leaves(outputs)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise UsageError("step.wait_for takes the results of a jitted function: call it outside")
    return [leaf for leaf in leaves if isinstance(leaf, jax.Array) and not leaf.is_deleted()]


def _is_ready(array: Any) -> bool:
    try:
        return bool(array.is_ready())
    except RuntimeError:  # another thread has deleted it
        return True


@dataclass
class _Arrival:
    tokens: list[Any]
    at_ns: int = 0
    stamped: threading.Event = field(default_factory=threading.Event)


@dataclass
class JaxMark:
    """Reached when the host has passed it, and all outputs awaited before it have arrived."""

    host_ns: int
    after: _Arrival | None = None

    def query(self) -> bool:
        if self.after is None or self.after.stamped.is_set():
            return True
        return all(map(_is_ready, self.after.tokens)) and self.after.stamped.wait(1)

    def synchronize(self) -> None:
        if self.after:
            self.after.stamped.wait()

    def elapsed_time(self, end: "JaxMark", /) -> float:
        return (end._reached_ns() - self._reached_ns()) / 1e6

    def _reached_ns(self) -> int:
        return max(self.host_ns, self.after.at_ns) if self.after else self.host_ns


class JaxDevice:
    def __init__(self, arrays: list[Any]) -> None:
        devices = {each for array in arrays for each in array.sharding.addressable_devices}
        self._device = min(devices, key=lambda each: (each.platform == "cpu", each.id))
        self.name: str | None = None if self._device.platform == "cpu" else self._device.device_kind
        self.memory_bytes: int | None = (self._device.memory_stats() or {}).get("bytes_limit")
        self.count = sum(each.platform == self._device.platform for each in devices)
        # Waiting on the outputs themselves would keep their memory, and fails once they are
        # donated. The result of this empty function is ready as soon as its arguments are.
        self._token = sys.modules["jax"].jit(lambda *_: 0, keep_unused=True)
        self._latest: _Arrival | None = None
        self._awaited: SimpleQueue[_Arrival | None] = SimpleQueue()
        threading.Thread(target=self._stamp, name="stepscope waits for JAX", daemon=True).start()

    def wait_for(self, arrays: list[Any]) -> None:
        shards = defaultdict(list)
        for array in arrays:
            if array.sharding.addressable_devices:
                shard = array.addressable_data(0)
                shards[shard.device].append(shard)
        if shards:
            self._latest = _Arrival([self._token(*each) for each in shards.values()])
            self._awaited.put(self._latest)

    def mark(self) -> JaxMark:
        return JaxMark(clocks.now(), self._latest)

    mark_stream = mark

    def can_be_queried(self) -> bool:
        return True

    def memory(self) -> MemoryInUse:
        statistics = self._device.memory_stats() or {}
        return MemoryInUse(statistics.get("bytes_in_use"), statistics.get("peak_bytes_in_use"))

    def close(self) -> None:
        self._awaited.put(None)

    def _stamp(self) -> None:
        while arrival := self._awaited.get():
            with suppress(Exception):  # a failed step raises in the script, when it reads a result
                for token in arrival.tokens:
                    token.block_until_ready()
            arrival.at_ns = clocks.now()
            arrival.stamped.set()
