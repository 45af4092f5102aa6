"""The one way from a job to its advice: find, price, remove overlaps, promise, plan."""

from collections.abc import Callable, Iterable

from stepscope.analysis.findings.finding import Finding
from stepscope.analysis.findings.kinds import (
    communication,
    compute_work,
    data,
    failure,
    host,
    memory,
    parallel,
    slow_operator,
    slow_ranks,
    slowdown,
    stalls,
    uneven_steps,
)
from stepscope.analysis.findings.overlaps import Overlaps
from stepscope.analysis.findings.pricing import PlannedFix, make_plan, price, promise
from stepscope.analysis.job.job import Job
from stepscope.analysis.loaded import LoadedJob
from stepscope.analysis.replay.engine import Replay

FINDERS: tuple[Callable[[Job], Iterable[Finding]], ...] = (
    failure.find,
    slow_ranks.find_stragglers,
    parallel.find_bubble,
    parallel.find_imbalance,
    data.find_input,
    stalls.find_sync,
    stalls.find_gc,
    stalls.find_allocator,
    stalls.find_compiling,
    stalls.find_copy,
    communication.find,
    slow_operator.find,
    uneven_steps.find,
    memory.find,
    failure.find_checkpoint,
    data.find_padding,
    data.find_rollout,
    slow_ranks.find_starvation,
    slow_ranks.find_throttling,
)
# These look at events, for which files may have to be read again.
EVENT_FINDERS: tuple[Callable[[LoadedJob], Iterable[Finding]], ...] = (
    host.find,
    slowdown.find,
    compute_work.find,
)


def advise(loaded: LoadedJob) -> tuple[list[Finding], list[PlannedFix], Replay | None]:
    """Returns the findings in the order of reading, the plan, and the replay that priced them."""
    job = loaded.job.training
    found = [finding for find in FINDERS for finding in find(job)]
    found += [finding for find in EVENT_FINDERS for finding in find(loaded)]
    today = [finding for finding in found if not finding.latent]
    replay = loaded.quick_replay if any(finding.change for finding in today) else None
    priced = [each for finding in today if (each := price(finding, job, replay))]
    overlaps = Overlaps(job, replay)
    distinct = overlaps.remove(priced)
    findings = [each for finding in distinct if (each := promise(finding, job))]
    findings.sort(key=lambda finding: _order(finding, job.step_time.real_ms))
    others = [*overlaps.remove_side_effects(found), *distinct]
    return findings, make_plan(findings, others, job, replay), replay


def _order(finding: Finding, step_ms: float) -> tuple[int, float]:
    """By the likely gain. A next step comes first only if most of the step is unexplained."""
    if finding.priority:
        return -finding.priority, 0
    return 0, -(finding.saving_ms or finding.lost_ms * (finding.lost_ms > step_ms / 2))
