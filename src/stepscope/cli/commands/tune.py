"""`stepscope tune`: from an unchanged training script to a proved patch."""

import signal
import sys
from collections.abc import Collection, Sequence
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING

from click import IntRange, argument, command, option

from stepscope.cli import options
from stepscope.common.errors import UsageError

if TYPE_CHECKING:
    from stepscope.common.records.tuning import Tuning


@command(
    short_help="Try fixes on a script, prove them, and write a patch.",
    context_settings={"allow_interspersed_args": False, "show_default": True},
)
@argument("program", metavar="-- SCRIPT ARGS", nargs=-1)
@option("-m", "module", is_flag=True, help="SCRIPT is a module, as in python -m.")
@options.new_folder
@option("--nproc", metavar="N", type=IntRange(1), help="Run N ranks under torchrun.")
@option("--budget", metavar="SECONDS", type=float, default=900, help="The most time to take.")
@option("--patch", metavar="FILE", type=options.PATH, help="Prove this edit of your own instead.")
@option("--only", metavar="FIX", multiple=True, help="Try only this fix. Repeatable.")
@options.network
@options.json
def tune(
    program: Sequence[str],
    module: bool,
    out: Path | None,
    nproc: int | None,
    budget: float,
    patch: Path | None,
    only: Sequence[str],
    network: bool,
    json: bool,
) -> None:
    """Try fixes on a script, and write a patch of those that are faster and train the same.

    The script runs many times, a few steps each. What it writes to files is thrown away.

    \b
    stepscope tune -- train.py --lr 3e-4
    stepscope tune --patch attention.patch -- train.py
    """
    words = ["-m", *program] if module else list(program)
    tuning = run_tuning(
        words, out, nproc=nproc, budget=budget, patch=patch, only=only, online=network
    )
    if json:
        import msgspec

        from stepscope.render.formats import as_json

        print(as_json(msgspec.to_builtins(tuning)))
    else:
        show(tuning)
    if tuning.ended == "interrupted":
        sys.exit(128 + signal.SIGINT)


def run_tuning(
    program: list[str],
    out: Path | None,
    *,
    budget: float,
    nproc: int | None = None,
    patch: Path | None = None,
    only: Collection[str] = (),
    online: bool = False,
) -> "Tuning":
    if sys.platform != "linux":
        raise UsageError("stepscope tune needs Linux, where it can protect your files from trials")
    from stepscope.launch import folder as folders
    from stepscope.launch.folder import find_member
    from stepscope.launch.job import JobSpec, say
    from stepscope.render.html.answers import tuning_page
    from stepscope.render.terminal.answers import trial_line
    from stepscope.tuning import patches
    from stepscope.tuning.fixes import FIXES
    from stepscope.tuning.runs import Runner
    from stepscope.tuning.tuner import Tuner

    if program in ([], ["-m"]):
        raise UsageError("name the script to tune, as in: stepscope tune -- train.py ARGS")
    JobSpec(program=program).command()
    if not 0 < budget < inf:
        raise UsageError(f"--budget takes seconds, more than 0, not {budget:g}")
    names = [fix.name for fix in FIXES]
    if unknown := [name for name in only if name not in names]:
        raise UsageError(f"--only takes one of {', '.join(names)}; not {unknown[0]!r}")
    if only and patch:
        raise UsageError("choose one of --only and --patch")
    if (member := find_member()).count > 1 or member.under_torchrun:
        raise UsageError("start stepscope tune once, on one machine; --nproc starts the ranks")
    own = patches.applied(patch) if patch else None
    folder = folders.claim(out, member)
    folders.leave(folder, member)
    say(f"tuning for up to {budget:g} s, in {folder}; Ctrl-C gives the result so far")
    runner = Runner(program, nproc, folder, budget, online)

    def progress(message: str) -> None:
        say(f"[{budget - runner.seconds_left:3.0f} s] {message}")

    tuner = Tuner(
        runner=runner,
        folder=folder,
        progress=progress,
        on_trial=lambda trial: progress(trial_line(trial)),
    )
    tuning = tuner.tune(only, own)
    folders.write_whole(folder / "tuning.html", tuning_page(tuning, folder))
    say(f"the trials and the patch are shown in {folder / 'tuning.html'}")
    return tuning


def show(tuning: "Tuning") -> None:
    from stepscope.render.terminal.answers import tuning_view
    from stepscope.render.terminal.console import console

    console().line()
    console().print(tuning_view(tuning), soft_wrap=True)
