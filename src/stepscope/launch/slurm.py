"""Writes the sbatch script for a job, and submits it."""

import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from shlex import join, quote

from stepscope.common.errors import UsageError
from stepscope.common.text import format_ranks
from stepscope.launch import folder, manifest, nsight
from stepscope.launch.job import JobSpec, say

# Variables that make NCCL use a cluster's fast network. The EFA values follow AWS's cheat sheet
# (aws/aws-ofi-nccl, doc/efa-env-var.md), and the others "Environment Variables" in NCCL's guide.
_NCCL = {"NCCL_DEBUG": "WARN"}
# Naming the network makes NCCL fail where it would fall back to slow sockets.
_INFINIBAND = _NCCL | {"NCCL_NET": "IB"}
# With huge pages, forking DataLoader workers can fail for want of memory.
_EFA = _NCCL | {"FI_PROVIDER": "efa", "FI_LOG_LEVEL": "warn", "FI_EFA_USE_HUGE_PAGE": "0"}
# Recent libfabric sets these two itself, and older releases need them. Asking for RDMA on an
# instance that lacks it aborts the job.
_EFA_WITH_RDMA = _EFA | {"FI_EFA_USE_DEVICE_RDMA": "1", "FI_EFA_FORK_SAFE": "1"}

NETWORKS: dict[str, dict[str, str]] = {
    "none": {},
    "infiniband": _INFINIBAND,
    **{f"efa-{family}": _EFA_WITH_RDMA for family in ("p4d", "p4de", "p5", "p5e", "p5en")},
    # P6 runs only on software that turns RDMA on by itself.
    **{f"efa-{family}": _EFA for family in ("p6", "p3dn", "g4dn", "g5", "g6", "g6e")},
}

_SHORT_OPTIONS = {"J": "job-name", "o": "output", "c": "cpus-per-task", "s": "oversubscribe"}
_SHORT_OPTIONS |= {"N": "nodes", "n": "ntasks"}
_CPU_OPTIONS = {"cpus-per-task", "cpus-per-gpu", "oversubscribe"}


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Each field is explained by its flag in cli/launching.py."""

    nodes: int = 1
    gpus_per_node: int | None = None
    partition: str | None = None
    time: str | None = None
    sbatch: tuple[str, ...] = ()
    network: str = "none"
    venv: Path | None = None
    conda: str | None = None
    image: str | None = None
    mount: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if sum(map(bool, (self.venv, self.conda, self.image))) > 1:
            raise UsageError("give one of --venv, --conda and --image")
        if self.mount and not self.image:
            raise UsageError("--mount needs --image")
        if self.network not in NETWORKS:
            raise UsageError(f"--network takes one of {', '.join(NETWORKS)}, not {self.network!r}")


def script(job: JobSpec, cluster: Cluster) -> str:
    nproc = job.nproc or cluster.gpus_per_node or 1
    job.check_ranks(cluster.nodes * nproc)
    python = "python" if cluster.venv or cluster.conda or cluster.image else quote(sys.executable)
    srun = 'srun "${container[@]}"' if cluster.image else "srun"
    on_one_node = f"{srun} --nodes=1 --ntasks=1 " if cluster.image else ""
    finish = f'{on_one_node}{python} -m stepscope.launch.finish "$out"'
    versions = [f"{python} -m stepscope.launch.manifest || true"]
    versions += ["nsys --version || true"] if job.profiler == "nsys" else []
    report = f"((status == 0)) || [[ -e $out/report.html ]] || {finish} || true"
    sections = {
        "Resources": _resources(cluster),
        "Environment": _environment(job, cluster),
        "Versions": [] if cluster.image else versions,  # each step imports an image
        "Network": [f"export {name}={value}" for name, value in NETWORKS[cluster.network].items()],
        "Rendezvous": _rendezvous(cluster),
        "Launch: one task a node, which runs torchrun": [
            "trap : TERM  # at the time limit, stay for the report",
            f'export {manifest.SBATCH_VARIABLE}="$(<"$0")"',
            "status=0",
            f"{srun} --kill-on-bad-exit=1 --cpu-bind=none \\",
            f'    {python} -m stepscope run --out "$out" \\',
            f"    {join(_run_options(job, nproc))} \\",
            f"    -- {join(job.program)} || status=$?",
        ],
        "Report, if the tasks were killed before they could": [
            *([report] if job.report else []),
            'exit "$status"',
        ],
    }
    parts = ["\n".join([f"# {title}", *lines]) for title, lines in sections.items() if lines]
    return "#!/bin/bash\n\n" + "\n\n".join(parts) + "\n"


def submit(job: JobSpec, cluster: Cluster) -> int:
    """Checks what can be checked from here, so that no job waits in the queue only to fail."""
    text = script(job, cluster)
    if not shutil.which("sbatch"):
        raise UsageError("--slurm: sbatch is not on PATH; --dry-run prints the script")
    if cluster.venv and not (cluster.venv / "bin" / "activate").is_file():
        raise UsageError(f"--venv: {cluster.venv} has no bin/activate")
    if cluster.conda and not shutil.which("conda"):
        raise UsageError("--conda: conda is not on PATH")
    if not cluster.image and job.program[0].endswith(".py"):
        job.command()
    if job.profiler == "nsys" and not (cluster.image or cluster.conda):
        nsight.require_nsys()
    if job.out:
        folder.require_unused(job.out)
    status = subprocess.run(["sbatch"], input=text, text=True, errors="surrogateescape").returncode
    if status == 0:
        say(f"the job writes to {job.out or folder.DEFAULT_PARENT / 'slurm-JOBID'}")
    return status


def _resources(cluster: Cluster) -> list[str]:
    extra = [_parse_option(text) for text in cluster.sbatch]
    given = {_SHORT_OPTIONS.get(name, name) for name, _ in extra}
    if clash := given & {"nodes", "ntasks", "ntasks-per-node"}:
        raise UsageError(f"--sbatch {min(clash)}: use --nodes and --nproc for the job's shape")
    own: dict[str, object] = {
        "job-name": "stepscope",
        "output": "stepscope-%j.log",
        "open-mode": "append",  # a requeued job keeps its id, and so its log
        "nodes": cluster.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": cluster.gpus_per_node,
        "partition": cluster.partition,
        "time": cluster.time,
    }
    options: list[tuple[str, str | None]] = [
        (name, str(value)) for name, value in own.items() if value and name not in given
    ]
    if not given & {"exclusive", *_CPU_OPTIONS}:  # else all of a node's ranks would get one core
        options.append(("exclusive", None))
    return [_directive(name, value) for name, value in options + extra]


def _parse_option(text: str) -> tuple[str, str | None]:
    """Takes "account=x", "--account=x", "--account x", "-A x" and "requeue" alike."""
    found = re.fullmatch(r"-([A-Za-z])[ =]?(.+)?", text, re.DOTALL)
    found = found or re.fullmatch(r"(?:--)?([a-z][a-z0-9-]+)(?:[ =](.*))?", text, re.DOTALL)
    if not found:
        raise UsageError(f"--sbatch takes one option, such as account=NAME, not {text!r}")
    return found[1], found[2]


def _directive(name: str, value: str | None) -> str:
    flag = f"-{name}" if len(name) == 1 else f"--{name}"
    if value is None:
        return f"#SBATCH {flag}"
    if not value.isprintable():
        raise UsageError(f"{flag}: sbatch takes no line break or control character: {value!r}")
    if not value or re.search(r"""[\s"'#\\]""", value):  # sbatch's own quoting, not the shell's
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return f"#SBATCH {flag}{' ' if len(name) == 1 else '='}{value}"


def _environment(job: JobSpec, cluster: Cluster) -> list[str]:
    default = f"{folder.DEFAULT_PARENT}/slurm-$SLURM_JOB_ID"
    out = quote(str(job.out.resolve())) if job.out else default
    lines = [
        "set -eo pipefail",
        f"cd {quote(str(Path.cwd()))}",
        f"out={out}${{SLURM_RESTART_COUNT:+-restart$SLURM_RESTART_COUNT}}",
        'if [[ -e $out && $(ls -A "$out") ]]; then echo "$out is not empty" >&2; exit 2; fi',
    ]
    if cluster.venv:
        lines.append(f"source {quote(str(cluster.venv.absolute() / 'bin' / 'activate'))}")
    if cluster.conda:
        lines += ['eval "$(conda shell.bash hook)"', f"conda activate {quote(cluster.conda)}"]
    if cluster.image:
        lines.append('mkdir -p "$(dirname "$out")"')  # Pyxis mounts only what exists
        lines += ["container=(", *(f"    {word}" for word in _container(job, cluster)), ")"]
    return lines


def _container(job: JobSpec, cluster: Cluster) -> list[str]:
    shared = [Path.cwd()]
    if job.out and not job.out.resolve().parent.is_relative_to(Path.cwd()):
        shared.append(job.out.resolve().parent)
    if any(set(str(path)) & {",", ":"} for path in shared):
        raise UsageError(f"--image: Pyxis cannot mount a path with a comma or colon: {shared[-1]}")
    mounts = [*(f"{path}:{path}" for path in shared), *cluster.mount]
    # An image's own variables win over the job's unless they are named here.
    names = ["MASTER_ADDR", "MASTER_PORT", *NETWORKS[cluster.network]]
    return [  # with no --container-name, since Pyxis would leave that container on every node
        f"--container-image={quote(str(cluster.image))}",
        f"--container-mounts={quote(','.join(mounts))}",
        '--container-workdir="$PWD"',
        f"--container-env={','.join(names)}",
    ]


def _rendezvous(cluster: Cluster) -> list[str]:
    first_node = '"$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"'
    address = "127.0.0.1" if cluster.nodes == 1 else first_node
    return [f"export MASTER_ADDR={address}", "export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))"]


def _run_options(job: JobSpec, nproc: int) -> list[str]:
    options = ["--nproc", str(nproc), "--profiler", job.profiler]
    if job.steps:
        options += ["--steps", f"{job.steps.start}:{job.steps.stop}"]
    if job.ranks:
        options += ["--ranks", format_ranks(job.ranks, most=len(job.ranks)).replace(" ", "")]
    if job.hang_after:
        options += ["--hang-after", f"{job.hang_after:g}"]
    for name in ("stop_after", "step_function", "log", "flops_per_step", "peak_flops"):
        if given := getattr(job, name):
            options += [f"--{name.replace('_', '-')}", str(given)]
    for field in fields(job):  # each switch has the flag of its name
        value = getattr(job, field.name)
        if isinstance(value, bool) and value != field.default:
            options.append(("--" if value else "--no-") + field.name.replace("_", "-"))
    return options
