"""One rank's collectives, a row each, with the sends and receives that each carries."""

import json
import math
import re
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from stepscope.trace import vocabulary
from stepscope.trace.columns import follow, ints, named, of_kind, rewrite, take
from stepscope.trace.derived.passes import own_clock
from stepscope.trace.intervals import NEVER, Intervals, Ints, Mask
from stepscope.trace.kernels.names import function_name
from stepscope.trace.links import launch_times
from stepscope.trace.nesting import innermost_of
from stepscope.trace.schema import Schema, Trace, conform

if TYPE_CHECKING:
    from stepscope.trace.rank_trace import RankTrace

MESSAGE = pl.Struct(
    {
        "sends": pl.Boolean(),  # else it receives
        "peer": pl.Int64(),  # the other end's rank within the process group, where it is recorded
        "tag": pl.Int64(),
        "posted": pl.Int64(),  # on the trace's clock
        "backward": pl.Boolean(),  # a backward pass made it, or takes it
    }
)
COLLECTIVES: Schema = {
    "collective": pl.Categorical(),  # "all_reduce", "all_gather", ..., or the kernel's name
    "group": pl.Categorical(),
    "group_ranks": pl.Categorical(),
    "group_size": pl.Int64(),
    "elements": pl.Int64(),
    "bytes": pl.Int64(),
    "step": pl.Int64(),  # in which it was issued, where steps carry their own numbers
    "counted_step": pl.Int64(),  # the same for any counted step
    "issued": pl.Int64(),  # times are on the wall clock
    "start": pl.Int64(),
    "end": pl.Int64(),
    "exposed": pl.Int64(),
    "on_device": pl.Boolean(),
    "shapes": pl.Categorical(),  # of a collective on the host
    "in_forward": pl.Boolean(),  # it was issued in the midst of a forward pass
    "messages": pl.List(MESSAGE),
    "needed": pl.Int64(),  # how long after its end the rank could not go on without it
    "own_start": pl.Int64(),  # its start, and that moment, on the clock of the rank's own work
    "own_needed": pl.Int64(),
}
KINDS = {
    "reduce_scatter": "reduce.?scatter",
    "all_reduce": "all.?reduce|cross_device_reduce",
    "all_gather": "all.?gather",
    "all_to_all": "all.?to.?all",
    "broadcast": "broadcast",
    "barrier": "barrier",
    "send_recv": "send.?recv",
    "send": "send",
    "recv": "recv",
    "reduce": r"(\b|_)reduce",
    "gather": "gather",
    "scatter": "scatter",
}
POINT_TO_POINT = ["send", "recv", "send_recv"]
_OVERLAP_NS = 100_000  # by which work may seem to start before what it waited for has ended
_LIBRARY_RANGE = re.compile(r"^([nr]ccl|xccl):(?!:)|^nccl[A-Z]")
# Bytes an element, by the names of c10's scalar types and of their C++ types.
_WIDTHS = (
    (r"float8|char|byte|bool|^u?int8", 1),
    (r"half|float16|short|^u?int16", 2),
    (r"double|long|float64|^u?int64", 8),
    (r"float|^u?int(32)?$", 4),
)

_ARGUMENTS = r'^\["[^"]*","[^"]*","(?<peer>\d{1,9})","(?<tag>\d{1,9})"'
_PEER_IN_NAME = r"(?:->|<-)(\d{1,9})$"


def kind_of(name: str) -> str:
    plain = function_name(name) if name.endswith(")") else name
    return next((k for k, regex in KINDS.items() if re.search(regex, plain, re.IGNORECASE)), plain)


def communicates_on_device(trace: Trace) -> bool:
    return bool(of_kind(trace.device, "communication").any())


def collective_rows(trace: Trace) -> np.ndarray:
    """Rows of `device`, or of `host` where the device has none."""
    if communicates_on_device(trace):
        return np.flatnonzero(of_kind(trace.device, "communication"))
    return np.flatnonzero(named(trace.host, vocabulary.HOST_COLLECTIVE))


def list_collectives(trace: "RankTrace") -> pl.DataFrame:
    """Describes the collectives, in the order of `collective_rows`."""
    rows, steps, parts = collective_rows(trace), trace.steps, trace.breakdown.parts
    if not len(rows) or parts is None:
        return pl.DataFrame(schema=COLLECTIVES)
    on_device = communicates_on_device(trace)
    frame = _on_device(trace, rows) if on_device else _on_host(trace, rows)
    starts, ends, issued = (ints(frame, column) for column in ("start", "end", "issued"))
    # Work with no launch runs in the step that it starts in, unless the file has launches.
    has_launches = len(trace.device) == 0 or (trace.device["launch"] >= 0).any()
    issued = np.where(issued > -NEVER, issued, -NEVER if has_launches else starts)
    index = np.searchsorted(ints(steps.table, "opens"), issued, side="right") - 1
    index[issued >= follow(ints(steps.table, "closes"), index)] = -1
    step = take(steps.table["step"], index)
    # Beside a device, a collective on the host shows as the device's wait for the host.
    exposed = parts["host" if len(trace.device) and not on_device else "communication"]
    origin, kinds = trace.identity.origin_ns, frame["collective"].cast(pl.String)
    may_carry = (kinds.is_in(POINT_TO_POINT) | ~kinds.is_in(list(KINDS))).to_numpy()
    messages = _carried_messages(trace, rows, may_carry, on_device)
    if not on_device:  # the backend stamps a message's start once it is under way
        posted = messages.list.first().struct.field("posted").fill_null(NEVER)
        starts = np.minimum(starts, posted.to_numpy())
    needed = _needed(trace, rows, starts, ends, messages)
    forward = trace.passes.filter(kind="forward")
    frame = frame.with_columns(
        pl.col("group_size").fill_null(pl.lit(trace.identity.group_size, pl.Int64)),
        step=step if steps.numbered else None,
        counted_step=pl.when(~take(steps.table["excluded"], index)).then(step),
        on_device=on_device,
        exposed=_share_out(exposed, _awaited_from(trace, rows, starts), ends),
        in_forward=Intervals.of(forward["issued"], forward["issued_last"]).holds(issued),
        messages=messages,
        needed=needed - ends,
        own_start=own_clock(trace, starts),
        own_needed=own_clock(trace, needed),
        issued=np.where(issued > -NEVER, issued, starts - NEVER // 2) + origin,
        start=starts + origin,
        end=ends + origin,
    )
    return conform(frame, COLLECTIVES)


def _awaited_from(trace: "RankTrace", rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """A message on the host holds the thread up only at its end; all else from its start."""
    if len(trace.device):
        return starts
    begins, _, awaited = trace.collective_waits
    by_row = np.zeros(len(trace.host), np.int64)
    by_row[rows], by_row[awaited] = starts, begins
    return np.where(named(trace.host, vocabulary.HOST_MESSAGE)[rows], by_row[rows], starts)


def _needed(
    trace: "RankTrace", rows: np.ndarray, starts: np.ndarray, ends: np.ndarray, messages: pl.Series
) -> np.ndarray:
    """Returns when each result is needed: as it ends, or at the next block, use or end."""
    blocked, nearly = trace.blocked, np.maximum(ends - _OVERLAP_NS, starts)
    step_ends, passes = ints(trace.steps.table, "end"), np.sort(ints(trace.passes, "start"))
    done = np.append(step_ends, -NEVER)[np.searchsorted(step_ends, nearly)]
    blocks = np.append(blocked.starts, NEVER)[np.searchsorted(blocked.ends, nearly)]
    taken = np.append(passes, NEVER)[np.searchsorted(passes, nearly)]
    sends = messages.list.eval(pl.element().struct.field("sends")).list.all()
    # A rank that works beside some of its sends waits for none, though it may idle beside them.
    only_sends = sends.fill_null(False).to_numpy()
    left_behind = (
        only_sends & (blocked.time_within(starts, ends) < nearly - starts)[only_sends].any()
    )
    needed = np.minimum(np.where(left_behind, NEVER, blocks), done)
    needed = np.maximum(np.where(sends.fill_null(True), needed, np.minimum(needed, taken)), ends)
    if trace.device.is_empty():
        _, untils, awaited = trace.collective_waits
        needed[np.searchsorted(rows, awaited)] = untils
    return np.asarray(needed)


def _share_out(exposed: Intervals, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Returns each collective's exposed time. Shared time goes to the first to start."""
    order = np.argsort(starts, kind="stable")
    taken = np.r_[-NEVER, np.maximum.accumulate(ends[order])[:-1]]
    shares = np.empty_like(starts)
    shares[order] = exposed.time_within(np.clip(taken, starts[order], ends[order]), ends[order])
    return shares


def _element_bytes(dtype: str | None) -> int | None:
    return next((w for regex, w in _WIDTHS if dtype and re.search(regex, dtype.lower())), None)


def _on_device(trace: Trace, rows: np.ndarray) -> pl.DataFrame:
    work, host = trace.device[rows], trace.host
    range_names, call_names = (
        take(host["name"], innermost_of(ints(work, "launch"), ints(host, "parent"), named(host, p)))
        for p in (_LIBRARY_RANGE, vocabulary.BACKEND_CALL)
    )
    # The kernel's name comes late: an all-to-all runs SendRecv, and RCCL has one kernel for all.
    range_kinds = rewrite(range_names, kind_of).cast(pl.String)
    guesses = [rewrite(names, kind_of).cast(pl.String) for names in (work["name"], call_names)]
    kinds = pl.coalesce(
        rewrite(work["collective"], kind_of).cast(pl.String),
        *(pl.when(kinds.is_in(list(KINDS))).then(kinds) for kinds in (range_kinds, *guesses)),
        guesses[0],
    )
    widths = {dtype: _element_bytes(dtype) for dtype in work["dtype"].unique().drop_nulls()}
    width = (
        pl.col("dtype").cast(pl.String).replace_strict(widths, default=None, return_dtype=pl.Int64)
    )
    return work.with_columns(
        collective=kinds,
        bytes=pl.col("elements") * width,
        issued=launch_times(trace, "start", -NEVER)[rows],
    )


def _on_host(trace: Trace, rows: np.ndarray) -> pl.DataFrame:
    calls = trace.host[rows]
    kinds = rewrite(calls["name"], kind_of)
    sizes = [
        _host_size(*call, trace.identity.group_size)
        for call in zip(kinds, calls["shapes"], calls["dtypes"], strict=True)
    ]
    measures = pl.DataFrame(sizes, {"elements": pl.Int64, "bytes": pl.Int64}, orient="row")
    return calls.with_columns(*measures, collective=kinds, issued="start", group_size=None)


def _host_size(
    kind: str, shapes: str | None, dtypes: str | None, group_size: int | None
) -> tuple[int | None, int | None]:
    """Gloo records its inputs, so an all-gather's size is the group's worth of them."""
    copies = group_size if kind == "all_gather" else 1
    if not shapes or not copies or not re.fullmatch(r"\[\[[\d,]*\](,\[[\d,]*\])*\]", shapes):
        return None, None
    elements = copies * sum(math.prod(shape) for shape in json.loads(shapes))
    width = _element_bytes(next(iter(re.findall(r'"([^"]+)"', dtypes or "")), None))
    return (elements, elements * width if width else None) if elements < 1 << 56 else (None, None)


def _carried_messages(
    trace: "RankTrace", rows: Ints, may_carry: Mask, on_device: bool
) -> pl.Series:
    """A list for each of `collective_rows`; null where it carries none. NCCL batches them."""
    posts = _posts(trace)
    if posts.is_empty():
        return pl.Series(dtype=pl.List(MESSAGE)).clear(len(rows))
    table = trace.device if on_device else trace.host
    issued = (launch_times(trace, "start", NEVER) if on_device else ints(table, "start"))[rows]
    # A batch is launched once, after the last of its calls.
    by_issue = np.argsort(issued, kind="stable")
    by_issue = by_issue[issued[by_issue] < NEVER]
    if not on_device:  # other collectives start on worker threads at any time
        by_issue = by_issue[may_carry[by_issue]]
    carrier = np.append(by_issue, -1)[np.searchsorted(issued[by_issue], ints(posts, "posted"))]
    posts = posts.with_columns(carrier=carrier, end=follow(ints(table, "end")[rows], carrier))
    posts = posts.filter(np.append(may_carry, False)[carrier])
    posts = posts.with_columns(backward=_is_backward(trace.passes, posts))
    lists = posts.group_by("carrier").agg(messages=pl.struct(list(MESSAGE.to_schema())))
    every = pl.DataFrame({"carrier": np.arange(len(rows))})
    return every.join(lists, on="carrier", how="left", maintain_order="left")["messages"]


def _posts(trace: Trace) -> pl.DataFrame:
    """The calls that hand a message to the backend, or else the backend's ranges for them."""
    host = trace.host.select("name", "start", "end", "arguments")
    calls = host.filter(named(host, vocabulary.MESSAGE_CALL)).sort("start")
    ranges = host.filter(named(host, vocabulary.MESSAGE_RANGE)).sort("start")
    name = pl.col("name").cast(pl.String)
    ranges = ranges.with_columns(named_peer=name.str.extract(_PEER_IN_NAME).cast(pl.Int64))
    posts = (calls if len(calls) else ranges.drop("named_peer")).join_asof(
        ranges.select("named_peer", at="start"), left_on="start", right_on="at", strategy="forward"
    )
    given = pl.col("arguments").cast(pl.String).str.extract_groups(_ARGUMENTS).struct
    return posts.select(
        sends=name.str.contains("send"),
        peer=pl.coalesce(
            given.field("peer").cast(pl.Int64),
            pl.when(pl.col("at") <= pl.col("end")).then("named_peer"),
        ),
        tag=given.field("tag").cast(pl.Int64),
        posted="start",
    )


def _is_backward(passes: pl.DataFrame, posts: pl.DataFrame) -> pl.Series:
    """A send follows the pass that made it, and a receive ends before the pass that takes it."""
    maker = np.searchsorted(ints(passes, "issued"), ints(posts, "posted")) - 1
    taker = np.searchsorted(np.maximum.accumulate(ints(passes, "start")), ints(posts, "end"))
    backward = (passes["kind"] != "forward").extend_constant(None, 1)
    return backward[np.where(posts["sends"], maker, taker)]
