"""The `straggler` finding: which rank the others wait for, and what it does meanwhile."""

from collections.abc import Iterator

from msgspec import Struct

from stepscope.analysis.findings.finding import Finding, Fix, Shares
from stepscope.analysis.findings.kinds.data import for_loader
from stepscope.analysis.findings.kinds.parallel import as_uneven_batches
from stepscope.analysis.findings.kinds.stalls import FREEZE
from stepscope.analysis.job.job import Job
from stepscope.analysis.measure.stragglers import Straggler
from stepscope.analysis.replay.changes import Change
from stepscope.common.causes import CAUSES
from stepscope.common.text import format_ms, format_ranks

_FIXES: dict[str | None, Fix] = {
    "input": Fix("check_shard", "Check that rank's data shard, storage path and CPU."),
    "compute": Fix(
        "balance_work", "Balance the work across ranks; if it is equal, check that device's clocks."
    ),
    "gc": FREEZE,
    "copy": Fix("check_link", "Check that rank's batch sizes, its PCIe link and its NUMA binding."),
    "host": Fix(
        "check_host",
        "Look for what only that rank does or waits for, such as logging, a file or a lock, "
        "and check its CPU.",
    ),
    None: Fix(
        "compare_ranks",
        "Compare that rank's timeline with another's: stepscope export --ranks.",
    ),
}
_EVEN_OUT = Fix(
    "even_batches", "Even out the work between ranks: bucket or pack samples by length."
)


class Straggling(Struct):
    cause: str | None
    pattern: str  # "steady", "intermittent" or "moving"
    lost_ms: float
    extra_ms: dict[str, float]  # by cause, over a typical rank


def find(job: Job) -> Iterator[Finding]:
    for late in job.stragglers:
        finding = _finding(late, job)
        yield as_uneven_batches(finding, job) if late.cause in ("compute", None) else finding


def _finding(late: Straggler, job: Job) -> Finding:
    cause, who = late.cause, format_ranks(late.ranks)
    steps = f"in {late.late_steps} of {late.steps} steps"
    if late.pattern == "moving":
        subject = "Lateness moves from rank to rank and costs"
        evidence = [f"no rank is steadily slow: {who} took turns to be last {steps}"]
        fix = for_loader(job) if cause == "input" else FREEZE if cause == "gc" else _EVEN_OUT
        problem = CAUSES["straggler"].problem
    else:
        subject = f"Ranks {who} keep" if late.ranks[1:] else f"Rank {who} keeps"
        subject, evidence = f"{subject} the others waiting for", [f"late {steps}"]
        fix, problem = _FIXES[cause], f"waiting for rank {who}"
        if cause:
            extra = format_ms(late.extra_ms[cause])
            evidence.append(f"{extra} more a step {CAUSES[cause].doing} than a typical rank")
            problem = f"the {CAUSES[cause].straggling} of rank {who}"
    cost = f"{format_ms(late.late_ms)} a step ({late.late_ms / late.step_ms:.0%})"
    return Finding(
        kind="straggler",
        ranks=late.ranks,
        saving_ms=late.late_ms,
        message=f"{subject} {cost}{f', mostly {CAUSES[cause].doing}' if cause else ''}.",
        evidence=evidence,
        fix=fix,
        details=Straggling(cause, late.pattern, late.late_ms, late.extra_ms),
        problem=problem,
        shares=Shares(0.4, 1, 1),
        spares_the_host=False,
        cause=cause,
        topic=late.ranks,
        change=None if late.metered else Change(("straggler",)),
        metered=late.metered,
    )
