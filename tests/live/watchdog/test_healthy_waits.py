"""Jobs that make no step for a long time. Each runs on a thread, with a limit of one second."""

import operator
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stepscope import Meter
from stepscope.live.watchdog import watchdog
from stepscope.readers.watchdog_log import Watchdogs

over = threading.Event()


def train(meter):
    for _ in range(5):
        step(meter)


def step(meter, work=bool):
    with meter.step():
        work()


class Slow(torch.nn.Module):
    def forward(self, seconds):
        over.wait(seconds)


def evaluation(meter):
    for _ in range(2):
        train(meter)
        while not over.is_set():
            Slow()(0.1)


def one_long_computation(meter):
    for _ in range(2):
        train(meter)
        while not over.is_set():
            torch.ones(300, 300) @ torch.ones(300, 300)


def upload_after_a_function(meter):
    train(meter)
    while not over.is_set():
        time.sleep(0.1)


def upload_after_the_loop(meter):
    for _ in range(5):
        step(meter)
    over.wait()


def idle_actor(meter):
    calls = queue.SimpleQueue()
    for call in [lambda: step(meter)] * 5:
        calls.put(call)
    threading.Thread(target=lambda: over.wait() and calls.put(None)).start()
    list(map(operator.call, iter(calls.get, None)))  # a loop in C, as Ray's is


def stuck_in_a_model(meter):
    for seconds in (0, 0, 0, 0, None):
        step(meter)
        Slow()(seconds)


def stuck_between_epochs(meter):
    for _ in range(2):
        train(meter)
        over.wait()


def stuck_actor(meter):
    list(map(step, [meter] * 5, [bool] * 4 + [over.wait]))


HEALTHY = [
    evaluation,
    one_long_computation,
    upload_after_a_function,
    upload_after_the_loop,
    idle_actor,
]
STUCK = [stuck_in_a_model, stuck_between_epochs, stuck_actor]


@pytest.fixture(scope="module")
def hung(tmp_path_factory):
    """The jobs that have stalled with no excuse, some while after all that are stuck have."""
    root = tmp_path_factory.mktemp("waits")

    def run(job):
        job(Meter(root / job.__name__, log=False, flops=False))

    def stalled():
        logs = ((job, Watchdogs(root / job.__name__).read()) for job in HEALTHY + STUCK)
        return {
            job for job, found in logs for log in found if log.is_stalled and not log.stall.pause
        }

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(8) as pool:
        patch.setattr(watchdog, "_LEAST_S", 1)
        patch.setattr(watchdog, "_TIMES_USUAL", 0)
        pool.map(run, HEALTHY + STUCK)
        deadline = time.monotonic() + 60
        while not stalled() >= set(STUCK) and time.monotonic() < deadline:
            time.sleep(0.2)
        time.sleep(2)
        found = stalled()
        over.set()
    return found


@pytest.mark.parametrize("job", HEALTHY + STUCK)
def test_only_a_job_that_is_stuck_is_called_hung(hung, job):
    assert (job in hung) == (job in STUCK)
