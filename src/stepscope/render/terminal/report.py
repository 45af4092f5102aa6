"""The report on one screen, whatever the number of ranks."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath

import polars as pl
from rich.console import Group, RenderableType
from rich.text import Text

from stepscope.analysis.documents.report import Report, StepsReport
from stepscope.analysis.documents.summary import summarise
from stepscope.analysis.findings.finding import Finding
from stepscope.analysis.findings.kinds.failure import KINDS
from stepscope.analysis.job.memory import Overview
from stepscope.analysis.loaded import TOP_ROWS
from stepscope.analysis.measure.goodput import NAMES, USEFUL, Goodput
from stepscope.analysis.measure.hangs.crash import Crash, ranks
from stepscope.analysis.measure.hangs.hang import Hang, RankGroup
from stepscope.analysis.measure.meter import MeteredRegion
from stepscope.common.causes import PARTS
from stepscope.common.text import format_bytes, format_range, format_ranks, format_seconds, plural
from stepscope.render.cells import duration, one_line, percent, plain
from stepscope.render.terminal.console import Indented, clipped, in_sections, labelled

_FINDINGS = 3
_CLASSES = 4
_FUNCTIONS = 2
_BAR_CELLS = 36
_EIGHTHS = " ▏▎▍▌▋▊▉"

_GROUPS = 6
_ATTEMPTS = 3

_PATTERNS, _RECOMPILES, _REGIONS = 3, 3, 5
_SLIGHT_SHARE = 0.005  # of the run's time


def report_view(
    report: Report, top: pl.DataFrame | None, layers: pl.DataFrame | None = None
) -> RenderableType:
    """`top` is the kernels table, or the operators table where there is no device."""
    if report.memory and report.lead.is_memory:
        opening = f"{report.lead.headline} {report.memory.summary}".lstrip()
        times = headline(report) if report.step_time_ms.count else ()
        return Group(plain(opening, "bold"), *times, *_memory_details(report.memory))
    shown, has_failed = report.findings[:_FINDINGS], report.status in ("hung", "failed")
    return in_sections(
        [Indented(plain(report.verdict, "bold"), lead=""), *_failures(report), *headline(report)],
        _wall_time(report.goodput),
        [*_breakdown(report), *_inside_compute(report)],
        _findings(report),
        history_lines(report, " ".join(f"{f.message} {f.evidence}" for f in shown)),
        _plan(report),
        _top(top) if top is not None and len(top) and not has_failed else (),
        _layers(layers) if layers is not None and len(layers) and not has_failed else (),
        _memory_sentences(report),
    )


def headline(report: StepsReport) -> Iterator[Text]:
    if not report.ranks:
        return
    summary, meter = summarise(report), report.meter
    rates, peak = summary.throughput.line, summary.memory.line
    lines = {
        summary.step_time.label: [summary.step_time.line],
        "Measured": summary.scope,
        "Layout": [summary.layout],
        "Throughput" if rates else "Memory": [rates, peak],
        "FLOPs": [summary.flops.line],
        "Also": summary.other_metrics,
        "Own cost": [summary.own_cost],
    }
    for label, parts in lines.items():
        if any(parts):
            yield _labelled(label, ", ".join(filter(None, parts)))
    yield from (_labelled(*note) for note in summary.notes)
    if meter and meter.regions and not report.iteration:
        yield _labelled("Regions", region_words(meter.regions))
    others = [f for f in report.functions if f.name != report.function]
    for function in others[:_FUNCTIONS]:
        calls = function.step_time_ms
        text = f"median {duration(calls.median)} over {plural(calls.count, 'call')}"
        yield _labelled("Function", f"{function.name}: {text}")


def _labelled(label: str, text: str) -> Text:
    return clipped(labelled(label, text))


def bar(share: float, part: str) -> Text:
    full, rest = divmod(round(share * _BAR_CELLS * 8), 8)
    return Text(("█" * full + _EIGHTHS[rest]).rstrip(), PARTS.get(part, PARTS["other"]).colour)


def _breakdown(report: Report) -> Iterator[RenderableType]:
    parts = {part: ms for part, ms in report.step_breakdown_ms.items() if ms}
    if not parts or report.step_breakdown_ms["compute"] is None:
        return
    total = sum(parts.values())
    if report.step_time_from == "meter":
        yield one_line(f"The mean step ({duration(total)})", "bold")
    for part, ms in parts.items():
        line = Text(f"{part:<14}{duration(ms):>9} {percent(ms / total):>6}  ")
        line += bar(ms / total, part)
        line.rstrip()
        yield line


def _inside_compute(report: Report) -> Iterator[Text]:
    shown = [each for each in report.classes[:_CLASSES] if each.share >= 0.005]
    if any(each.name != "other" for each in shown):
        yield _labelled("Compute", ", ".join(f"{each.name} {each.share:.0%}" for each in shown))
    if report.tensor_core_share is not None:
        yield _labelled("", f"{report.tensor_core_share:.0%} of matmul time is on tensor cores")
    if report.bound and not report.bound.by:  # else the verdict names the limit
        yield _labelled("Bound", report.bound.message.removeprefix("bound "))


def _plan(report: Report) -> Iterator[RenderableType]:
    if not report.plan:
        return
    now = duration(report.step_time_ms.mean)
    yield one_line(f"Plan, from {now} (each line includes the fixes above it)", "bold")
    failed = len(report.findings) - len(_other_findings(report))
    for step in report.plan:
        is_shown = step.finding is not None and step.finding < failed + _FINDINGS
        fix = f"see {(step.finding or 0) + 1 - failed}" if is_shown else step.fix
        title = step.kind.replace("_", " ")
        yield Indented(plain(f"{title}: {fix}"), lead=f"{duration(step.predicted_ms):>10}  ")


def _findings(report: Report) -> Iterator[RenderableType]:
    findings, rank_count = _other_findings(report), summarise(report).rank_count
    for number, finding in enumerate(findings[:_FINDINGS], 1):
        title = finding.kind.replace("_", " ")
        if finding.saving_range_ms:
            how = "by replay" if finding.saving_from == "replay" else "estimated"
            title += f": saves {format_range(*finding.saving_range_ms)} ({how})"
        if 0 < len(finding.ranks) < rank_count:
            title += f", rank {format_ranks(finding.ranks)}"
        yield one_line(f"{number}. {title}", "bold")
        evidence = plain("; ".join(map(str, finding.evidence)), "dim")
        if report.lead.finding is not None and finding is report.findings[report.lead.finding]:
            yield Indented(evidence, 3)
        elif number == 1:
            yield from (Indented(plain(finding.message)), Indented(evidence, 3))
        else:  # the others get less room, so that all fits one screen
            subject = plain(finding.message.removesuffix("."))
            room = 1 if number > 2 and finding.saving_ms else 2
            yield Indented(Text.assemble(subject, "; ", evidence), room, kept=len(subject))
        label = "Next" if finding.fix.is_next_step else "Fix"
        yield Indented(plain(f"{label}: {finding.fix.text}"))
        if number == 1 and finding.saving_ms and finding.assumption:
            yield Indented(plain(f"Assumed: {finding.assumption}.", "dim"))
    if rest := findings[_FINDINGS:]:
        kinds = ", ".join(dict.fromkeys(finding.kind for finding in rest))
        yield one_line(f"{len(rest)} more with --json or --html: {kinds}", "dim")


def _top(table: pl.DataFrame) -> Iterator[RenderableType]:
    are_kernels = "short_name" in table.columns
    name, time = ("short_name", "total_ms") if are_kernels else ("name", "self_ms")
    heading = "Top kernels" if are_kernels else "Top operators, by self time"
    yield Text(f"{heading}, summed over all traced steps and ranks", "bold")
    for row in table.head(TOP_ROWS).iter_rows(named=True):
        figures = f"{percent(row['share']):>6} {duration(row[time]):>9} {row['count']:>7,}×"
        yield one_line(f"{figures}  {row[name]}")


def _layers(table: pl.DataFrame) -> Iterator[RenderableType]:
    yield Text(f"{'forward':>9} {'backward':>9}  Top layers, a profiled step", "bold")
    for row in table.head(TOP_ROWS).iter_rows(named=True):
        calls = f", {row['calls_per_step']:.3g} calls" if (row["calls_per_step"] or 0) > 1 else ""
        times = f"{duration(row['forward_ms']):>9} {duration(row['backward_ms']):>9}"
        yield one_line(f"{times}  {row['name']}{calls}")


def _failures(report: Report) -> Iterator[RenderableType]:
    """The verdict has given the first one's message."""
    found = [finding for finding in report.findings if finding.kind in KINDS]
    for finding in found:
        details = finding.details
        assert isinstance(details, Hang | Crash)
        if finding is not found[0]:
            yield plain(finding.message, "bold")
        if isinstance(details, Hang):
            yield from map(_group, details.groups[:_GROUPS])
            if rest := details.groups[_GROUPS:]:
                yield one_line(f"   {plural(len(rest), 'more group')} with --json", "dim")
        yield Indented(plain("; ".join(map(str, finding.evidence)), "dim"))
        yield Indented(plain(f"Fix: {finding.fix.text}"))
    if found and report.ranks:
        yield Text()


def _other_findings(report: Report) -> list[Finding]:
    return [finding for finding in report.findings if finding.kind not in KINDS]


def _group(group: RankGroup) -> RenderableType:
    doing = [f"in {group.place}"] if group.place else []
    if group.call:
        whom = f" for {format_ranks(group.waits_for)}" if group.waits_for else ""
        doing.append(f"waiting{whom} in {group.call}")
    elif group.culprit:
        doing.append("waiting for no rank")
    who = ranks(group.ranks)
    return Indented(plain(f"{who}: {', '.join(doing)}", "bold" if group.culprit else ""))


def _wall_time(goodput: Goodput | None) -> Iterator[RenderableType]:
    if not (goodput and goodput.is_notable):
        return
    title = f"Wall time {format_seconds(goodput.wall_s)}, {plural(goodput.restarts, 'restart')}"
    unit = "GPU hours" if goodput.on_gpus else "rank hours (GPU hours, on GPUs)"
    yield one_line(f"{title:<36}{'hours':>9}  {unit}", "bold")
    for part, seconds in {USEFUL: goodput.useful_s, **goodput.lost_s}.items():
        if seconds is None:
            yield one_line(f"{NAMES[part]:<19}{'unknown':>9}")
        elif seconds:
            share = percent(seconds / goodput.wall_s)
            hours = f"{_hours(seconds / 3600):>9}  {_hours(goodput.rank_hours[part] or 0):>9}"
            yield one_line(f"{NAMES[part]:<19}{format_seconds(seconds):>9} {share:>7}{hours}")
    earlier = list(enumerate(goodput.attempts[:-1], 1))
    for number, attempt in earlier[-_ATTEMPTS:]:
        yield one_line(f"Attempt {number} of {len(goodput.attempts)}: {attempt.ending}", "dim")


def _hours(hours: float) -> str:
    return f"{hours:,.{1 if hours >= 10 else 2 if hours >= 0.1 else 4}f}"


def history_lines(report: StepsReport, said: str = "") -> Iterator[Text]:
    """The costliest patterns and recompiles, less those that are in `said`."""
    least = _SLIGHT_SHARE * (report.step_time_ms.mean or 0)
    patterns = [
        each
        for each in report.history
        if each.summary not in said
        and (each.kind in ("shift", "drift", "periodic") or each.cost_ms >= least)
        and not (each.part == "compile" and report.recompiles)
    ]
    shown = sorted(patterns, key=lambda each: -abs(each.cost_ms))[:_PATTERNS]
    compiles = sorted(report.recompiles, key=lambda each: -each.cost_ms)[:_RECOMPILES]
    lines = [each.message for each in patterns if each in shown]
    lines += [each.message for each in report.recompiles if each in compiles]
    if lines:
        hidden = len(patterns) + len(report.recompiles) - len(lines)
        more = f" ({hidden:,} more in --json)" if hidden else ""
        yield Text.assemble(("History", "bold"), (more, "dim"))
    yield from (one_line(f"  {line}") for line in lines)


def region_words(regions: Sequence[MeteredRegion]) -> str:
    """The outermost, unless one of them wraps all the others."""
    outer = [each for each in regions if "/" not in each.name]
    if len(outer) <= 1:
        outer = [each for each in regions if each.name.count("/") == 1] or outer
    return ", ".join(f"{r.name} {duration(r.mean_ms)} ({r.share:.0%})" for r in outer[:_REGIONS])


def _memory_sentences(report: Report) -> Iterator[Text]:
    """Beside step times there is room only for these, less what a finding has said."""
    memory = report.memory
    if memory and all(each.fix.text != memory.conclusion for each in report.findings[:3]):
        least = "at least " if memory.peak_is_lower_bound else ""
        peak = f"Peak {memory.memory} memory: {least}{format_bytes(memory.peak_allocated_bytes)}."
        yield plain(f"{memory.summary if memory.out_of_memory else peak} {memory.conclusion}")


def _memory_details(memory: Overview) -> Iterator[Text]:
    """The whole report, where memory ran out or there are only snapshots."""
    place = [PurePath(memory.source).name]
    place += [f"rank {memory.rank}"] if memory.rank is not None else []
    place += [f"device {memory.device_index}"] if memory.device_index is not None else []
    yield labelled("Snapshot", ", ".join(place))
    if state := memory.allocator:
        parts = {
            "in use": state.in_use_bytes,
            "cached": state.cached_bytes,
            "stranded": state.stranded_bytes,
            "in private pools": state.private_pool_bytes,
        }
        sizes = ", ".join(f"{format_bytes(size)} {name}" for name, size in parts.items() if size)
        yield labelled("At its end", f"{format_bytes(state.reserved_bytes)} reserved: {sizes}")
    if (growth := memory.growth_bytes_per_step) is not None:
        yield labelled("Growth", f"{format_bytes(growth)} a step" if growth else "none")
    yield from (*owners_of_peak(memory), Text(), plain(memory.conclusion, "bold"))


def owners_of_peak(memory: Overview) -> Iterator[Text]:
    if not (peak := memory.peak_allocated_bytes):
        return
    when = "" if memory.time_ms is None else f", {duration(memory.time_ms)} into the history"
    yield Text()
    yield plain("In use" if memory.peak_is_lower_bound else f"Alive at the peak{when}", "bold")
    for kind, size in memory.kinds.items():
        yield one_line(f"{percent(size / peak):>6} {format_bytes(size):>8}  {kind}")
    if placed := [owner for owner in memory.owners if owner.backward is not None]:
        yield Text()
        yield plain("The largest sources", "bold")
    for owner in placed:
        figures = f"{percent((owner.bytes or 0) / peak):>6} {format_bytes(owner.bytes or 0):>8}"
        yield one_line(f"{figures}  {owner.kind or '':<16} {owner.place}")
