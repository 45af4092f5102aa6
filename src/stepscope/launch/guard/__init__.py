"""Runs a script on trial: what it writes to files is thrown away, and it has no network.

docs/tune.md says what the guard covers and what it does not.
"""

import json
import re
import signal
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from stepscope.common.errors import UsageError
from stepscope.common.secrets import mask

REFUSED = 125  # the exit status if the guard cannot be set up, and so nothing was run
_LOGGED_BYTES = 50_000  # the end of what a run prints
_ERROR = re.compile(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception|Unsupported)\b.*)", re.MULTILINE)
# As the system, urllib3, httpx, botocore and Hugging Face say it. Ranks also lose connections.
_NO_NETWORK = re.compile(
    "network is unreachable|name resolution|name or service not known|failed to resolve"
    "|max retries exceeded|ConnectError|(couldn't|could not) connect to|offline",
    re.IGNORECASE,
)


class TrialError(Exception):
    """The script failed, hung or ran out of memory."""


def guarded(
    command: list[str],
    *,
    writable: Iterable[Path],
    edited: Path | None = None,
    online: bool = False,
) -> list[str]:
    """The command that runs `command` under the guard, and then ends as it did.

    Only what is written in the folders `writable`, which must exist, lasts. The files in the folder
    `edited` stand in for those with the same path in the working directory. SIGTERM, SIGINT or the
    end of the caller kills all that the command started. The command should be `stepscope run`, or
    have its environment, since its hooks keep a script from switching a tracker on again. If it is
    `online`, those switches are all that keeps it from its servers.
    """
    settings = {
        "writable": [str(path.resolve()) for path in writable],
        "edited": edited and str(edited.resolve()),
        "online": online,
    }
    return [sys.executable, "-P", "-m", __name__, json.dumps(settings), *command]


def run_trial(
    options: list[str],
    program: list[str],
    env: dict[str, str],
    folder: Path,
    log: Path,
    online: bool,
    limit_s: float | None = None,
) -> None:
    """Runs `stepscope run` into `folder`/run, with any files in `folder`/edited standing in."""
    edited = folder / "edited" if (folder / "edited").exists() else None
    options = [f"--out={folder / 'run'}", "--no-progress", "--no-capture-slowdowns", *options]
    command = [sys.executable, "-P", "-m", "stepscope", "run", *options, "--", *program]
    with (
        log.open("wb") as output,
        subprocess.Popen(
            guarded(command, writable=[folder], edited=edited, online=online),
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as process,
    ):
        try:
            status = process.wait(limit_s)
        except subprocess.TimeoutExpired:
            raise TrialError(f"it hung, and was ended after {limit_s:.0f} s; see {log}") from None
        finally:
            process.terminate()
            process.wait()
            text = mask(log.read_bytes()[-_LOGGED_BYTES:].decode(errors="replace"), program)
            log.write_text(text, encoding="utf-8")
    if status:
        raise _failure(status, text, log, online)


def _failure(status: int, text: str, log: Path, online: bool) -> Exception:
    if status == REFUSED and text.startswith("stepscope: "):
        return UsageError(text.removeprefix("stepscope: ").strip())
    errors = _ERROR.findall(text)
    if any(re.search("out of memory|MemoryError|allocate memory", each) for each in errors):
        return TrialError(f"it ran out of memory; see {log}")
    if status == 128 + signal.SIGKILL:
        return TrialError(f"it was killed, as when the host runs out of memory; see {log}")
    how = errors[-1][:200] if errors else f"status {status}"
    problem = f"it failed with {how}; see {log}"
    if not online and _NO_NETWORK.search("\n".join(errors)):
        problem += ". A trial has no network: run the script once to download, or give --network"
    return TrialError(problem)
