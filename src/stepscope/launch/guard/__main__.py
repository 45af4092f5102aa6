"""The process that stays outside the guard: it starts the command, and clears up after it."""

import getpass
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

import psutil

from stepscope.launch import processes
from stepscope.launch.guard import REFUSED, confinement, network, redirect
from stepscope.launch.hooks import with_plugin
from stepscope.launch.job import say

_ENDINGS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def _run(command: list[str], writable: list[str], edited: str | None, online: bool) -> int:
    for number in _ENDINGS:
        signal.signal(number, lambda got, _: sys.exit(128 + got))
    processes.end_with_parent(signal.SIGTERM)
    processes.adopt_orphans()
    kept = [*map(Path, writable), _compiler_cache()]
    with ExitStack() as stack:
        scratch, in_memory = (
            Path(stack.enter_context(TemporaryDirectory(prefix="stepscope-trial-", dir=parent)))
            for parent in (None, confinement.SHARED_MEMORY)
        )
        stack.callback(_kill_descendants)
        environment = with_plugin(os.environ | network.switches(scratch, online), network.__name__)
        stand_ins = Path(edited) if edited else None

        def enter() -> None:
            confinement.enter_overlay(scratch, in_memory, kept, stand_ins)
            if not online:
                network.enter()

        with suppress(OSError):  # if memory runs out, the trial goes first
            Path("/proc/self/oom_score_adj").write_text("1000")
        with suppress(subprocess.SubprocessError):  # `enter` failed, as it does in a container
            return subprocess.call(command, env=environment, preexec_fn=enter)
        with suppress(subprocess.SubprocessError):
            return _call_under_landlock(command, environment, scratch, kept, stand_ins)
    say(
        "cannot protect your files from the script, so it was not run: this system allows "
        "neither mount namespaces nor Landlock (Linux 5.13)"
    )
    return REFUSED


def _call_under_landlock(
    command: list[str], env: dict[str, str], scratch: Path, kept: list[Path], edited: Path | None
) -> int:
    copies, writable = scratch / "copies", [scratch, *kept, Path("/dev"), Path("/proc")]
    if edited:
        shutil.copytree(edited, f"{copies}{Path.cwd()}", copy_function=shutil.copy)
    env = with_plugin(env, redirect.__name__) | {
        "TMPDIR": str(scratch),
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    env[redirect.VARIABLE] = json.dumps([str(path.resolve()) for path in (copies, *writable)])
    return subprocess.call(
        command, env=env, preexec_fn=partial(confinement.enter_landlock, writable)
    )


def _compiler_cache() -> Path:
    """torch.compile's cache stays writable, or every trial would compile from the start."""
    default = Path(gettempdir(), f"torchinductor_{os.getuid()}")
    with suppress(KeyError, OSError):  # a container's user may have no name
        default = default.with_name(f"torchinductor_{getpass.getuser()}")
    cache = Path(os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(default)))
    cache.mkdir(parents=True, exist_ok=True)
    return cache.resolve()


def _kill_descendants() -> None:
    """Orphans are among them, since this process adopts those."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _ENDINGS)
    while left := psutil.Process().children(recursive=True):
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(left, timeout=1)


if __name__ == "__main__":
    status = _run(sys.argv[2:], **json.loads(sys.argv[1]))
    sys.exit(status if status >= 0 else 128 - status)
