"""The commands that try a script for a few steps, and throw its files away: tune and fit."""

import signal
import sys
from collections.abc import Sequence
from math import inf
from pathlib import Path

from click import IntRange, command, option

from stepscope.cli import options
from stepscope.common.errors import UsageError


@command(
    short_help="Try fixes on a script, prove them, and write a patch.",
    context_settings=options.OF_SCRIPTS,
)
@options.script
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
    if sys.platform != "linux":
        raise UsageError("stepscope tune needs Linux, where it can protect your files from trials")
    import msgspec

    from stepscope.launch import folder as folders
    from stepscope.launch.job import JobSpec, say
    from stepscope.render.formats import as_json
    from stepscope.render.html.answers import tuning_page
    from stepscope.render.terminal.answers import trial_line, tuning_view
    from stepscope.render.terminal.console import console
    from stepscope.tuning import patches
    from stepscope.tuning.fixes import FIXES
    from stepscope.tuning.runs import Runner
    from stepscope.tuning.tuner import Tuner

    if not program:
        raise UsageError("name the script to tune, as in: stepscope tune -- train.py ARGS")
    words = options.script_words(program, module)
    JobSpec(program=words).command()
    if not 0 < budget < inf:
        raise UsageError(f"--budget takes seconds, more than 0, not {budget:g}")
    names = [fix.name for fix in FIXES]
    if unknown := [name for name in only if name not in names]:
        raise UsageError(f"--only takes one of {', '.join(names)}; not {unknown[0]!r}")
    if only and patch:
        raise UsageError("choose one of --only and --patch")
    if (member := folders.find_member()).count > 1 or member.under_torchrun:
        raise UsageError("start stepscope tune once, on one machine; --nproc starts the ranks")
    own = patches.applied(patch) if patch else None
    folder = folders.claim(out, member)
    folders.leave(folder, member)
    say(f"tuning for up to {budget:g} s, in {folder}; Ctrl-C gives the result so far")
    runner = Runner(words, nproc, folder, budget, network)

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
    if json:
        print(as_json(msgspec.to_builtins(tuning)))
    else:
        console().line()
        console().print(tuning_view(tuning), soft_wrap=True)
    if tuning.ended == "interrupted":
        sys.exit(128 + signal.SIGINT)


@command(
    short_help="Tell whether a script fits a GPU, and how fast it would be.",
    context_settings=options.OF_SCRIPTS,
)
@options.script
@option("--gpu", "models", metavar="NAME", multiple=True, required=True, help="Repeatable.")
@option("--gpus", metavar="N", type=IntRange(1, 1 << 17), default=1, help="The job's ranks.")
@option("--step-function", metavar="MODULE:NAME", help="Each call of this function is a step.")
@options.new_folder
@options.network
@options.json
def fit(
    program: Sequence[str],
    module: bool,
    models: Sequence[str],
    gpus: int,
    step_function: str | None,
    out: Path | None,
    network: bool,
    json: bool,
) -> None:
    """Run a few steps on a virtual GPU, for the memory and the step time on the real one.

    With {} among the arguments, find the largest whole number that fits there. What the script
    writes to files is thrown away.

    \b
    stepscope fit --gpu H100 -- train.py
    stepscope fit --gpu A100-40GB --gpu L40S --gpus 8 -- train.py --batch {}
    """
    import msgspec

    from stepscope.common import peaks
    from stepscope.launch import folder as folders
    from stepscope.launch.job import JobSpec, say
    from stepscope.render.formats import as_json
    from stepscope.render.html.answers import fit_page
    from stepscope.render.terminal.answers import fit_view
    from stepscope.render.terminal.console import console
    from stepscope.sizing.sizer import Sizer
    from stepscope.virtual_gpu import built_folder

    if not program:
        raise UsageError("name the script, as in: stepscope fit --gpu H100 -- train.py ARGS")
    words = options.script_words(program, module)
    JobSpec(program=words, step_function=step_function).command()
    names = dict.fromkeys(peaks.find_hardware(model)[0] for model in models)
    if (
        (member := folders.find_member()).count > 1
        or member.under_torchrun
        or "torchrun" in words[0]
    ):
        raise UsageError("start stepscope fit once, on the script itself; --gpus gives the ranks")
    built_folder()
    folder = folders.claim(out, member)
    folders.leave(folder, member)
    passed_on = [f"--step-function={step_function}"] if step_function else []
    sizers = [
        Sizer(words, n, gpus, passed_on, folder / n.replace(" ", "_"), say, network) for n in names
    ]
    answers = [sizer.size() for sizer in sizers]
    text = as_json(msgspec.to_builtins(answers if len(models) > 1 else answers[0]))
    folders.write_whole(folder / "fit.json", text)
    shown = [(answer, sizer.snapshot) for answer, sizer in zip(answers, sizers, strict=True)]
    folders.write_whole(folder / "fit.html", fit_page(shown, folder))
    say(f"the memory is shown in {folder / 'fit.html'}")
    if json:
        print(text)
    else:
        console().print(fit_view(answers), soft_wrap=True)
