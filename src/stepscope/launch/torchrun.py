"""torchrun, but ending with the status of the rank that failed and leaving signals to the ranks."""

import gc
import os
import signal
import socket
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from string import Template
from typing import Any

from stepscope.common.background import StalledError, patiently
from stepscope.common.errors import UsageError
from stepscope.common.records.run_settings import RunSettings
from stepscope.launch import failures, processes
from stepscope.launch.folder import Member
from stepscope.launch.job import say

_LOOPBACK = "127.0.0.1"


def options(nproc: int, member: Member) -> list[str]:
    """Where torchrun's ranks meet. Under srun, each task is one of torchrun's nodes."""
    if member.under_torchrun:
        raise UsageError("torchrun has started the ranks already: leave out --nproc")
    if not find_spec("torch"):
        raise UsageError("--nproc needs torch: pip install 'stepscope[torch]'")
    shared = [f"--nnodes={member.count}", f"--nproc-per-node={nproc}"]
    if member.count == 1:
        # Port 0 stands for any free one, so that runs on one machine never collide.
        return [*shared, f"--master-addr={_LOOPBACK}", "--master-port=0"]
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UsageError("--nproc over several tasks needs MASTER_ADDR and MASTER_PORT exported")
    return [
        *shared,
        f"--node-rank={member.index}",
        f"--master-addr={os.environ['MASTER_ADDR']}",
        f"--master-port={os.environ['MASTER_PORT']}",
    ]


def command(torchrun_options: list[str], rank_command: list[str]) -> list[str]:
    # torchrun expands each argument as a Template, so "$$" would lose a character.
    escaped = [word.replace(Template.delimiter, 2 * Template.delimiter) for word in rank_command]
    module = [sys.executable, "-P", "-m", "stepscope.launch.torchrun"]
    return [*module, *torchrun_options, "--no-python", "--", rank_command[0], *escaped[1:]]


def _loopback_store() -> Any:
    """Whatever address it is given, a store listens on all interfaces unless it gets a socket."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    shared: dict[str, Any] = {"multi_tenant": True, "master_listen_fd": listener.detach()}
    return TCPStore(_LOOPBACK, port, is_master=True, **shared)


def _leave_signals_to_the_ranks() -> None:
    """`stepscope run` sees to it that each rank gets each signal once."""
    parent = os.getppid()

    def handle(number: int, _: object) -> None:
        ranks, is_orphan = processes.children(), os.getppid() != parent
        if is_orphan:
            processes.send((-pid for pid in ranks), signal.SIGKILL)
        if is_orphan or not ranks:
            processes.exit_like(-number, at_once=True)

    harmless = {signal.SIGTSTP, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH}
    for number in processes.PASSED - harmless:
        if signal.getsignal(number) != signal.SIG_IGN:  # which the ranks must inherit
            signal.signal(number, handle)


def _main() -> int:
    _leave_signals_to_the_ranks()
    gc.disable()  # collections would only slow torch's import
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    gc.freeze()
    gc.enable()
    # argparse would drop a "--" from the script's own arguments.
    split = sys.argv.index("--")
    arguments = run.parse_args([*sys.argv[1:split], sys.argv[split + 1]])
    arguments.training_script_args = sys.argv[split + 2 :]
    arguments.signals_to_handle = "SIGPROF"  # it must name one, and nobody sends this
    if not arguments.master_port:
        store = _loopback_store()  # torchrun's own joins it while it lives
        arguments.master_port = store.port
    try:
        run.run(arguments)
    except SignalException as stopped:
        return -stopped.sigval
    except ChildFailedError as error:
        # torchrun itself ends the other ranks with SIGTERM.
        rank, failure = min(
            error.failures.items(),
            key=lambda item: (item[1].exitcode == -signal.SIGTERM, item[1].timestamp),
        )
        status = int(failure.exitcode)
        how = f"status {status}" if status > 0 else failure.signal_name()
        say(f"rank {rank} ended with {how}")
        if settings := RunSettings.from_environment():
            size = int(arguments.nnodes) * int(arguments.nproc_per_node)
            with suppress(StalledError):
                patiently(lambda: failures.note_exit(Path(settings.out), rank, size, status))
        return status
    return 0


if __name__ == "__main__":
    processes.exit_like(_main())
