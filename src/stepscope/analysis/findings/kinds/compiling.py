"""The `compile` finding: recompiles and graph breaks. Logs name the guard, which traces do not."""

import re
from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from stepscope.analysis.findings import lost_time
from stepscope.analysis.findings.finding import Finding, Fix
from stepscope.analysis.job.job import Job
from stepscope.analysis.measure.change_causes import Recompile
from stepscope.analysis.rank.job_setup import Setup
from stepscope.common.causes import WORTHWHILE_SHARE
from stepscope.common.text import format_ms, format_ranks, plural

LOGGED, TRACED = "logged recompiles", "traced recompiles"  # topics
_LISTED = 20
_FOR_SIZES = Fix(
    "dynamic_shapes",
    "A size varies: pad batches to a few fixed shapes, or call "
    "torch._dynamo.mark_dynamic(x, dim), or compile with dynamic=True.",
)
_FOR_VALUES = Fix(
    "constant_guard",
    "Keep what that guard reads the same in every step: pass a number that changes as a tensor, "
    "or move it out of the compiled function.",
)
_FOR_EVALUATION = Fix(
    "eager_evaluation",
    "Evaluation gets compiled code of its own, once. If the run is too short to repay that, "
    'evaluate and generate under torch.compiler.set_stance("force_eager").',
)


class Recompiling(Struct):
    total_ms: float
    recompiles: list[Recompile]  # the costliest


def find(job: Job) -> Iterator[Finding]:
    if loss := lost_time.traced(job, "compile"):
        yield _traced(job, loss)
    yield from _logged(job)


def _traced(job: Job, loss: lost_time.Loss) -> Finding:
    parts = {"compile": loss.part("compiling"), "graph break": loss.part("graph_breaks")}
    counts = [f"{loss.times(n, noun)} ({format_ms(ms)})" for noun, (ms, n) in parts.items() if n]
    is_recompiling = parts["compile"][0] > parts["graph break"][0]
    subject = "Compiling again" if is_recompiling else "Going in and out of compiled graphs"
    return loss.finding(
        f"{subject} takes {loss.amount}.",
        evidence=[*counts, *loss.where("range", "line")],
        fix=_fix(is_recompiling, job.setup),
        assumption="nothing is compiled again, and no time passes between graphs",
        topic=TRACED if is_recompiling else None,
    )


def _fix(is_recompiling: bool, setup: Setup) -> Fix:
    if setup.xla:
        return Fix(
            "fixed_shapes",
            "Pad inputs to a few fixed shapes; JAX_EXPLAIN_CACHE_MISSES=1 says what changed.",
        )
    if is_recompiling:
        return Fix(
            "dynamic_shapes",
            "Run with TORCH_LOGS=recompiles to see what changed. For a size, call "
            "torch._dynamo.mark_dynamic(x, dim) or pad to fixed shapes.",
        )
    return Fix(
        "graph_breaks",
        "Run with TORCH_LOGS=graph_breaks to see each break, and move it out of the function.",
    )


def _for_guard(guard: str) -> Fix:
    if re.search(r"grad_mode|\.training\b", guard):
        return _FOR_EVALUATION
    return _FOR_SIZES if re.search("size|shape", guard) else _FOR_VALUES


def _logged(job: Job) -> Iterator[Finding]:
    history = job.history
    if not (len(history.series.ns) and (late := history.late_recompiles)):
        return
    total, timed_ms = sum(each.cost_ms for each in late), history.series.ns.sum() / 1e6
    untimed = total - history.recompiling_ms * len(history.series.ns)
    if total < WORTHWHILE_SHARE * (timed_ms + untimed):
        return
    costs = Counter[str]()
    for each in late:
        costs[each.place] += round(each.cost_ms * 1e3)
    ((place, _),) = costs.most_common(1)
    own = [each for each in late if each.place == place]
    numbers = sorted({each.step or 0 for each in late})
    who = place if len(costs) == 1 else f"{place} and {plural(len(costs) - 1, 'other function')}"
    guard = own[0].guard
    yield Finding(
        kind="compile",
        ranks=sorted({rank for each in late for rank in each.ranks}),
        saving_ms=history.recompiling_ms or None,
        message=(
            f"torch.compile recompiled {who} in {'steps' if numbers[1:] else 'step'} "
            f"{format_ranks(numbers)}, which took {format_ms(total)}."
        ),
        evidence=[
            plural(len(late), "recompile"),
            f"in step {own[0].step:,} this guard failed: {guard}" if guard else "no guard named",
        ],
        fix=_for_guard(guard or ""),
        details=Recompiling(total, sorted(late, key=lambda each: -each.cost_ms)[:_LISTED]),
        problem="the recompiles",
        cause="compile",
        topic=LOGGED,
        since_step=numbers[0],
    )
