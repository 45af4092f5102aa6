"""Ends a run: prints its report and leaves it in its folder, which is this module's argument."""

import io
import json
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from stepscope.common.errors import StepscopeError
from stepscope.common.secrets import mask
from stepscope.common.text import plural
from stepscope.launch import failures, manifest, nsight, sightings
from stepscope.launch.folder import write_whole
from stepscope.launch.job import say
from stepscope.live.meter.output import ADDRESS

_VERDICT = "perf/verdict"
_TEXT_WIDTH = 100


def _send_report(folder: Path) -> None:
    """Adds the verdict and the page to the script's run in its tracker, as `run --log` asks."""
    if not (folder / ADDRESS).exists():
        return
    address = json.loads((folder / ADDRESS).read_text())
    verdict = json.loads((folder / "report.json").read_text())["verdict"]
    name = address.pop("tracker")
    try:
        send = {"wandb": _to_wandb, "tensorboard": _to_tensorboard, "mlflow": _to_mlflow}[name]
        send(address, verdict, folder / "report.html")
    except Exception as error:  # noqa: BLE001 (each tracker has errors of its own)
        say(mask(f"the report did not reach {name}: {error!r}"))


def _to_wandb(address: dict[str, Any], verdict: str, page: Path) -> None:
    """A summary has no step, and nothing of this process may replace what the script recorded."""
    wandb = import_module("wandb")
    unrecorded = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}
    settings = wandb.Settings(silent=True, console="off", x_update_finish_state=False, **unrecorded)
    resume = "must" if address["mode"] == "online" else None
    with wandb.init(**address, resume=resume, settings=settings) as run:
        run.summary[_VERDICT] = verdict
        run.summary["perf/report"] = wandb.Html(page.read_text(), inject=False)


def _to_tensorboard(address: dict[str, Any], verdict: str, page: Path) -> None:
    """TensorBoard shows no page, so it gets the page's path."""
    with import_module("torch.utils.tensorboard").SummaryWriter(address["dir"]) as writer:
        writer.add_text(_VERDICT, f"{verdict}\n\nThe full report is `{page}`.")


def _to_mlflow(address: dict[str, Any], verdict: str, page: Path) -> None:
    client = import_module("mlflow").MlflowClient(address["uri"])
    client.set_tag(address["id"], _VERDICT, verdict)
    client.log_artifact(address["id"], str(page), "stepscope")


def finish(folder: Path, *, goes_on: bool = False) -> None:
    """Says what is missing rather than raising. `goes_on`: the script left processes running."""
    try:
        nsight.finish_exports(folder)
        has_traces = any(folder.glob("steps_*")) or any(folder.glob("*.sqlite"))
        steps = max(map(_logged_steps, folder.glob("meter_rank_*.jsonl")), default=0)
        run = manifest.read(folder)
        has_snapshots = any(folder.glob("*memory_rank_*.pickle"))
        if goes_on:
            say(f"the script left processes running; if they train, use `stepscope watch {folder}`")
        if not (steps or has_traces or has_snapshots or failures.has_failed(folder)):
            rule = "" if goes_on else f" {sightings.why_no_step(folder, run.get('step_function'))}"
            say(f"no step was recorded, so there is no report.{rule}")
            return
        ran_out = any(folder.glob("out_of_memory_rank_*"))
        has_window = run.get("profiler", "none") != "none"
        if has_window and (steps or has_traces) and not (ran_out or goes_on):
            _explain_window(*run["window"], steps=steps, has_traces=has_traces)
        write_report(folder, shown=True)
        say(f"the full report is {folder / 'report.html'}")
        _send_report(folder)
    except (StepscopeError, OSError) as error:
        say(f"no report: {error}")


def _logged_steps(log: Path) -> int:
    from stepscope.readers import meter_log

    try:
        return len(meter_log.read(log).steps)
    except StepscopeError:  # the report warns of it
        return 0


def _explain_window(first: int, stop: int, *, steps: int, has_traces: bool) -> None:
    if has_traces and steps >= stop:
        return
    ended = f"the script ended after {plural(steps, 'logged step')}"
    if has_traces:
        say(f"{ended}, inside the window {first}:{stop}, so the capture may be short")
    elif steps <= first:
        say(f"{ended}, before the window {first}:{stop}, so there is no trace; lower --steps")
    else:
        say(f"{ended}, but no rank left a trace of the window {first}:{stop}")


def write_report(folder: Path, *, shown: bool = False) -> None:
    """A report is `shown` first, so that a disk that cannot be written costs only the files."""
    from rich.console import Console

    from stepscope.analysis.documents.report import FlopOptions, full_report
    from stepscope.render.formats import as_json
    from stepscope.render.html import report_page
    from stepscope.render.terminal.console import console, warn
    from stepscope.render.terminal.report import report_view
    from stepscope.store.loading import read_job

    loaded = read_job([folder])
    document = full_report(loaded, FlopOptions())
    view = report_view(document, loaded.top_table(), loaded.top_layers())
    if shown:
        with suppress(OSError, SystemExit):  # Rich exits when the reader has gone, as `head` does
            console().line()
            console().print(view)
            warn(document.warnings)
    text = io.StringIO()
    plain = Console(file=text, width=_TEXT_WIDTH, color_system=None, highlight=False)
    plain.print(view)
    warn(document.warnings, plain)
    write_whole(folder / "report.json", as_json(document) + "\n")
    write_whole(folder / "report.txt", text.getvalue())
    write_whole(folder / "report.html", report_page(loaded, document))


if __name__ == "__main__":
    finish(Path(sys.argv[1]).resolve())
