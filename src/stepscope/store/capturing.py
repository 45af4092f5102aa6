"""Asks a running job for a trace through its folder, and follows the answers in its logs.

It reads only the logs' ends, so a job that has run for weeks answers as quickly as a new one.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from math import ceil
from pathlib import Path

import msgspec

from stepscope.common.errors import InputError, StepscopeError, UsageError
from stepscope.common.records import capture_requests
from stepscope.common.records.capture_requests import CaptureRequest
from stepscope.common.records.log_events import CaptureStatus
from stepscope.common.records.meter_log import (
    BEAT_EVERY_S,
    EndLine,
    EventLine,
    HeartbeatLine,
    StepsLine,
)
from stepscope.common.text import format_ms, format_ranks, plural
from stepscope.readers.meter_log import Tail

_LEAST_PATIENCE_S = 30
_PATIENT_STEPS = 5
_LONG_SILENCE_S = 5  # with no heartbeat, once the last is older than the least patience
_EXPORT_PATIENCE = 10  # times the usual
_TRIES = 3
_PLACES = {"input": "waiting for input in", "between": "after", "capture": "profiling"}


class _FollowedRank:
    """What the end of one log says of its latest attempt."""

    def __init__(self, path: Path) -> None:
        self.beat: HeartbeatLine | None = None
        self.end: EndLine | None = None
        self.is_alive = False  # a heartbeat came while we looked
        self.step_ns: deque[float] = deque(maxlen=3)  # the means of the last lines
        self._answers: dict[str | None, CaptureStatus] = {}
        self._tail = Tail(path)
        self.read()
        self.is_alive = False

    def read(self) -> None:
        for line in self._tail.read():
            if isinstance(line, HeartbeatLine):
                self.beat, self.end, self.is_alive = line, None, True
            elif isinstance(line, EndLine):
                self.end = line
            elif isinstance(line, StepsLine) and line.time_ns:
                self.step_ns.append(sum(line.time_ns) / len(line.time_ns))
            elif isinstance(line, EventLine) and line.name == CaptureStatus.event:
                with suppress(msgspec.ValidationError):
                    status = msgspec.convert(line.details, CaptureStatus)
                    self._answers[status.request] = status

    def answer_to(self, name: str, request: CaptureRequest) -> CaptureStatus | None:
        """Its last word, once it has one."""
        answer = self._answers.get(name)
        if answer and answer.state != "accepted":
            return answer
        if self.end is None:
            return None
        first, problem = request.first_step, f"the job ended before step {request.first_step:,}"
        return CaptureStatus("request", first, first + request.steps, "failed", problem=problem)


class RunningJob:
    def __init__(self, folder: Path, timeout_s: float | None, say: Callable[[str], None]) -> None:
        if not folder.is_dir():
            raise InputError(f"{folder}: no such folder; name that of a running job")
        self._folder, self._timeout_s, self._say = folder, timeout_s, say
        self._ranks: dict[int, _FollowedRank] = {}

    def capture(self, steps: int, ranks: list[int] | None, *, stacks: bool) -> list[Path]:
        """The traces of the same `steps` steps on each of `ranks`, or of all ranks."""
        self._wait_for_steps()
        running = sorted(self._running())
        if absent := sorted(set(ranks or ()) - set(running)):
            raise UsageError(
                f"--ranks names {_named(absent)}; {self._folder} has {_named(running)} running"
            )
        for tries in range(_TRIES):
            request = CaptureRequest(self._first_step(2**tries), steps, ranks, stacks)
            answers = self._ask(request, ranks or running)
            if not any(answer.state == "missed" for answer in answers.values()):
                break
        return self._traces(answers)

    def _wait_for_steps(self) -> None:
        for _ in self._looks():
            running = self._running().values()
            if running and all(rank.is_alive and rank.step_ns for rank in running):
                return

    def _first_step(self, margin: int) -> int:
        """One that every rank will hear of in time, with a step before it to warm up in."""
        ranks = self._running().values()
        lead_s = margin * (capture_requests.notice_s(len(self._ranks)) + BEAT_EVERY_S)
        step_ns = max(1, min((ns for rank in ranks for ns in rank.step_ns), default=1e9))
        now = max((rank.beat.step or 0 for rank in ranks if rank.beat), default=0)
        return now + ceil(lead_s * 1e9 / step_ns) + 2

    def _ask(self, request: CaptureRequest, chosen: list[int]) -> dict[int, CaptureStatus]:
        """Each chosen rank's last word, or else that of those that missed the request."""
        stop = request.first_step + request.steps
        try:
            name = capture_requests.post(self._folder, request)
        except OSError as error:
            raise UsageError(
                f"{self._folder}: cannot write the request there ({error.strerror}); only those "
                "who can write a run's folder can ask for a trace"
            ) from None
        try:
            self._say(f"asked {_named(chosen)} for steps {request.first_step}-{stop - 1}")
            looks = self._looks(stop)
            while True:
                next(looks)
                found = ((n, self._ranks[n].answer_to(name, request)) for n in chosen)
                answers = {n: answer for n, answer in found if answer}
                if len(answers) == len(chosen) or any(
                    answer.state == "missed" for answer in answers.values()
                ):
                    return answers
        finally:
            capture_requests.withdraw(self._folder, name)

    def _traces(self, answers: dict[int, CaptureStatus]) -> list[Path]:
        written = {n: self._folder / Path(a.file).name for n, a in answers.items() if a.file}
        if failed := [n for n in answers if n not in written]:
            problem = f"no trace from {_named(failed)}: {answers[failed[0]].problem}"
            if not written or any(answers[n].state == "missed" for n in failed):
                raise StepscopeError(f"{self._folder}: {problem}")
            self._say(problem)
        first, *others = written.values()
        self._say(f"wrote {first}" + (f" and {len(others):,} more" if others else ""))
        return list(written.values())

    def _looks(self, stop: int | None = None) -> Iterator[None]:
        """Yields after each look at the logs. Raises once the job has ended or stands still.

        Steps from `stop` on are no progress: by then only the traces are awaited.
        """
        progress, progress_at = None, time.monotonic()
        while True:
            self._read()
            yield
            self._refuse_if_ended()
            beats = [rank.beat for rank in self._running().values() if rank.beat]
            step = min((beat.step or 0 for beat in beats), default=0)
            exports = stop is not None and step >= stop - 1
            if (reached := min(step, stop or 0)) != progress:
                progress, progress_at = reached, time.monotonic()
            patience_s = self._patience_s()
            if time.monotonic() - progress_at > patience_s * (_EXPORT_PATIENCE if exports else 1):
                raise self._standstill(time.monotonic() - progress_at, exports)
            time.sleep(capture_requests.look_every_s(len(self._ranks)))

    def _read(self) -> None:
        for rank in self._ranks.values():
            rank.read()
        for path in self._folder.glob("meter_rank_*.jsonl"):
            number = path.stem.rpartition("_")[2]
            if number.isdecimal() and int(number) not in self._ranks and path.is_file():
                self._ranks[int(number)] = _FollowedRank(path)

    def _running(self) -> dict[int, _FollowedRank]:
        """Without those of an earlier, larger attempt, whose logs fell silent long before."""
        beats = {n: rank.beat.at_ns for n, rank in self._ranks.items() if rank.beat}
        oldest = max(beats.values(), default=0) - _LEAST_PATIENCE_S * 1e9
        recent = (n for n, at_ns in beats.items() if at_ns >= oldest)
        return {n: self._ranks[n] for n in recent if not self._ranks[n].end}

    def _patience_s(self) -> float:
        ranks = self._ranks.values()
        last_ns = max((rank.beat.at_ns for rank in ranks if rank.beat), default=0)
        is_silent = bool(ranks) and not any(rank.is_alive for rank in ranks)
        if is_silent and time.time_ns() - last_ns > _LEAST_PATIENCE_S * 1e9:
            return self._timeout_s or _LONG_SILENCE_S
        step_ns = max((ns for rank in ranks for ns in rank.step_ns), default=0)
        return self._timeout_s or max(_LEAST_PATIENCE_S, _PATIENT_STEPS * step_ns / 1e9)

    def _refuse_if_ended(self) -> None:
        folder = self._folder
        if not self._ranks and not any(folder.glob(".launch-*")):  # which marks a starting `run`
            raise InputError(f"{folder}: holds no meter log; name the folder of a running job")
        ends = [rank.end for rank in self._ranks.values() if rank.end]
        if ends and not self._running():
            end = max(ends, key=lambda each: each.at_ns)
            cause = end.error or end.signal
            raise StepscopeError(
                f"{folder}: the job has ended{f' with {cause}' if cause else ''}, so there is "
                f"nothing to trace; see `stepscope report {folder}`"
            )

    def _standstill(self, waited_s: float, exports: bool) -> StepscopeError:
        waited, running = format_ms(waited_s * 1e3), self._running()
        silent = [n for n, rank in running.items() if not rank.is_alive]
        beats = {n: rank.beat for n, rank in running.items() if rank.beat}
        if not self._ranks:
            reason = f"the job has not begun a step in {waited}"
        elif silent or not beats:
            who = _named(silent or list(self._ranks))
            reason = f"no sign of life from {who} in {waited}: the job was killed, or is frozen"
        elif exports:
            reason = f"the traces were not written in {waited}"
        else:
            number = min(beats, key=lambda n: beats[n].step or 0)
            reason = f"no step ended in {waited}; rank {number} is {_place(beats[number])}"
        return StepscopeError(
            f"{self._folder}: {reason}. See `stepscope watch {self._folder}`, or raise --timeout"
        )


def _place(beat: HeartbeatLine) -> str:
    if beat.pause:
        return f"in the pause {beat.pause!r}"
    if beat.step is None:
        return "before its first step"
    return f"{_PLACES.get(beat.phase, 'in')} step {beat.step:,}, and may be hung"


def _named(ranks: list[int]) -> str:
    return f"{plural(len(ranks), 'rank').partition(' ')[2]} {format_ranks(ranks)}"
