"""A host clock and a device that move only when a test says so. Times are milliseconds."""

from stepscope.live.devices import clocks, cuda, host
from stepscope.live.devices.clocks import MemoryInUse


class Host:
    def __init__(self, monkeypatch):
        self.ms = 1000
        monkeypatch.setattr(clocks, "now", lambda: round(self.ms * 1e6))
        for counter in ("core_wait_ns", "throttled_ns"):  # a busy machine moves the real ones
            monkeypatch.setattr(host, counter, lambda *_: 0)

    def spend(self, ms):
        self.ms += ms

    def loader(self, batches, ms):
        for batch in batches:
            self.spend(ms)
            yield batch


class Gpu:
    """A `Device` with one stream, which runs what was launched in order while the host goes on."""

    def __init__(self, monkeypatch, host, name="NVIDIA A100-SXM4-80GB"):
        self.host, self.busy_until, self.syncs = host, 0, 0
        self.name, self.memory_bytes, self.count = name, 80 << 30, 1
        monkeypatch.setattr(cuda, "device_in_use", lambda _: self)

    def mark(self):
        return Mark(self)

    mark_stream = mark

    def can_be_queried(self):
        return True

    def memory(self):
        return MemoryInUse(1 << 30, 5 << 30)

    def launch(self, ms):
        self.busy_until = max(self.busy_until, self.host.ms) + ms

    def drain(self):
        self.host.ms = max(self.host.ms, self.busy_until)


class Mark:
    def __init__(self, gpu):
        self.gpu, self.ms = gpu, max(gpu.busy_until, gpu.host.ms)

    def query(self):
        return self.gpu.host.ms >= self.ms

    def synchronize(self):
        self.gpu.syncs += 1
        self.gpu.host.ms = max(self.gpu.host.ms, self.ms)

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return end.ms - self.ms
