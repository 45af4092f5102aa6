"""Runs a job here and now: alone, or as one member of what srun or torchrun started."""

import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from stepscope.common.background import StalledError, patiently
from stepscope.common.errors import StepscopeError, UsageError
from stepscope.common.records.run_settings import NOTES
from stepscope.launch import failures, manifest, nsight, processes, sightings, torchrun
from stepscope.launch import folder as folders
from stepscope.launch.finish import finish, write_report
from stepscope.launch.folder import Member, find_member
from stepscope.launch.job import JobSpec, say
from stepscope.readers.watchdog_log import Watchdogs

_FIRST_STEP_S = 30
_LAST_CHANCE_S = 5  # after SIGTERM, which a scheduler follows with SIGKILL, by default in 30 s

_DISK_PATIENCE_S = 10
_HELPERS_S = 0.5  # such as multiprocessing's, which end just after the script
_RANKS_S = 5  # that the script started itself, and that may still be writing
_SOME_WORK_S = 0.05  # of CPU time; idle workers use less while the patience lasts


class Onlooker:
    """Announces hangs and a lack of steps, and reports early on a job that will be killed.

    None of that may hold up the job's end.
    """

    def __init__(self, job: JobSpec, folder: Path) -> None:
        self._job, self._folder = job, folder
        self._over, self._terminated = threading.Event(), threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        hangs = partial(failures.announce_hangs, self._folder, self._over, self._job.end_on_hang)
        for task in (hangs, self._say_if_no_step, self._report_before_a_kill):
            self._threads.append(threading.Thread(target=task, daemon=True))
            self._threads[-1].start()

    def note_signal(self, number: int) -> None:
        if number == signal.SIGTERM:
            self._terminated.set()

    def stop(self) -> None:
        self._over.set()
        self._terminated.set()
        for thread in self._threads:
            thread.join()

    def _say_if_no_step(self) -> None:
        """A healthy script may import and compile for any time, so only a sure case is told."""
        if self._over.wait(_FIRST_STEP_S):
            return
        with suppress(OSError):
            if not self._job.step_function and sightings.needs_a_step_function(self._folder):
                say(f"no step yet. {sightings.why_no_step(self._folder, None)}")

    def _report_before_a_kill(self) -> None:
        self._terminated.wait()
        if self._job.report and not self._over.wait(_LAST_CHANCE_S):
            with suppress(StepscopeError, OSError):
                write_report(self._folder)
                say(f"the report so far is {self._folder / 'report.html'}")


def run_job(job: JobSpec) -> int:
    """Returns the script's exit status, or minus the signal that ended it."""
    member = find_member()
    job.command()
    if job.profiler == "nsys":
        nsight.require_nsys()
    if job.nproc or member.under_torchrun:  # otherwise the script may start ranks itself
        job.check_ranks(member.count * (job.nproc or 1))
    options = torchrun.options(job.nproc, member) if job.nproc else []
    run = manifest.describe(job, member) if member.index == 0 else None
    try:
        folder = patiently(partial(_prepare, job, member, run), _DISK_PATIENCE_S)
    except OSError as error:
        problem = f"{job.out or folders.DEFAULT_PARENT}: cannot write there ({error.strerror})"
        is_unattended = member.restarts or "SLURM_JOB_ID" in os.environ
        if job.out and not (is_unattended or isinstance(error, StalledError)):
            raise UsageError(f"{problem}; change --out") from None
        say(f"{problem}, so nothing is recorded; change --out")
        return _execute(job, member, options, None)

    onlooker = Onlooker(job, folder)
    if member.index == 0:
        last = f"; the last of {member.count} processes to end reports"
        say(f"writing to {folder}{last if member.count > 1 and job.report else ''}")
        onlooker.start()
    status = _execute(job, member, options, folder, onlooker.note_signal)
    try:
        end = partial(_end, job, member, folder, status, onlooker)
        patiently(end, _DISK_PATIENCE_S, _Progress().gets_on)
    except (StalledError, KeyboardInterrupt) as error:
        why = error.strerror if isinstance(error, OSError) else "interrupted"
        with suppress(StalledError):
            patiently(partial(say, f"no report: {why}; run `stepscope report {folder}`"), 1)
        processes.exit_like(status, at_once=True)
    except (StepscopeError, OSError) as error:
        say(f"no report: {error}")
    except Exception as error:  # noqa: BLE001 (not even a bug of ours may change the status)
        sys.excepthook(type(error), error, error.__traceback__)
    return status


def _prepare(job: JobSpec, member: Member, run: dict[str, object] | None) -> Path:
    folder = folders.claim(job.out, member)
    try:
        if job.profiler == "nsys":
            nsight.make_recordings_folder(folder)
        if run:
            manifest.write(folder, run)
    except OSError:
        folders.leave(folder, member)
        raise
    return folder


def _execute(
    job: JobSpec,
    member: Member,
    torchrun_options: list[str],
    folder: Path | None,
    on_signal: Callable[[int], None] = lambda number: None,
) -> int:
    """With no folder, the script runs without our hooks."""
    script = job.command()
    environment = job.environment(folder) if folder else dict(os.environ)
    under_nsys = folder and job.profiler == "nsys"
    if job.nproc:
        environment.setdefault("PYTHONUNBUFFERED", "1")  # as torchrun runs a script
        if job.nproc > 1:  # torchrun's own default, which it would announce in five lines
            environment.setdefault("OMP_NUM_THREADS", "1")
        wrapper = [sys.executable, "-P", "-m", nsight.__name__, member.job] if under_nsys else []
        command = torchrun.command(torchrun_options, [*wrapper, *script])
        return processes.supervise(
            command, environment, script=script, ranks=processes.children, on_signal=on_signal
        )
    captures = job.ranks is None or member.index in job.ranks or member.count == 1
    if folder and under_nsys and captures:
        return nsight.record(script, environment, folder, member.job, member.index)
    return processes.supervise(script, environment, on_signal=on_signal)


def _end(job: JobSpec, member: Member, folder: Path, status: int, onlooker: Onlooker) -> None:
    onlooker.stop()
    left = processes.left_behind(_HELPERS_S)
    if left and any(log.running for log in Watchdogs(folder).read()):
        left = processes.left_behind(_RANKS_S)
    if not folder.is_dir():
        say(f"no report: {folder} was removed")
        return
    if member.index == 0:
        failures.keep_hang(folder, was_ended=bool(status) or job.end_on_hang)
    # torchrun has noted which rank failed, and a script that ended well may have only started them.
    if (not job.nproc) if status else not left:
        failures.note_exit(folder, member.index, member.count, status)
    if folders.leave(folder, member):
        if not left:
            manifest.note_end(folder)
        nsight.mend_traces(folder)
        if job.report:
            finish(folder, goes_on=bool(left))
        if not left:
            shutil.rmtree(folder / NOTES, ignore_errors=True)


class _Progress:
    """Tells the making of a long report from the wait for a disk, by the CPU time that it uses."""

    def __init__(self) -> None:
        self._used_s, self._start = [0.0, 0.0], time.monotonic()

    def gets_on(self) -> bool:
        """Raises on Ctrl-C. A scheduler's SIGTERM leaves time for the report, so it does not."""
        caught = processes.read_signals(processes.caught_signals(), 0)
        pressed = {signal.SIGINT, signal.SIGQUIT} & set(caught)
        if pressed and time.monotonic() - self._start > _HELPERS_S:  # or it ended the script
            raise KeyboardInterrupt
        for index, read in enumerate((self._threads_s, self._children_s)):  # the quick one first
            if abs((used_s := read()) - self._used_s[index]) >= _SOME_WORK_S:
                self._used_s[index] = used_s
                return True
        return False

    def _threads_s(self) -> float:
        return time.process_time() - time.thread_time()

    def _children_s(self) -> float:
        """Ours are the workers and nsys. What the script left is older."""
        began = time.time() - (time.monotonic() - self._start) - 1
        with suppress(psutil.Error):
            ours = (p for p in psutil.Process().children(True) if p.create_time() > began)
            return sum(process.cpu_times().user for process in ours)
        return 0
