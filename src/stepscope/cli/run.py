"""`stepscope run`: from an unchanged training script to a report."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stepscope.common.errors import UsageError
from stepscope.common.text import parse_ranks, parse_steps

# Everything after the script's name is the script's, even without a "--".
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


class Profiler(StrEnum):
    torch = "torch"
    nsys = "nsys"
    none = "none"


def run(
    program: Annotated[
        list[str] | None,
        Argument(
            metavar="-- SCRIPT ARGS", help="A script, -m MODULE or a command, then its arguments."
        ),
    ] = None,
    module: Annotated[bool, Option("-m", help="SCRIPT is a module, as in python -m.")] = False,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="A new folder. Default: in ./stepscope-runs/.")
    ] = None,
    profiler: Annotated[Profiler, Option(help="What captures the window.")] = Profiler.torch,
    steps: Annotated[str, Option(metavar="A:B", help="Capture steps A to B-1.")] = "10:13",
    ranks: Annotated[
        str | None, Option(metavar="LIST", help="Ranks that capture, as in 0,8-15. Default: all.")
    ] = None,
    nproc: Annotated[
        int | None, Option(min=1, metavar="N", help="Run N ranks a node under torchrun.")
    ] = None,
    report: Annotated[bool, Option(help="Report when the script ends.")] = True,
    slurm: Annotated[bool, Option("--slurm", help="Submit it as a Slurm job.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Slurm: only print the script.")] = False,
    nodes: Annotated[
        int | None, Option(min=1, metavar="N", help="Slurm: nodes. Default: 1.")
    ] = None,
    gpus_per_node: Annotated[
        int | None, Option(min=1, metavar="N", help="Slurm: GPUs a node, each with a rank.")
    ] = None,
    partition: Annotated[str | None, Option(metavar="NAME", help="Slurm: the partition.")] = None,
    time: Annotated[str | None, Option(metavar="H:MM:SS", help="Slurm: the time limit.")] = None,
    sbatch: Annotated[
        list[str] | None,
        Option(metavar="OPTION", help="Slurm: any sbatch option, as in account=ml. Repeatable."),
    ] = None,
    network: Annotated[
        str | None,
        Option(metavar="PRESET", help="Slurm: none, infiniband, or efa-FAMILY, as in efa-p5."),
    ] = None,
    venv: Annotated[Path | None, Option(metavar="DIR", help="Slurm: a venv to activate.")] = None,
    conda: Annotated[
        str | None, Option(metavar="NAME", help="Slurm: a conda environment to activate.")
    ] = None,
    image: Annotated[
        str | None, Option("--image", metavar="IMAGE", help="Slurm: a Pyxis/Enroot image.")
    ] = None,
    mount: Annotated[
        list[str] | None, Option(metavar="SRC:DST", help="Slurm: a mount for --image. Repeatable.")
    ] = None,
) -> None:
    """Run a training script unchanged, metered and profiled, and report on it.

    \b
    stepscope run --steps 10:13 -- train.py --lr 3e-4
    stepscope run --nproc 8 --profiler nsys -- -m stepscope.recipes.llama --size 7b
    stepscope run --slurm --nodes 4 --gpus-per-node 8 --time 0:20:00 -- train.py
    """
    if sys.platform == "win32":
        raise UsageError("stepscope run needs Linux or macOS; on Windows, use stepscope.Meter")
    from stepscope.launch import sbatch as batch
    from stepscope.launch.job import Job
    from stepscope.launch.processes import exit_like
    from stepscope.launch.running import run_job

    words = program or []
    if module and words[1:2] == ["--"]:  # as in: -m MODULE -- ARGS
        del words[1]
    job = Job(
        program=["-m", *words] if module else words,
        out=out,
        profiler=profiler.value,
        steps=parse_steps(steps),
        ranks=None if ranks is None else parse_ranks(ranks),
        nproc=nproc,
        report=report,
    )
    cluster = batch.Cluster(
        nodes=nodes or 1,
        gpus_per_node=gpus_per_node,
        partition=partition,
        time=time,
        options=sbatch or [],
        network=network or "none",
        venv=venv,
        conda=conda,
        image=image,
        mounts=mount or [],
    )
    if not slurm and (dry_run or cluster != batch.Cluster()):
        raise UsageError("--dry-run, --nodes and the other Slurm options need --slurm")
    if dry_run:
        print(batch.script(job, cluster), end="")
    else:
        exit_like(batch.submit(job, cluster) if slurm else run_job(job))
