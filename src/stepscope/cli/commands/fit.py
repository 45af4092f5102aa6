"""`stepscope fit`: a script's memory and step time on a GPU that is not at hand."""

from collections.abc import Sequence
from pathlib import Path

from click import IntRange, argument, command, option

from stepscope.cli import options
from stepscope.common.errors import UsageError


@command(
    short_help="Tell whether a script fits a GPU, and how fast it would be.",
    context_settings={"allow_interspersed_args": False, "show_default": True},
)
@argument("program", metavar="-- SCRIPT ARGS", nargs=-1)
@option("-m", "module", is_flag=True, help="SCRIPT is a module, as in python -m.")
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
    from stepscope.launch.folder import find_member
    from stepscope.launch.job import JobSpec, say
    from stepscope.render.formats import as_json
    from stepscope.render.html.answers import fit_page
    from stepscope.render.terminal.answers import fit_view
    from stepscope.render.terminal.console import console
    from stepscope.sizing.sizer import Sizer
    from stepscope.virtual_gpu.launching import built_folder

    words = ["-m", *program] if module else list(program)
    if words in ([], ["-m"]):
        raise UsageError("name the script, as in: stepscope fit --gpu H100 -- train.py ARGS")
    JobSpec(program=words, step_function=step_function).command()
    names = dict.fromkeys(peaks.find_hardware(model)[0] for model in models)
    if (member := find_member()).count > 1 or member.under_torchrun or "torchrun" in words[0]:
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
