"""Self-contained pages: templates, with their styles, scripts and data inlined."""

import base64
import hashlib
import html
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib.resources import files
from importlib.util import cache_from_source
from pathlib import Path

import jinja2
import msgspec
from isal import isal_zlib
from markupsafe import Markup, escape

from stepscope import __version__
from stepscope.analysis.documents.diff import Diff
from stepscope.analysis.documents.report import Report
from stepscope.analysis.loaded import LoadedJob
from stepscope.analysis.measure.goodput import NAMES
from stepscope.common.causes import PARTS, part_of
from stepscope.common.metrics import FIGURES
from stepscope.common.text import (
    amount,
    format_range,
    format_ranks,
    format_rate,
    format_seconds,
    plural,
    printable,
)
from stepscope.render import cells
from stepscope.render.page import PageData
from stepscope.render.page.content import diff_content, report_content

_FRAME_FOLDER = re.compile(r"/(?<![\w.+/<]/)(?:[\w.+@~-]++/)+(?=[\w.-]+\.py(?:[(:]\d|: ))")
_STYLES = ("page", "summary", "tables", "charts", "timeline")
_SCRIPTS = (
    *("core", "plot", "charts", "heat", "schedule", "tables"),
    *("tracks", "painter", "panel", "timeline", "timeline_input", "navigation", "main"),
)
_MOST_BYTES = 5_000_000
_ROOMS = (1, 1 / 2, 1 / 8)  # shares of the budgets, which are for names as they usually are


def report_page(loaded: LoadedJob, report: Report) -> str:
    return render_page("report.html", partial(report_content, loaded, report))


def diff_page(before: LoadedJob, after: LoadedJob, diff: Diff) -> str:
    return render_page("diff.html", partial(diff_content, before, after, diff))


def render_page(template: str, gather: Callable[[float], PageData]) -> str:
    for room in _ROOMS:
        content = gather(room)
        packed = _without_folders(msgspec.json.encode(content.pop("packed")).decode()).encode()
        content["packed"] = base64.b64encode(isal_zlib.compress(packed)).decode()
        content["digest"] = isal_zlib.crc32(packed)
        page = _without_folders(_environment().get_template(template).render(content))
        if len(page.encode()) < _MOST_BYTES:
            break
    return page


def _without_folders(text: str) -> str:
    return _FRAME_FOLDER.sub("", text)


def notebook_view(page: str) -> str:
    """The page in a frame that can reach neither the notebook nor its server."""
    return (
        f'<iframe title="stepscope report" sandbox="allow-scripts" srcdoc="{html.escape(page)}" '
        'style="width: 100%; height: 820px; border: 0"></iframe>'
    )


class _Bytecode(jinja2.FileSystemBytecodeCache):
    """Keeps compiled templates where and when Python keeps its compiled modules."""

    def dump_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        if not sys.dont_write_bytecode:
            with suppress(OSError):
                super().dump_bytecode(bucket)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # a template runs once, so folding its constants only costs time
        bytecode_cache=_Bytecode(
            str(Path(cache_from_source(__file__)).parent),
            f"%s.stepscope-{__version__}.jinja-{jinja2.__version__}.{sys.implementation.cache_tag}",
        ),
    )
    script = "\n".join(_source(f"scripts/{name}.js") for name in _SCRIPTS)
    environment.globals |= {
        "version": __version__,
        "PARTS": PARTS,
        "FIGURES": FIGURES,
        "WALL_TIME": NAMES,
        "part_of": part_of,
        "style": Markup("\n".join(_source(f"styles/{name}.css") for name in _STYLES)),
        "script": Markup(script),
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "cell": cells.cell,
    }
    environment.filters |= {
        "duration": cells.duration,
        "between": lambda ms: format_range(*ms),
        "seconds": format_seconds,
        "percent": cells.percent,
        "amount": amount,
        "warning_line": cells.warning_line,
        "ranks": format_ranks,
        "plural": plural,
        "rate": format_rate,
        "prose": _prose,
        "json": _json,
    }
    return environment


def _source(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _printable(value: object) -> object:
    return printable(value) if type(value) is str else value


def _prose(text: str) -> Markup:
    """Sentences are written for the terminal, where backticks stand round code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(printable(text)))))


def _json(value: object) -> Markup:
    """Encodes JSON with no "<" in it, so that nothing can end the script element around it."""
    return Markup(msgspec.json.encode(value).decode().replace("<", r"\u003c"))
