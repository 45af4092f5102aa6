"""Findings inside the compute work: `precision`, `attention`, `fusion`, `optimizer`, `layout`."""

import re
from collections.abc import Iterator

import numpy as np
import polars as pl
import polars.selectors as cs
from msgspec import Struct

from stepscope.analysis.findings.finding import (
    CHANGES_NUMERICS,
    CHANGES_ROUNDING,
    LEVELS,
    Finding,
    Fix,
    Place,
    Shares,
    times,
    where,
)
from stepscope.analysis.findings.kinds.host import ALREADY_COMPILED, STATIC_CACHE, WHOLE_TENSORS
from stepscope.analysis.findings.lost_time import traced_amount
from stepscope.analysis.job.job import Job
from stepscope.analysis.loaded import LoadedJob
from stepscope.analysis.rank.job_setup import Setup
from stepscope.analysis.rank.remedies import REMEDIES, remedies_of
from stepscope.analysis.rank.remedies.remedy import Remedy
from stepscope.analysis.replay.changes import Change
from stepscope.common.causes import CAUSES
from stepscope.trace import vocabulary
from stepscope.trace.columns import follow, ints, named, of_kind, take
from stepscope.trace.intervals import Ints
from stepscope.trace.kernels.names import short_name
from stepscope.trace.meter_schema import AMOUNT
from stepscope.trace.nesting import innermost_of, sum_into
from stepscope.trace.rank_trace import RankTrace

_MESSAGES = {
    "precision": "Matmuls, convolutions and attention on 32-bit operands take {amount}.",
    "attention": "Attention runs as separate matmuls and a softmax, for {amount}.",
    "fusion": "Recurring chains of small {nouns}, each a pass over memory, take {amount}.",
    "optimizer": "The optimizer takes {amount}.",
    "layout": "Transposes round the convolutions take {amount}.",
}
# From public jobs, of which one gained 20% by fusion with one torch and 1% with another; from
# timm's tables for layout; and from benchmarks/advice_accuracy.py for attention and the optimizer.
_SHARES = {
    "precision": Shares(0.55, 1, 1.25),
    "attention": Shares(0.6, 1, 1.45),
    "fusion": Shares(0.05, 1, 1.3),
    "optimizer": Shares(0.5, 1, 1.2),
    "layout": Shares(0, 1, 1.5),
}
_FUSING_ANY_SHAPE = Shares(0, 0.4, 1)  # code for dynamic shapes is slower, and on TRL's SFT it lost
_WHOLE_PASS = re.compile(r"^DistributedDataParallel\.forward$|^## Call Compiled")
_OPTIMIZER = re.compile(r"^Optimizer\.step#(\w+)")
_MODULE = re.compile(r"^nn\.Module: ")
_BOILERPLATE = re.compile(r"^.*<|>$|CUDAFunctor\w*?_|Functor|_kernel\w*|Ops")
_PLACES_A_LEVEL = 5
_LINKS_SHOWN = 6
_AUTOCAST = 'Run the forward pass under torch.autocast("cuda", dtype=torch.{})'
_OR_BF16 = f"; autocast in bf16 gains more. {CHANGES_NUMERICS}"
# By a remedy's variant.
_FIXES = {
    "tf32": Fix(
        "tf32", f'Allow TF32: torch.set_float32_matmul_precision("high"){_OR_BF16}', "TF32"
    ),
    "tf32_convolutions": Fix(
        "tf32_convolutions", f"Set torch.backends.cudnn.allow_tf32 = True{_OR_BF16}", "TF32"
    ),
    "bf16": Fix("bf16", f"{_AUTOCAST.format('bfloat16')}. {CHANGES_NUMERICS}", "Autocast in bf16"),
    "fp16": Fix(
        "fp16",
        f"{_AUTOCAST.format('float16')}, with torch.amp.GradScaler() in training. "
        f"{CHANGES_NUMERICS}",
        "Autocast in fp16",
    ),
    "outside_autocast": Fix(
        "wider_autocast",
        f"The other matmuls run in 16 bits: bring these under torch.autocast too. "
        f"{CHANGES_NUMERICS}",
    ),
    "by_hand": Fix(
        "sdpa",
        "Call F.scaled_dot_product_attention(q, k, v), with is_causal or attn_mask; in "
        f'transformers, attn_implementation="sdpa". {CHANGES_ROUNDING}',
        "Fused attention",
    ),
    "cpu_dropout": Fix(
        "sdpa_without_dropout",
        "On a CPU, attention is fused only without dropout: call "
        "F.scaled_dot_product_attention(q, k, v) with dropout_p=0.0. Changes training.",
        "Fused attention, without its dropout,",
    ),
    "fallback": Fix(
        "sdpa_backend",
        "scaled_dot_product_attention falls back to plain math: call it under "
        "sdpa_kernel(SDPBackend.FLASH_ATTENTION), whose error says why.",
    ),
}


class SlowWork(Struct):
    """Figures are for a step. A chain's name lists its operators, or else its kernels."""

    work_ms: float
    count: float
    variant: str
    chain: list[Place]
    operator: list[Place]
    range: list[Place]
    line: list[Place]
    work: list[Place]


def find(loaded: LoadedJob) -> Iterator[Finding]:
    job = loaded.job.training
    sample = loaded.sample if job.traced_ranks else {}
    for kind in REMEDIES:
        affected = {n: trace for n, trace in sample.items() if kind in remedies_of(trace)}
        if affected:
            # The ranks that are not looked at run the same model.
            ranks = job.timed_ranks if len(affected) == len(sample) else []
            numbers = [rank.number for rank in ranks] or list(affected)
            yield _finding(kind, job, numbers, list(affected.values()))


def _finding(kind: str, job: Job, ranks: list[int], traces: list[RankTrace]) -> Finding:
    remedies = [remedies_of(trace)[kind] for trace in traces]
    spent = [_time_in_steps(t) * r.chosen for t, r in zip(traces, remedies, strict=True)]
    steps = sum(len(trace.steps.table) for trace in traces)
    ms = sum(int(ns.sum()) for ns in spent) / steps / 1e6
    saved = sum(float(ns @ (1 - r.factors)) for ns, r in zip(spent, remedies, strict=True))
    step_ms = sum(int(ints(t.step_times, "time").sum()) for t in traces) / steps / 1e6
    count = sum(int(np.count_nonzero(ns)) for ns in spent) / steps
    # The places are one rank's. That rank is at most typical, so no part exceeds the whole.
    own = [int(ns.sum()) / len(t.steps.table) / 1e6 for ns, t in zip(spent, traces, strict=True)]
    chief = own.index(max((each for each in own if 0 < each <= ms), default=max(own)))
    remedy, places = remedies[chief], _places(traces[chief], remedies[chief], spent[chief])
    noun = "kernel" if job.has_device else "operator"
    amount = traced_amount(job, ms, step_ms)
    if job.has_device and remedy.unlaunched.any():
        amount += ", plus launch time on the host"
    levels = ("chain", "line", "range") if kind == "fusion" else ("work", "line", "range")
    return Finding(
        kind=kind,
        ranks=ranks,
        saving_ms=saved / steps / 1e6,
        message=_MESSAGES[kind].format(amount=amount, nouns=f"{noun}s"),
        evidence=[times(count, noun, job.per_step), *where(places, levels, ms)],
        fix=_fix(kind, remedy.variant, places["range"], job),
        assumption=remedy.assumption,
        details=SlowWork(ms, count, remedy.variant, **places),
        problem=CAUSES[kind].problem,
        shares=_FUSING_ANY_SHAPE if kind == "fusion" and _shapes_vary(job) else _SHARES[kind],
        spares_the_host=kind not in ("precision", "layout"),
        cause="compute",
        lost_ms=ms,
        change=Change((kind,)),
        names=tuple(place.name for place in places["work"]),
    )


def _shapes_vary(job: Job) -> bool:
    """Two sizes may be those of a full batch and of an epoch's last one."""
    tokens = pl.coalesce(cs.by_name("token_slots", f"{AMOUNT}tokens", require_all=False))
    return any(log.steps.select(tokens.drop_nulls().n_unique()).item() > 2 for log in job.logs[:1])


def _fix(kind: str, variant: str, ranges: list[Place], job: Job) -> Fix:
    setup = job.setup
    if kind == "optimizer":
        names = (found[1] for place in ranges if (found := _OPTIMIZER.match(place.name)))
        return _for_optimizer(variant, next(names, None))
    if setup.xla:
        return Fix(
            "bf16",
            "Compute in 16 bits: dtype=jnp.bfloat16, or in Keras "
            f'mixed_precision.set_global_policy("mixed_float16"). {CHANGES_NUMERICS}',
        )
    if kind == "layout":
        return _for_layout(variant, setup)
    if kind != "fusion":
        return _FIXES[variant]
    if setup.compiled:
        return Fix(
            "compile_the_rest",
            f"These run outside the compiled code: compile their function too. {CHANGES_ROUNDING}",
            "Compiling those too",
        )
    if setup.serving:
        return Fix(
            "server_compile",
            f"Let the server compile the model: in vLLM, drop --enforce-eager. {CHANGES_ROUNDING}",
        )
    if setup.generating:  # generate() bypasses the wrapper that torch.compile(model) returns
        return STATIC_CACHE
    if not setup.has_model and job.has_device:
        return WHOLE_TENSORS
    return Fix(
        "compile",
        f"Let the compiler fuse them: model = torch.compile(model). {CHANGES_ROUNDING}",
        "Compiling",
        once_compiled=ALREADY_COMPILED,
    )


def _for_optimizer(variant: str, name: str | None) -> Fix:
    if variant == "large":
        return Fix(
            "accumulate",
            "Step the optimizer half as often: accumulate gradients over two batches, or double "
            "the batch. Changes training.",
        )
    if name in ("Adam", "AdamW", "SGD", None):
        others = "" if name else "; Adam and SGD take it too"
        text = f"Use torch.optim.{name or 'AdamW'}(params, fused=True){others}. {CHANGES_ROUNDING}"
        return Fix("fused_optimizer", text, "A fused optimizer")
    lists = f"give {name} foreach=True, or " if variant == "per_tensor" else ""
    return Fix(
        "compile_optimizer",
        f"Fuse its operations: {lists}call step = torch.compile(optimizer.step). With a scheduler, "
        f"pass lr=torch.tensor(lr), or each new rate compiles again. {CHANGES_ROUNDING}",
        "Fusing its operations",
    )


def _for_layout(variant: str, setup: Setup) -> Fix:
    """A memory format is for weights of one rank, and raises on those of the other."""
    use = "Set PYTORCH_MIOPEN_SUGGEST_NHWC=1 and use" if variant == "miopen" else "Use"
    name = "channels_last_3d" if setup.conv3d else "channels_last"
    call = f"model.to(memory_format=torch.{name})"
    if setup.conv2d and setup.conv3d:
        call = f"torch.nn.utils.convert_conv3d_weight_memory_format(model, torch.{name})"
    elif not (setup.conv2d or setup.conv3d):
        call += ", or torch.channels_last_3d if its convolutions are 3-D"
    text = f"{use} {call}, and the same for its inputs. {CHANGES_ROUNDING}"
    return Fix(name, text, "Putting the channels last")


def _time_in_steps(trace: RankTrace) -> Ints:
    work = trace.compute
    if work.on_device:
        return np.asarray(work.ns * trace.counted_work[work.row])
    return np.asarray(work.ns * trace.steps.on_host.holds(work.issued))


def _places(trace: RankTrace, remedy: Remedy, ns: Ints) -> dict[str, list[Place]]:
    work, host = trace.compute, trace.host
    at, parents = np.flatnonzero(ns), ints(host, "parent")
    # Backward work belongs to the line and the module of its forward operator.
    makers = ints(host, "forward")
    origins = follow(makers, innermost_of(work.call[at], parents, makers >= 0))
    origins = np.where(origins >= 0, origins, work.call[at])
    is_frame = of_kind(host, "python")
    ranges = trace.inner_ranges & ~named(host, _WHOLE_PASS)
    around = {
        "range": ranges | (is_frame & named(host, _MODULE)),
        "line": is_frame & named(host, vocabulary.USER_FRAME),
    }
    rows = pl.DataFrame(
        {
            "ns": ns[at],
            "work": work.name.gather(at),
            "operator": work.operator_name.gather(at),
            **{
                level: take(host["name"], innermost_of(origins, parents, chosen))
                for level, chosen in around.items()
            },
        }
    ).with_columns(
        # Layers are alike, so their numbers are left out.
        pl.col("range").cast(pl.String).str.replace(r"^nn\.Module: (.*)_\d+$", "$1")
    )
    steps = len(trace.steps.table)
    places = {level: _largest(rows, level, steps) for level in LEVELS}
    return {**places, "chain": _chains(trace, remedy, ns)}


def _largest(rows: pl.DataFrame, level: str, steps: int) -> list[Place]:
    totals = rows.drop_nulls(level).group_by(name=pl.col(level).cast(pl.String))
    largest = totals.agg(ms=pl.sum("ns") / steps / 1e6, count=pl.len() / steps)
    largest = largest.sort("ms", "name", descending=[True, False]).head(_PLACES_A_LEVEL)
    return [Place(*row) for row in largest.rows()]


def _chains(trace: RankTrace, remedy: Remedy, ns: Ints) -> list[Place]:
    if remedy.groups is None:
        return []
    work, groups, steps = trace.compute, remedy.groups, len(trace.steps.table)
    totals, chains = sum_into(groups, ns, int(groups.max()) + 1), []
    for group in np.argsort(-totals, kind="stable")[:_PLACES_A_LEVEL]:
        if totals[group]:
            members = np.flatnonzero((groups == group) & (ns > 0))
            length = int(np.argmax(np.r_[np.diff(members) > 1, True])) + 1
            shown = members[: min(length, _LINKS_SHOWN)]
            pairs = zip(work.operator_name.gather(shown), work.name.gather(shown), strict=True)
            name = " → ".join(_link(*pair) for pair in pairs)
            name += f" and {length - len(shown):,} more" if length > len(shown) else ""
            count = len(members) / length / steps
            chains.append(Place(name, float(totals[group]) / steps / 1e6, count))
    return chains


def _link(operator: str | None, kernel: str) -> str:
    if operator:
        return operator.removeprefix("aten::")
    return _BOILERPLATE.sub("", short_name(kernel)) or short_name(kernel)
