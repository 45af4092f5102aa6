"""One run of a script under the guard, for `tune` and `fit`."""

import re
import signal
import subprocess
import sys
from pathlib import Path

from stepscope.common.errors import UsageError
from stepscope.common.secrets import mask
from stepscope.launch import guard

_LOGGED_BYTES = 50_000  # the end of what a run prints
_ERROR = re.compile(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception|Unsupported)\b.*)", re.MULTILINE)
_NO_NETWORK = re.compile("unreachable|name resolution|connect|offline", re.IGNORECASE)


class TrialError(Exception):
    """The script failed, hung or ran out of memory."""


def run_trial(
    options: list[str],
    program: list[str],
    env: dict[str, str],
    *,
    folder: Path,
    log: Path,
    edited: Path | None = None,
    limit_s: float | None = None,
    online: bool = False,
) -> None:
    """`stepscope run` into `folder`/run. Past `limit_s` it raises `subprocess.TimeoutExpired`."""
    options = [f"--out={folder / 'run'}", "--no-progress", "--no-capture-slowdowns", *options]
    command = [sys.executable, "-P", "-m", "stepscope", "run", *options, "--", *program]
    with (
        log.open("wb") as output,
        subprocess.Popen(
            guard.guarded(command, writable=[folder], edited=edited, online=online),
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as process,
    ):
        try:
            status = process.wait(limit_s)
        finally:
            process.terminate()
            process.wait()
            text = mask(log.read_bytes()[-_LOGGED_BYTES:].decode(errors="replace"), program)
            log.write_text(text, encoding="utf-8")
    if status:
        raise _failure(status, text, log, online)


def _failure(status: int, text: str, log: Path, online: bool) -> Exception:
    if status == guard.REFUSED and text.startswith("stepscope: "):
        return UsageError(text.removeprefix("stepscope: ").strip())
    errors = _ERROR.findall(text)
    if any(re.search("out of memory|MemoryError|allocate memory", each) for each in errors):
        return TrialError(f"it ran out of memory; see {log}")
    if status == 128 + signal.SIGKILL:
        return TrialError(f"it was killed, as when the host runs out of memory; see {log}")
    how = errors[-1][:200] if errors else f"status {status}"
    is_cut_off = not online and _NO_NETWORK.search("\n".join(errors))
    hint = (
        ". A trial has no network: run the script once to download, or give --network"
        if is_cut_off
        else ""
    )
    return TrialError(f"it failed with {how}; see {log}{hint}")
