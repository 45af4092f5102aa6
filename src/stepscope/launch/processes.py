"""Runs a child as if nothing stood between it and the user.

A user or a container signals only the process that they started. A terminal signals the process
group, and a scheduler every process of the job. A signal does not say which it was. So an idle
witness stands beside the script, and a signal that reaches it has reached the script too.
"""

import ctypes
import os
import resource
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

import psutil

from stepscope.common.errors import UsageError

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_TICK_S = 0.25
# A launcher gives these to a rank's whole group, since the rank may be a shell round the script.
_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_NOT_PASSED = "KILL STOP CHLD PIPE XFSZ SEGV BUS FPE ILL TRAP SYS PROF TTIN TTOU"
PASSED = signal.valid_signals() - {signal.Signals[f"SIG{name}"] for name in _NOT_PASSED.split()}
_IGNORED = [number for number in PASSED if signal.getsignal(number) == signal.SIG_IGN]
_SPREAD_S = 0.1  # how long after us the sender may come to the witness
_REMEMBERED_S = 1  # and how long before us
# It writes each signal's number, until its input is closed. It has none of our name in its command
# line, and all of the script's, so that `pkill` picks it along with the script.
_WITNESS = (
    "import os, signal as s; os.set_blocking(1, False); s.set_wakeup_fd(1); "
    "[s.signal(n, lambda *_: 0) for n in s.pthread_sigmask(s.SIG_BLOCK, [])]; "
    "s.pthread_sigmask(s.SIG_SETMASK, []); os.read(0, 1)"
)


def supervise(
    command: list[str],
    environment: Mapping[str, str],
    *,
    script: Sequence[str] = (),
    ranks: Callable[[int], list[int]] | None = None,
    on_signal: Callable[[int], None] = lambda number: None,
    **popen_options: Any,
) -> int:
    """Returns the child's exit status, or minus the signal that ended it.

    The child may be a launcher that runs `script` in other sessions. Then `ranks` finds those
    processes from its id, and they get the signals in its place.
    """
    adopt_orphans()
    caught = caught_signals()

    def prepare_child() -> None:
        # A launcher has yet to end its ranks, should this process be killed outright.
        end_with_parent(signal.SIGTERM if ranks else signal.SIGKILL)
        for number in PASSED:  # as this process was started, such as by `nohup`
            signal.signal(number, signal.SIG_IGN if number in _IGNORED else signal.SIG_DFL)

    try:
        # Python opens nothing inheritable, so what stays open is what the user's shell passed.
        child = subprocess.Popen(
            command, env=environment, close_fds=False, preexec_fn=prepare_child, **popen_options
        )
    except OSError as error:
        raise UsageError(f"{command[0]}: cannot run it ({error.strerror})") from None
    witness = _Witness(script or command, own_session=bool(ranks))
    while child.poll() is None:
        numbers = read_signals(caught, _TICK_S)
        witness.listen()
        for number in numbers:
            if number == signal.SIGCHLD:
                _reap(set(children()) - {child.pid, witness.pid})
                continue
            on_signal(number)
            # A script that has left our process group no longer shares its signals.
            if not (witness.has_seen(number) and (ranks or _group(child.pid) == os.getpgrp())):
                _pass_on(number, child.pid, ranks(child.pid) if ranks else [])
            if number == signal.SIGTSTP:
                _stop_with(child.pid)
    witness.close()
    return child.returncode


def exit_like(status: int, *, at_once: bool = False) -> NoReturn:
    """Ends this process as the child ended: with its status, or by its signal.

    `at_once` skips Python's own shutdown, which a thread that is still at work could upset.
    """
    for number in PASSED:  # the shutdown would take our handlers away
        signal.signal(number, signal.SIG_IGN)
    for stream in () if at_once else filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try again at exit, and change the status
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # keep the child's core file
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    status = status if status >= 0 else 128 - status
    if at_once:
        os._exit(status)
    sys.exit(status)


def children(pid: int | None = None, *, recursive: bool = False) -> list[int]:
    """On Linux, those of this process include the orphans that it adopted."""
    try:
        return [child.pid for child in psutil.Process(pid).children(recursive)]
    except psutil.Error:
        return []


def left_behind(wait_s: float) -> list[int]:
    """The script's processes that are still running, once they have had that long to end."""
    deadline = time.monotonic() + wait_s
    while (left := children()) and (_reap(left) or time.monotonic() < deadline):
        time.sleep(0.02)
    return left


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def end_with_parent(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def _pass_on(number: int, child: int, ranks: list[int]) -> None:
    groups = [-pid if number in _ENDING and _group(pid) == pid else pid for pid in ranks]
    send(groups or [child], number)


def _stop_with(child: int) -> None:
    """A shell sees only this process, and takes the terminal back when it stops."""
    time.sleep(_TICK_S)
    with suppress(psutil.Error):
        if psutil.Process(child).status() == psutil.STATUS_STOPPED:
            os.kill(os.getpid(), signal.SIGSTOP)


def _group(pid: int) -> int | None:
    with suppress(OSError):
        return os.getpgid(pid)
    return None


def _reap(pids: Iterable[int]) -> list[int]:
    ended = []
    for pid in pids:
        with suppress(ChildProcessError):  # another thread has waited for its own
            ended += [pid] if os.waitpid(pid, os.WNOHANG)[0] else []
    return ended


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


@cache
def caught_signals() -> int:
    """From now on, signals end nothing here. Each writes its number to the returned descriptor."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    for number in (*PASSED, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    return reading


def read_signals(descriptor: int, timeout_s: float) -> bytes:
    """The numbers that wait there, or that come within the time."""
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return os.read(descriptor, 256) if poller.poll(max(0, timeout_s) * 1000) else b""


class _Witness:
    """A process that gets the signals which are sent to many, and no others."""

    def __init__(self, script: Sequence[str], *, own_session: bool) -> None:
        self._seen: list[tuple[int, float]] = []
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WITNESS, *script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=own_session,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, PASSED),
        )
        assert self._process.stdout
        self.pid, self._descriptor = self._process.pid, self._process.stdout.fileno()

    def listen(self, timeout_s: float = 0) -> None:
        """Call often, so that it is known when each signal came."""
        numbers, now = read_signals(self._descriptor, timeout_s), time.monotonic()
        recent = [each for each in self._seen if now - each[1] < _REMEMBERED_S]
        self._seen = recent + [(number, now) for number in numbers]

    def has_seen(self, number: int) -> bool:
        """Whether it also got the signal that this process has just caught."""
        deadline = time.monotonic() + _SPREAD_S
        while not (found := [each for each in self._seen if each[0] == number]):
            if time.monotonic() > deadline and not self._is_behind():
                return False
            self.listen(0.02)
        self._seen.remove(found[0])
        return True

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _is_behind(self) -> bool:
        """On a busy machine it may have a signal, and no core on which to say so."""
        with suppress(psutil.Error):
            if psutil.Process(self.pid).status() == psutil.STATUS_RUNNING:
                return True
        before = len(self._seen)
        self.listen()
        return len(self._seen) > before
