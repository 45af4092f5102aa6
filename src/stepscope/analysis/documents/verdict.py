"""What limits a step, and the report in a sentence or two."""

from math import inf

from msgspec import Struct

from stepscope.analysis.findings.finding import Finding, Where
from stepscope.analysis.findings.kinds.slowdown import function_name
from stepscope.analysis.job.job import Job
from stepscope.analysis.job.memory import leads_the_report
from stepscope.analysis.job.pace import starved_ms
from stepscope.analysis.measure.hangs.crash import sentence
from stepscope.analysis.model.statistics import mean_ms
from stepscope.analysis.rank import roofline
from stepscope.analysis.rank.window import RECORD_GRAPH_NODES
from stepscope.analysis.replay.engine import Replay
from stepscope.common.text import format_ms, format_range
from stepscope.trace.kernels.classes import ARITHMETIC_CLASSES

DOMINANT_SHARE = 0.5
_WORDS = {
    "compute": "compute",
    "memory": "memory bandwidth",
    "network": "the network",
    "stages": "waiting for other stages and replicas",
    "late_ranks": "waiting for late ranks",
    "input": "input",
    "copies": "copies",
    "cores": "the wait for a core",
}
_NOTABLE_SHARE = 0.1
_MOST_NAMED = 3
_UNEXPLAINED_SHARE = 0.10
_UNEVEN_SHARE = 0.02
_MOST = 0.5
# What is left to try, by the step's bound.
_BEYOND = {
    "compute": ": that takes fewer FLOPs or a narrower dtype",
    "memory": ", but larger batches would reuse the weights more",
}


class WorkClass(Struct):
    """A row of `table classes`."""

    name: str
    count: int
    total_ms: float
    share: float
    tensor_core_share: float | None


class Bound(Struct):
    by: str | None  # the limit that holds for over half of a step, if one does
    shares: dict[str, float]  # of a step, by limit; the rest is not known
    message: str


def find_bound(job: Job, classes: list[WorkClass]) -> Bound | None:
    parts = {part: ms or 0 for part, ms in job.breakdown.items()}
    if not (total := sum(parts.values())) or job.is_starting_up:
        meter = job.meter  # with no trace, it can still tell whether input is the limit
        share = (meter.input_wait_ms or 0) / (job.metered_ms or inf) if meter else 0
        message = f"bound by input ({share:.0%} of the time)"
        return Bound("input", {"input": share}, message) if share > DOMINANT_SHARE else None
    arithmetic, memory = _split_compute(job, classes)
    startup = min(job.evidence_ms("startup"), parts["host"])
    waiting = sum(job.matching.exposed_waits.values()) / len(job.steps) / 1e6
    waiting = min(waiting, parts["communication"])
    times = {
        "compute": parts["compute"] * arithmetic,
        "memory": parts["compute"] * memory,
        "launches": parts["host"] - startup,
        "network": parts["communication"] - waiting,
        "stages" if job.mesh.stages > 1 else "late_ranks": waiting,
        "input": parts["input"],
        "copies": parts["copy"],
    }
    if starved := starved_ms(job):  # the trace shows that wait as the host's work
        slowed = ["launches", "input", *([] if job.has_device else ["compute", "memory"])]
        kept = max(1 - starved / (sum(times[name] for name in slowed) or 1), 0)
        times["cores"] = sum(times[name] * (1 - kept) for name in slowed)
        times |= {name: times[name] * kept for name in slowed}
    shares = {name: times[name] / total for name in sorted(times, key=lambda name: -times[name])}
    words = _WORDS | {"launches": _host_words(job)}
    if job.hides_late_ranks:
        words["network"] = "the network or late ranks"
    first = next(iter(shares))
    if shares[first] > DOMINANT_SHARE:
        return Bound(first, shares, f"bound by {words[first]} ({shares[first]:.0%} of the time)")
    notable = {words[name]: share for name, share in shares.items() if share >= _NOTABLE_SHARE}
    if not notable:
        return None
    if (unclassed := parts["compute"] * (1 - arithmetic - memory) / total) > shares[first]:
        notable = {"compute of no known class": unclassed, **notable}
    named = [f"{limit} ({share:.0%})" for limit, share in notable.items()][:_MOST_NAMED]
    listed = " and ".join(filter(None, [", ".join(named[:-1]), named[-1]]))
    return Bound(None, shares, f"bound in part by {listed}")


def _host_words(job: Job) -> str:
    if not job.has_device:
        return "Python"
    in_short_gaps = job.evidence_ms("host") - job.evidence_ms("host", "long_gaps")
    return "launches" if in_short_gaps > mean_ms(job.steps, "host") / 2 else "the host"


def _split_compute(job: Job, classes: list[WorkClass]) -> tuple[float, float]:
    """The shares of compute work that arithmetic limits, and that memory does."""
    heavy = sum(each.share for each in classes if each.name in ARITHMETIC_CLASSES)
    light = sum(each.share for each in classes if each.name not in (*ARITHMETIC_CLASSES, "other"))
    starved = roofline.memory_bound_share(job.table_parts("roofline"))
    if starved is None:  # decoding reads all weights for a few tokens
        starved = float(all("decode" in (rank.marker or "") for rank in job.timed_ranks))
    return heavy * (1 - starved), light + heavy * starved


class Lead(Struct):
    """What the verdict has told, so that views need not repeat it."""

    headline: str  # what became of the job, if that is notable
    is_memory: bool  # memory's summary and conclusion follow the headline
    finding: int | None  # the index of the finding whose message is the whole verdict


def verdict(
    job: Job, findings: list[Finding], bound: Bound | None, replay: Replay | None
) -> tuple[str, Lead]:
    """Says what became of the job, if that is notable, and then what holds its steps back."""
    first = next((each for each in findings if each.headline), None)
    headline, outcome = first.headline if first else "", job.state.outcome
    has_failed = job.state.status == "failed" or (first and first.kind == "hang")
    quoted, memory = None, leads_the_report(job)
    if memory:
        rest = memory
    elif first and (has_failed or not any(each.saving_ms for each in findings)):
        quoted, rest = first if headline == first.message else None, ""
    elif outcome and not (first or job.ranks or job.snapshots):
        rest = sentence(outcome.answer)
    elif slower := next((each for each in findings if each.kind == "slowdown"), None):
        quoted, rest = None if first else slower, slower.message
    else:
        rest = _of_steps(job, findings, bound, replay)
    lead = Lead(headline, bool(memory), findings.index(quoted) if quoted else None)
    return " ".join(filter(None, [headline, rest])), lead


def _of_steps(job: Job, findings: list[Finding], bound: Bound | None, replay: Replay | None) -> str:
    times, times_from = job.times, job.times_from
    if times.median is None or times.mean is None:
        return "There is no complete step to time."
    subject = "The capture lasts" if times_from == "capture" else "A step takes"
    if job.function:
        subject = f"A call of {job.function} takes"
    first = next((each for each in findings if each.saving_ms or each.lost_ms), None)
    # A saving is one on the mean, so that is what stands beside it.
    quoted = format_ms(times.mean if first else times.median)
    is_uneven = first and abs(times.skew) > _UNEVEN_SHARE
    opening = f"{subject} {quoted}{' on average' if is_uneven else ''}"
    if times_from != "meter" and job.is_starting_up:
        startup = format_ms(job.evidence_ms("startup"))
        return (
            f"{opening}, of which {startup} is start-up, so there is no steady "
            "state to judge. Record again after a few warm-up steps."
        )
    unexplained = _unexplained_share(job, replay) * (not (first and first.metered))
    if unexplained > (_MOST if first else _UNEXPLAINED_SHARE):
        return f"{opening}, and the trace cannot explain {unexplained:.0%} of it. {_next(job)}"
    if not first:
        return _without_a_fix(job, opening, findings, bound)
    cause = f"{min(first.lost_ms / times.mean, 1):.0%} of it goes to {first.problem}{_place(first)}"
    is_input_bound = bound and bound.by == first.kind == "input"
    opening += f" and is bound by input: {cause}" if is_input_bound else f", and {cause}"
    if first.fix.is_next_step:
        return f"{opening}, which the trace cannot explain. {first.fix.text}"
    if not first.saving_range_ms:
        return f"{opening}, but no one fix would save that."
    doubt = f", though the trace cannot explain {unexplained:.0%} of the time"
    gain = f"{first.fix.title} would save {format_range(*first.saving_range_ms)}"
    return f"{opening}. {gain}{doubt if unexplained > _UNEXPLAINED_SHARE else ''}."


def _place(finding: Finding) -> str:
    """Names the line, range or operator that holds most of the finding's time, if one does."""
    chief = {each.level: each.places[0] for each in finding.evidence if isinstance(each, Where)}
    for level in ("line",) if finding.cause == "input" else ("line", "range", "operator"):
        if level in chief and chief[level].ms > _MOST * finding.lost_ms:
            return f", in {function_name(chief[level].name)}"
    return ""


def _without_a_fix(job: Job, opening: str, findings: list[Finding], bound: Bound | None) -> str:
    parts = {part: ms for part, ms in job.breakdown.items() if ms is not None}
    if risk := next((each for each in findings if each.kind == "memory"), None):
        return f"{opening}, but {risk.message[0].lower()}{risk.message[1:]}"
    if not (total := sum(parts.values())):
        if job.meter and job.meter.regions:
            longest = job.meter.regions[0]
            return f"{opening}, {longest.share:.0%} of it in the region {longest.name}."
        if job.meter:
            return f"{opening}; the meter sees nothing to fix, and a trace would show more."
        return f"{opening}; the trace cannot tell where that goes."
    classes = job.table_parts("classes")
    if classes["in_graphs_ns"].sum() > _MOST * int(classes["ns"].sum()):
        return f"{opening}, in CUDA graphs whose kernels the trace hides: {RECORD_GRAPH_NODES}."
    limit = bound.message if bound and bound.by else f"{parts['compute'] / total:.0%} compute"
    hint = _BEYOND.get(bound.by or "", "") if bound and job.has_device else ""
    return f"{opening} and is {limit}. No fix was found that would save 3% of it{hint}."


def _unexplained_share(job: Job, replay: Replay | None) -> float:
    """Of `other`, a replay that follows the host explains the usual delays between kernels."""
    if "other" not in job.steps.columns or not (step_ms := mean_ms(job.steps, "time")):
        return 0
    share = mean_ms(job.steps, "other") / step_ms
    if job.has_device and replay and replay.follows_host:
        return min(share, replay.unexplained_ms / (replay.measured_ms or 1))
    return share


def _next(job: Job) -> str:
    if job.setup.xla:
        return "Record more steps, each under jax.profiler.StepTraceAnnotation, after warm-up."
    if job.has_device and len(job.steps) == len(job.timed_ranks):
        return (
            "Work from before the capture may have held the device: record several steps, with no "
            "other process on it."
        )
    if job.has_device:
        return "Record all CPU and CUDA events, with no other process on the device."
    return "Record with CPU operators, and with the device's activity if there is one."
