"""The commands that run a job to its end and report on it: run and demo."""

import os
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from click import Choice, Context, IntRange, command, option, pass_context

from stepscope.cli import options, trials
from stepscope.common.errors import UsageError
from stepscope.common.text import parse_ranks, parse_steps

_COUNT = IntRange(1)
_FAULT_MS = 150


@command(
    short_help="Profile an unchanged script, and report on it.", context_settings=options.OF_SCRIPTS
)
@options.script
@options.new_folder
@option(
    "--profiler",
    type=Choice(["torch", "nsys", "none"]),
    default="torch",
    help="What captures the window.",
)
@option("--steps", metavar="A:B", help="Capture steps A to B-1. Default: 10:13, on a small budget.")
@option("--stop-after", metavar="N", type=_COUNT, help="End the script after N steps.")
@option("--ranks", metavar="LIST", help="Ranks that capture, as in 0,8-15. Default: all.")
@option("--stacks", is_flag=True, help="Record Python stacks in the trace.")
@option("--memory-stacks", is_flag=True, help="Record which line allocates each block of memory.")
@option(
    "--step-function",
    metavar="MODULE:NAME",
    help="Each call of this function is a step. Default: each update of the weights.",
)
@option(
    "--capture-slowdowns/--no-capture-slowdowns",
    default=True,
    help="Capture a further window if steps become slower.",
)
@option("--progress/--no-progress", default=True, help="Print throughput while the script runs.")
@option(
    "--hang-after",
    metavar="SECONDS",
    type=float,
    help="A step that takes this long counts as hung. Default: learnt from the steps.",
)
@option(
    "--log",
    type=Choice(["wandb", "tensorboard", "mlflow"]),
    help="Send the figures and the report to the script's own tracker.",
)
@option("--flops-per-step", metavar="N", type=float, help="The model's FLOPs a step on one device.")
@option("--peak-flops", metavar="N", type=float, help="One device's dense peak in FLOP/s.")
@option("--end-on-hang", is_flag=True, help="End the job once it hangs.")
@option("--nproc", metavar="N", type=_COUNT, help="Run N ranks a node under torchrun.")
@option("--report/--no-report", default=True, help="Report when the script ends.")
@option("--slurm", is_flag=True, help="Submit it as a Slurm job.")
@option("--dry-run", is_flag=True, help="Slurm: only print the script.")
@option("--nodes", metavar="N", type=_COUNT, default=1, help="Slurm: nodes.")
@option("--gpus-per-node", metavar="N", type=_COUNT, help="Slurm: GPUs a node, each with a rank.")
@option("--partition", metavar="NAME", help="Slurm: the partition.")
@option("--time", metavar="H:MM:SS", help="Slurm: the time limit.")
@option(
    "--sbatch",
    metavar="OPTION",
    multiple=True,
    help="Slurm: any sbatch option, as in account=ml. Repeatable.",
)
@option(
    "--network",
    metavar="PRESET",
    default="none",
    help="Slurm: none, infiniband, or efa-FAMILY, as in efa-p5.",
)
@option("--venv", metavar="DIR", type=options.PATH, help="Slurm: a venv to activate.")
@option("--conda", metavar="NAME", help="Slurm: a conda environment to activate.")
@option("--image", metavar="IMAGE", help="Slurm: a Pyxis/Enroot image.")
@option("--mount", metavar="SRC:DST", multiple=True, help="Slurm: a mount for --image. Repeatable.")
def run(
    program: Sequence[str],
    module: bool,
    steps: str | None,
    ranks: str | None,
    slurm: bool,
    dry_run: bool,
    **given: Any,
) -> None:
    """Run a training script unchanged, metered and profiled, and report on it.

    SCRIPT is a Python file, -m MODULE or a command.

    \b
    stepscope run --steps 10:13 -- train.py --lr 3e-4
    stepscope run --nproc 8 --profiler nsys -- -m stepscope.recipes.llama --size 7b
    stepscope run --slurm --nodes 4 --gpus-per-node 8 --time 0:20:00 -- train.py
    """
    if sys.platform == "win32":
        raise UsageError("stepscope run needs Linux or macOS; on Windows, use stepscope.Meter")
    from stepscope.launch import slurm as batch
    from stepscope.launch.job import JobSpec
    from stepscope.launch.processes import exit_like
    from stepscope.launch.running import run_job

    # Any other option is the field of its name, in one of these two.
    cluster = batch.Cluster(**{each.name: given.pop(each.name) for each in fields(batch.Cluster)})
    job = JobSpec(
        program=options.script_words(program, module),
        steps=None if steps is None else parse_steps(steps),
        ranks=None if ranks is None else parse_ranks(ranks),
        **given,
    )
    if not slurm and (dry_run or cluster != batch.Cluster()):
        raise UsageError("--dry-run, --nodes and the other Slurm options need --slurm")
    if dry_run:
        print(batch.script(job, cluster), end="")
    else:
        exit_like(batch.submit(job, cluster) if slurm else run_job(job))


@command(short_help="Find a fault in a tiny Llama, and tune a slow script.")
@options.new_folder
@pass_context
def demo(context: Context, out: Path | None) -> None:
    """Train a tiny Llama on 2 CPU ranks, one with slow input, and report on it.

    Then tune a small script that has a slow loader, and write the patch.
    """
    if not find_spec("torch"):
        raise UsageError("the demo needs torch: pip install 'stepscope[torch]'")
    if sys.platform == "win32":
        raise UsageError("the demo needs Linux or macOS")
    from stepscope import recipes
    from stepscope.launch.folder import DEFAULT_PARENT
    from stepscope.launch.job import JobSpec, say
    from stepscope.launch.processes import exit_like
    from stepscope.launch.running import run_job

    say(f"training a tiny Llama on 2 CPU ranks; rank 1's data loader is {_FAULT_MS} ms slow")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # above its notes of starting and stopping
    recipe = ["-m", "stepscope.recipes.llama", "--device=cpu", "--steps=30"]
    fault = ["--fault=input", "--fault-rank=1", f"--fault-ms={_FAULT_MS}"]
    out = out or DEFAULT_PARENT / f"demo-{time.strftime('%Y%m%d-%H%M%S')}"
    status = run_job(JobSpec(program=recipe + fault, out=out, steps=range(15, 20), nproc=2))
    if status or sys.platform != "linux":
        exit_like(status)

    folder = out / "tune"
    folder.mkdir()
    shutil.copyfile(Path(recipes.__file__).with_name("slow_loader.py"), folder / "train.py")
    say(f"now in {folder}: stepscope tune --only workers -- train.py")
    with chdir(folder):
        context.invoke(
            trials.tune, program=["train.py"], out=Path("out"), budget=400, only=["workers"]
        )
