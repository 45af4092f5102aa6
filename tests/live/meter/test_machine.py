"""What the meter reads of the machine, and the time between loops."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support.fake_clocks import Host

from stepscope import Meter, load
from stepscope.live.devices import host
from stepscope.live.log import loaders
from stepscope.live.meter import running


@pytest.fixture
def rival():
    """A busy process on this thread's only core."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    with subprocess.Popen([sys.executable, "-IS", "-c", "while True: pass"]) as process:
        yield process
        process.kill()
    os.sched_setaffinity(0, allowed)


def test_a_thread_that_shares_its_core_waits_for_it(rival):
    meter = Meter(log=False, flops=False)
    for _ in range(12):
        with meter.step():
            until = time.thread_time() + 0.02
            while time.thread_time() < until:
                pass
    figures = meter.summary()
    assert 5 < figures["core_wait_ms"] < 1.5 * figures["step_time_ms"]


def test_the_kernels_time_is_told_from_the_loops_own(tmp_path):
    def spend(in_kernel):
        until = time.thread_time() + 0.04
        while time.thread_time() < until:
            os.urandom(10**6) if in_kernel else sum(range(10**5))

    def train():
        meter = Meter(tmp_path, log=False, flops=False)
        for step in range(16):
            with meter.step():
                spend(in_kernel=step % 2)
                with meter.paused("save"):
                    spend(in_kernel=True)
        meter.close()

    # Linux splits a thread's time by the ticks of its whole life, so earlier tests would count.
    with ThreadPoolExecutor(1) as fresh:
        fresh.submit(train).result()
    query = "SELECT sum(system_ms) / sum(cpu_ms) FROM meter GROUP BY step % 2 ORDER BY step % 2"
    own, kernel = load(tmp_path).sql(query).to_series()
    assert own < 0.3 < 0.6 < kernel


def test_a_busy_worker_computes_or_waits_for_a_core_all_the_time(rival, monkeypatch):
    logged = []
    position = SimpleNamespace(phase="step")
    log = SimpleNamespace(position=lambda: position, record=lambda use, *_: logged.append(use))
    monkeypatch.setattr(loaders, "worker_processes", [rival.pid])
    watch = loaders.WorkerWatch(log)
    watch.look()
    time.sleep(0.5)
    watch.look()

    (use,) = logged
    assert use.cpu_ns + use.core_wait_ns == pytest.approx(use.worker_ns, rel=0.4)


def test_the_workers_memory_is_logged_when_there_is_a_new_worker(rival, monkeypatch):
    logged = []
    watch = loaders.WorkerWatch(SimpleNamespace(record=logged.append))
    for pids in ([], [rival.pid] * 2, [os.getpid()]):
        monkeypatch.setattr(loaders, "worker_processes", pids)
        watch.read_memory()

    assert [each.pid for each in logged] == [rival.pid, os.getpid()]
    assert 0 < logged[1].bytes <= host.peak_resident_bytes()


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000", "cpu.stat": "nr_periods 9\nthrottled_usec 7\n"},
        {"cpu.cfs_quota_us": "500", "cpu.cfs_period_us": "1000", "cpu.stat": "throttled_time 7000"},
    ],
)
def test_a_quota_is_read_from_either_kind_of_control_group(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "_own_groups", lambda _: [tmp_path / "unlimited", tmp_path])
    monkeypatch.setattr(host, "_quota", host._quota.__wrapped__)
    assert (host.cores()[0], host.throttled_ns()) == (0.5, 7000)


@pytest.mark.parametrize("ending", ["summary", "cell"])
def test_the_time_between_a_notebooks_cells_is_no_step(monkeypatch, ending):
    clock, after_cell = Host(monkeypatch), []
    events = SimpleNamespace(register=lambda _, call: after_cell.append(call))
    shell = SimpleNamespace(get_ipython=lambda: SimpleNamespace(events=events))
    monkeypatch.setitem(sys.modules, "IPython", shell)
    monkeypatch.setattr(running, "watch_cells", running.watch_cells.__wrapped__)
    meter = Meter(log=False, flops=False, warmup=0)
    for _ in range(2):
        for _ in meter.batches(range(5)) if ending == "summary" else range(5):
            with meter.step():
                clock.spend(40)
        meter.summary() if ending == "summary" else after_cell[0](None)
        clock.spend(15_000)

    figures = meter.summary()
    assert (figures["step_time_ms"], figures["paused_idle_ms"]) == pytest.approx((40, 15_000))
