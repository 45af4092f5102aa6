"""A running job on one screen."""

from collections.abc import Iterator
from itertools import pairwise

from rich.console import RenderableType
from rich.text import Text

from stepscope.analysis.documents.watch import RECENT_STEPS, StepCurve, Watch, WatchedRank
from stepscope.common.metrics import in_words
from stepscope.common.text import amount, format_bytes, format_rate, format_seconds, plural
from stepscope.render.cells import UNKNOWN, duration, one_line, percent, plain
from stepscope.render.terminal.console import LABEL_CELLS, in_sections, labelled
from stepscope.render.terminal.listings import columns_view
from stepscope.render.terminal.report import region_words

_STYLES = {"running": "bold green", "finished": "bold", None: "bold"}
_STALE_S = 10
_CHART_ROWS = 4
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_PROBLEMS, _RANKS, _EVENTS = 3, 4, 5


def watch_view(watch: Watch, width: int) -> RenderableType:
    return in_sections(
        [*_state(watch), *(plain(problem, "yellow") for problem in watch.problems[:_PROBLEMS])],
        _figures(watch),
        _chart(watch.curve, width - LABEL_CELLS),
        _ranks(watch, width),
        _events(watch),
    )


def _state(watch: Watch) -> Iterator[Text]:
    facts = [f"step {watch.step:,}"] if watch.step is not None else []
    facts += [plural(len(watch.ranks), "rank")] if watch.ranks else []
    line = Text.assemble(
        (watch.status or "unknown", _STYLES.get(watch.status, "bold red")),
        plain(f"  {watch.folder}  {', '.join(facts)}"),
    )
    if watch.age_s is not None:
        is_stale = watch.age_s > _STALE_S and not watch.ended
        line.append(f"  data {_age(watch.age_s)} old", "bold yellow" if is_stale else "dim")
    yield line
    if watch.status not in ("running", "finished") or watch.step is None:
        yield plain(f"{watch.answer[0].upper()}{watch.answer[1:]}.", "bold")


def _age(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else format_seconds(seconds)


def _figures(watch: Watch) -> Iterator[Text]:
    times, rows = watch.step_time_ms, {}
    if times.mean:
        spread = f"median {duration(times.median)}, mean {duration(times.mean)}"
        rows["Step time"] = f"{spread}, over the last {RECENT_STEPS} steps or fewer"
        if (waiting := watch.metrics["input_wait_ms"]) is not None:
            share = waiting / times.mean
            rows["Input"] = f"{duration(waiting)} of waiting a step ({share:.0%})"
            rows["Input"] += ", as a mean over the ranks" if watch.ranks[1:] else ""
    rates = [(watch.tokens_per_s, "tokens"), (watch.samples_per_s, "samples")]
    speeds = [f"{format_rate(rate)} {unit}/s" for rate, unit in rates if rate]
    if watch.mfu is not None:
        speeds.append(f"MFU {percent(watch.mfu)}")
    elif watch.model_flops_per_s:
        speeds.append(f"{amount(watch.model_flops_per_s, 'FLOP/s')} a rank, with no peak for MFU")
    rows["Throughput"] = ", ".join(speeds)
    if peak := watch.metrics["peak_memory_bytes"]:
        size = watch.device_memory_bytes
        whole = f" of {format_bytes(size)} ({peak / size:.0%})" if size else ""
        rows["Memory"] = f"peak {format_bytes(peak)}{whole}"
    others = in_words(watch.metrics, times.mean or 0, but=("input_wait_ms", "peak_memory_bytes"))
    rows["Also"] = ", ".join(others)
    rows["Regions"] = region_words(watch.regions)
    yield from (labelled(label, text) for label, text in rows.items() if text)


def _chart(curve: StepCurve, width: int) -> Iterator[Text]:
    """Bars of the usual step, from zero. A caret marks where some step took twice as long."""
    if len(curve.step) < 2 or width < LABEL_CELLS:
        return
    count = min(len(curve.step), width)
    spans = list(pairwise(len(curve.step) * at // count for at in range(count + 1)))
    usual = [sorted(curve.median_ms[a:b])[(b - a - 1) // 2] for a, b in spans]
    top, around = max(usual), [max(usual[max(at - 1, 0) : at + 2]) for at in range(count)]
    pairs = zip(spans, around, strict=True)
    spikes = "".join("^" if max(curve.max_ms[a:b]) >= 2 * ms else " " for (a, b), ms in pairs)
    if spikes.strip():
        yield Text(f"{'spikes ':>{LABEL_CELLS}}", "dim") + Text(spikes.rstrip(), "yellow")
    for row in reversed(range(_CHART_ROWS)):
        heights = (max(round(ms / top * _CHART_ROWS * 8), 1) - row * 8 for ms in usual)
        label = {_CHART_ROWS - 1: f"{duration(top)} ", 0: "0 "}.get(row, "")
        bars = "".join(_EIGHTHS[min(max(height, 0), 8)] for height in heights)
        yield Text.assemble((f"{label:>{LABEL_CELLS}}", "dim"), (bars.rstrip(), "cyan"))
    first, last = f"{curve.step[0]:,}", f" {curve.step[-1]:,}"
    yield Text(f"{'step ':>{LABEL_CELLS}}{first}{last:>{max(count - len(first), 0)}}", "dim")


def _ranks(watch: Watch, width: int) -> Iterator[Text]:
    if len(watch.ranks) < 2:
        return

    def urgency(rank: WatchedRank) -> tuple[bool, float]:
        is_silent = (rank.age_s or 0) > (watch.age_s or 0) + _STALE_S
        return not is_silent, -(rank.late_ms or 0) - (rank.step_time_ms or 0)

    rows = [
        [
            str(rank.rank),
            rank.host or UNKNOWN,
            UNKNOWN if rank.step is None else f"{rank.step:,}",
            *map(duration, (rank.step_time_ms, rank.late_ms, rank.input_wait_ms)),
            format_bytes(rank.peak_memory_bytes) if rank.peak_memory_bytes else UNKNOWN,
            UNKNOWN if rank.age_s is None else _age(rank.age_s),
            rank.phase or "",
        ]
        for rank in sorted(watch.ranks, key=urgency)[:_RANKS]
    ]
    headers = ["rank", "host", "step", "time", "late by", "input", "memory", "age", "state"]
    yield Text("Slowest ranks", "bold")
    yield columns_view(headers, rows, [name in ("host", "state") for name in headers], width)


def _events(watch: Watch) -> Iterator[Text]:
    events = [event for event in watch.events if event.message not in watch.problems]
    if events:
        yield Text("Recent events", "bold")
    for event in events[-_EVENTS:]:
        step = "" if event.step is None else f"{event.step:,}"
        yield one_line(f"{step:>{LABEL_CELLS - 2}}  {event.message}")
