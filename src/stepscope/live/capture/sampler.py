"""Samples the training thread's stack during a capture, however many calls the script makes.

A capture without stacks only logs the line now and then, which hardly slows it. `StackSampler`
samples often enough to put calls into the trace.
"""

import json
import os
import re
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from types import CodeType

from stepscope.common.records.log_events import StackSamples
from stepscope.live.log.attempt import AttemptLog
from stepscope.live.watchdog.stacks import frames_of

_EVERY_S = 0.001
_MOST_SAMPLES, _MOST_SPANS = 30_000, 50_000
_OWN = str(PurePath(__file__).parents[1])
_BASE = re.compile(rb'"baseTimeNanoseconds":\s*(\d+)')
_EVENTS = re.compile(rb'"traceEvents":\s*\[')

_FIRST_GAP_S = 0.01
_SLOWER = 1.005  # each time, so that ten minutes take about a thousand samples
_PLUMBING = re.compile(r"(torch|stepscope(?!\.recipes))\b")


class StackSampler:
    """Follows the thread that makes it. A call lasts from its first sample to its last."""

    def __init__(self) -> None:
        self.is_paused = False
        self._thread, self._native = threading.get_ident(), threading.get_native_id()
        self._open: list[tuple[int, CodeType, int]] = []  # frame's id and start; outermost first
        self._spans: list[tuple[CodeType, int, int]] = []
        self._last_ns = self._samples = 0
        self._lock, self._is_over = threading.RLock(), False
        # Python code would otherwise keep the GIL for 5 ms, and short calls would go unseen.
        self._switch_s = sys.getswitchinterval()
        sys.setswitchinterval(min(self._switch_s, _EVERY_S / 2))
        _repeat(self._sample_in_turn, _EVERY_S)

    def sample(self) -> None:
        """Also call at the ends of each range, so that the calls nest with the ranges."""
        before = time.time_ns()  # the thread may get the GIL at any point, and move on
        with self._lock, frames_of(self._thread) as walk:
            after = time.time_ns()
            stack = [(id(frame), frame.f_code) for frame, _ in walk][::-1]
            shared = 0
            for (frame, code), was in zip(stack, self._open, strict=False):
                if frame != was[0] or code is not was[1]:
                    break
                shared += 1
            self._end_from(shared)
            self._open += [(frame, code, after) for frame, code in stack[shared:]]
            self._last_ns = max(self._last_ns, before)

    def stop(self) -> None:
        if not self._is_over:
            self._is_over = True
            sys.setswitchinterval(self._switch_s)
            with self._lock:
                self.sample()
                self._end_from(0)

    def add_to(self, head: bytes) -> bytes:
        """Puts the calls into the first piece of a trace, as torch's own tracer writes them."""
        base, opening = _BASE.search(head), _EVENTS.search(head)
        if not (base and opening):
            return head
        place = {"ph": "X", "cat": "python_function", "pid": os.getpid(), "tid": self._native}
        events = (
            place | {"name": _name(code), "ts": (start - int(base[1])) / 1e3, "dur": length / 1e3}
            for code, start, length in reversed(self._spans)
        )
        text = "".join(f"\n{json.dumps(event)}," for event in events)
        return head[: opening.end()] + text.encode() + head[opening.end() :]

    def _end_from(self, depth: int) -> None:
        while len(self._open) > depth:
            _, code, start = self._open.pop()
            is_kept = len(self._spans) < _MOST_SPANS or self._is_over
            if start < self._last_ns and is_kept and not code.co_filename.startswith(_OWN):
                margin = 2 * len(self._open)  # so that a call lies strictly inside its caller
                self._spans.append((code, start + margin, self._last_ns - start - 2 * margin))

    def _sample_in_turn(self) -> float | None:
        with self._lock:
            if self._is_over:
                return None
            if not self.is_paused:
                self.sample()
                self._samples += 1
        return _EVERY_S * (1 + self._samples // _MOST_SAMPLES * 10)


def _name(code: CodeType) -> str:
    folders = (entry + os.sep for entry in sys.path if code.co_filename.startswith(entry + os.sep))
    file = code.co_filename.removeprefix(max(folders, key=len, default=""))
    return f"{file}({code.co_firstlineno}): {code.co_name}"


def log_lines_while(is_recording: Callable[[], bool], log: AttemptLog) -> None:
    """Notes the calling thread's line now and then, to name the gaps that a trace leaves."""
    thread, start_ns, gap_s = threading.get_ident(), time.time_ns(), _FIRST_GAP_S
    samples = defaultdict[str, list[int]](list)

    def sample() -> float | None:
        nonlocal gap_s
        if not is_recording() or log.closed:
            if samples:
                log.record(StackSamples(dict(samples)), start_ns)
            return None
        if line := _line(thread):
            samples[line].append(time.time_ns() - start_ns)
        gap_s *= _SLOWER
        return gap_s

    _repeat(sample, gap_s)


def _repeat(sample: Callable[[], float | None], first_gap_s: float) -> None:
    """Calls `sample` on a thread of its own. It returns the gap until the next call, or None."""

    def run(gap_s: float | None = first_gap_s) -> None:
        while gap_s:
            time.sleep(gap_s)
            gap_s = sample()

    with suppress(RuntimeError):  # at the limit of threads
        threading.Thread(target=run, name="stepscope sampler", daemon=True).start()


def _line(thread: int) -> str | None:
    """Returns the innermost line outside torch, the standard library and stepscope."""
    with frames_of(thread) as walk:
        for frame, number in walk:
            module, code = str(frame.f_globals.get("__name__")), frame.f_code
            package = module.partition(".")[0]
            is_standard = package in sys.stdlib_module_names and package != "__main__"
            if not (is_standard or _PLUMBING.match(module)):
                file = "/".join(PurePath(code.co_filename).parts[-1 - module.count(".") :])
                return f"{file}({number}): {code.co_name}"
    return None
