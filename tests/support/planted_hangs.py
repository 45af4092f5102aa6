"""Small gloo jobs with subgroups and a Meter, in which one rank does something wrong."""

import ctypes
import datetime
import multiprocessing
import os
import resource
import signal
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from stepscope.store.following import RunFollower

HANG_AFTER_S = 2
# Besides the group of all ranks, which each step uses last.
GROUPS = {2: [[0, 1]], 3: [[0, 1], [1, 2], [0, 2]], 4: [[0, 1], [2, 3], [0, 2], [1, 3]]}
FAULTS = {
    "stuck": ["sleep", "lock", "spin", "gil", "before_send", "before_first_step"],
    "died": ["kill", "kill_leaving_a_worker", "freeze", "raise", "segfault"],
    "mismatch": ["other_collective", "smaller", "larger"],
    "deadlock": ["swap_groups", "both_receive"],
    "healthy": ["none", "long_save", "long_compile", "long_evaluation", "slow_rank"],
}

_forks = multiprocessing.get_context("forkserver")


class Plan(NamedTuple):
    fault: str
    size: int = 2
    culprit: int = 1
    step: int = 7
    call: int = 0  # before which of the culprit's collectives in that step
    timeout_s: int = 300


class Job:
    def __init__(self, plan, folder):
        self.plan, self.folder, self._marks = plan, folder / "run", folder
        self.folder.mkdir(parents=True)
        _forks.set_forkserver_preload(["torch.distributed", "torch._dynamo", __name__])
        self.ranks = [
            _forks.Process(target=train, args=(plan, rank, folder)) for rank in range(plan.size)
        ]
        for process in self.ranks:
            process.start()
        self._follower = RunFollower(self.folder)

    @property
    def alive(self):
        return sum(process.is_alive() for process in self.ranks)

    def outcome(self):
        return self._follower.look().outcome

    def wait_for(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while True:
            alive = self.alive
            if found := condition():
                return found
            assert alive and time.monotonic() < deadline, (self.plan, self.outcome())
            time.sleep(0.2)

    def dumps(self):
        """A folder of torch's own Flight Recorder dumps, as a job without stepscope would leave."""
        (folder := self._marks / "dumps").mkdir()
        self.wait_for(lambda: len(list(folder.iterdir())) == self.plan.size)
        return folder

    def kill(self):
        for process in self.ranks:
            process.kill()
            process.join()
        with suppress(FileNotFoundError, ProcessLookupError):
            os.kill(int((self._marks / "worker").read_text()), signal.SIGKILL)


class SlowToSave:
    def __reduce__(self):
        time.sleep(2.5 * HANG_AFTER_S)
        return int, ()


def slow_compiler(graph, inputs):
    time.sleep(2.5 * HANG_AFTER_S)
    return graph


def upload_metrics(fault):
    if fault == "gil":
        ctypes.PyDLL(None).sleep(600)
    if fault == "lock":
        threading.Event().wait()
    while fault == "spin":
        os.sched_yield()
    time.sleep(600)


def misbehave(fault, marks, meter):
    import torch

    if fault in FAULTS["stuck"]:
        upload_metrics(fault)
    elif fault == "kill_leaving_a_worker":  # which keeps the rank's connections open
        if not (worker := os.fork()):
            time.sleep(600)
            os._exit(0)
        (marks / "worker").write_text(str(worker))
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault in ("kill", "freeze"):
        os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    elif fault == "segfault":
        ctypes.string_at(0)
    elif fault == "raise":
        raise ValueError("the loss is not a number")
    elif fault == "long_save":
        torch.save(SlowToSave(), marks / "checkpoint")
    elif fault == "long_compile":
        torch.compile(lambda x: x + 1, backend=slow_compiler)(torch.ones(1))
    elif fault == "long_evaluation":
        with meter.paused("eval"):
            time.sleep(2.5 * HANG_AFTER_S)
    elif fault == "slow_rank":
        time.sleep(HANG_AFTER_S / 4)


def dump_on_request(rank, marks):
    from torch._C._distributed_c10d import _dump_fr_trace

    while not (marks / "dumps").exists():
        time.sleep(0.3)
    (marks / f"trace_{rank}").write_bytes(_dump_fr_trace(True, False, False))
    (marks / f"trace_{rank}").rename(marks / "dumps" / f"trace_{rank}")


def train(plan, rank, marks):
    import torch
    import torch.distributed as dist

    import stepscope

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # torch 2.9 keeps no ring otherwise
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(marks / f"stderr_{rank}", os.O_WRONLY | os.O_CREAT), 2)
    dist.init_process_group("gloo", f"file://{marks}/store", rank=rank, world_size=plan.size)
    timeout = datetime.timedelta(seconds=plan.timeout_s)
    lists = [*GROUPS[plan.size], range(plan.size)]
    groups = [(ranks, dist.new_group(list(ranks), timeout)) for ranks in lists]
    own = [group for ranks, group in groups if rank in ranks]
    dist.barrier()

    threading.Thread(target=dump_on_request, args=(rank, marks), daemon=True).start()

    def is_due(*faults):
        return rank == plan.culprit and step == plan.step and plan.fault in faults

    folder = marks / "run"
    meter = stepscope.Meter(folder, log=False, flops=False, hang_after=HANG_AFTER_S)
    step = plan.step
    if is_due("before_first_step"):
        upload_metrics("sleep")
    dist.barrier()
    for step in range(plan.step + 5):  # noqa: B007
        with meter.step():
            pass_on(rank, plan.size, is_due)
            order = [*own[:-2], own[-1], own[-2]] if is_due("swap_groups") else own
            for at, group in enumerate(order):
                size, here = 64, at == plan.call % len(order)
                if here and plan.fault not in FAULTS["deadlock"] and is_due(plan.fault):
                    misbehave(plan.fault, marks, meter)
                    size = {"smaller": 16, "larger": 256}.get(plan.fault, size)
                if here and is_due("other_collective"):
                    dist.broadcast(torch.ones(size), rank, group)
                else:
                    dist.all_reduce(torch.ones(size), group=group)


def pass_on(rank, size, is_due):
    """From each rank to the next, as in a pipeline."""
    import torch
    import torch.distributed as dist

    if is_due("before_send"):
        upload_metrics("sleep")
    if rank and not is_due("both_receive"):
        dist.recv(torch.ones(4), rank - 1)
    if rank < size - 1:
        (dist.recv if is_due("both_receive") else dist.send)(torch.ones(4), rank + 1)
