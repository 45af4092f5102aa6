"""`stepscope export`."""

import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Unpack

from click import command, option

from stepscope.cli import options
from stepscope.common.text import format_ranks, parse_ranks, parse_steps, printable


@command(short_help="Write one small, aligned trace for Perfetto.")
@options.paths
@option(
    "--out",
    "-o",
    metavar="FILE",
    type=options.PATH,
    required=True,
    help="The trace to write; .gz packs it.",
)
@option("--steps", metavar="A:B", help="The steps numbered from A up to, not with, B.")
@option("--ranks", metavar="LIST", help="Such as 0,2,8-15.")
@option("--open", "serve", is_flag=True, help="Serve the file to ui.perfetto.dev until Ctrl-C.")
@options.reading
def export(
    paths: Sequence[Path],
    out: Path,
    steps: str | None,
    ranks: str | None,
    serve: bool,
    **reading: Unpack[options.Reading],
) -> None:
    """Write chosen steps and ranks as one clock-aligned trace for Perfetto."""
    window = None if steps is None else parse_steps(steps)
    numbers = None if ranks is None else parse_ranks(ranks)
    from stepscope.analysis.documents.export import plan_export
    from stepscope.cli.reading import opened
    from stepscope.render.perfetto.layout import chrome_trace, gzipped
    from stepscope.render.terminal.console import warn
    from stepscope.store.output import write_output

    with opened(paths, reading, keep_events=True) as loaded:
        loaded = loaded.with_all_captures if window else loaded
        done = plan_export(loaded, window, numbers, reading["marker"])
    chunks = chrome_trace(done.exhibits)
    packed = gzipped(chunks) if out.suffix.lower() == ".gz" else chunks
    write_output(out, packed, loaded.inputs, is_export=True)
    warn(done.notices)
    warn(loaded.job.notices)
    what = f"steps {done.steps.start}:{done.steps.stop}" if done.steps else "all"
    summary = f"Wrote {out}: {what} of rank {format_ranks(done.ranks, 8)}."
    if any(out.resolve().is_relative_to(path.resolve()) for path in paths):
        summary += " It lies among the profiles: move it before you read their folder again."
    print(printable(summary), file=sys.stderr)
    if serve:
        _serve(out)


def _serve(file: Path) -> None:
    from stepscope.render.perfetto.serving import TraceServer

    with suppress(KeyboardInterrupt), TraceServer(file) as server:
        tunnel = f"ssh -N -L {server.port}:127.0.0.1:{server.port} {socket.gethostname()}"
        print(f"Open {server.link}")
        print(f"If your browser is on another machine, first run there: {tunnel}")
        print("Serving until Ctrl-C.", flush=True)
        server.serve_forever()
