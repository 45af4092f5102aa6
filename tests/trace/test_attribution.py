"""Attribution on small traces with known answers, and on real profiles."""

import re
import sqlite3

import numpy as np
import polars as pl
import pytest
from support.captures import document, linked

import stepscope
from stepscope.analysis.rank import regions
from stepscope.trace.checks.checking import checked
from stepscope.trace.derived.region_tree import xla_phase, xla_scopes
from stepscope.trace.rank_trace import RankTrace
from stepscope.trace.schema import DEVICE, HOST, Identity, Trace, conform

MS = 1_000_000


class Events:
    """Builds a trace. Times are milliseconds."""

    def __init__(self):
        self.host, self.device = [], []

    def add(self, name, start, end, kind="range", thread=1, **columns):
        times = {"start": start * MS, "end": end * MS}
        self.host.append({"name": name, "kind": kind, "thread": thread} | times | columns)

    def launch(self, at, ms, thread=1, **columns):
        number = len(self.device)
        self.add("cudaLaunchKernel", at, at + 1, "api", thread, correlation=number)
        times = {"start": (at + 1) * MS, "end": (at + 1 + ms) * MS}
        self.device.append(
            {"name": "k", "kind": "compute", "correlation": number} | times | columns
        )

    def trace(self):
        host, device = (
            conform(pl.DataFrame(self.host, infer_schema_length=None), HOST),
            conform(pl.DataFrame(self.device), DEVICE),
        )
        return checked(Trace(identity=Identity(source="x"), host=host, device=device))

    def part(self, marker=None):
        trace = self.trace()
        return regions.region_parts(RankTrace.of(trace, marker))


def times(*parts):
    table = regions.region_table(pl.concat(parts))
    return table.select("path", "forward_ms", "backward_ms", "recompute_ms").rows()


def test_backward_on_another_thread_counts_for_its_cause_and_for_the_range_around_it():
    events = Events()
    events.add("ProfilerStep#1", 0, 200)
    events.add("model", 1, 40)
    events.add("mlp", 10, 30)
    events.add("aten::mm", 11, 15, "operator", sequence=7, backward=False)
    events.launch(12, 3)
    events.launch(32, 2)
    events.add("backward", 50, 100)
    events.add("MmBackward0", 60, 70, "operator", 2, sequence=7, backward=True, forward_thread=1)
    events.launch(61, 6, thread=2)
    events.add("nccl:all_reduce", 120, 130)
    events.launch(121, 1)
    assert times(events.part()) == [
        ("model", 5, 6, 0),
        ("model/mlp", 3, 6, 0),
        ("backward", 0, 6, 0),
        ("(no region)", 1, 0, 0),
    ]
    device = RankTrace.of(events.trace()).attribution.device
    assert device.frame().rows() == [
        ("model/mlp", "forward"),
        ("model", "forward"),
        ("model/mlp", "backward"),
        (None, None),
    ]
    assert device.inside(re.compile("^mlp$")).tolist() == [True, False, True, False]


def test_live_backward_ranges_find_their_region_below_a_users_own_range():
    events = Events()
    events.add("forward", 0, 20)
    events.add("mlp", 1, 10)
    events.launch(2, 3)
    events.add("stepscope.pass (backward)", 30, 90)
    events.add("mlp (backward)", 40, 80, thread=2)
    events.add("mlp", 41, 50, thread=2)
    events.launch(42, 3, thread=2)
    events.launch(60, 7, thread=2)
    assert times(events.part())[:2] == [("forward", 3, 7, 3), ("forward/mlp", 3, 7, 3)]


def test_times_are_per_counted_step_over_all_ranks_and_a_given_marker_is_no_region():
    parts = []
    for name in ("first stage", "second stage"):
        events = Events()
        for number, (start, end) in enumerate([(0, 500), (500, 600), (600, 700), (700, 800)]):
            events.add(f"round {number}", start, end)
            events.add(name, start + 1, start + 5)
            events.launch(start + 2, 8 if number else 400)
        parts.append(events.part(re.compile("round")))
    assert times(*parts) == [
        ("first stage", 4, 0, 0),
        ("second stage", 4, 0, 0),
        ("(no region)", 0, 0, 0),
    ]


def test_with_no_device_the_rows_add_up_to_the_step():
    events = Events()
    events.add("ProfilerStep#1", 0, 100)
    events.add("a", 10, 30)
    events.add("aten::mm", 11, 15, "operator", sequence=1, backward=False)
    events.add("MmBackward0", 40, 70, "operator", sequence=1, backward=True, forward_thread=1)
    events.add("SumBackward0", 70, 75, "operator", sequence=2, backward=True, forward_thread=1)
    events.add("gloo:all_reduce", 12, 90, thread=2)
    assert times(events.part()) == [("a", 20, 30, 0), ("(no region)", 45, 5, 0)]


def test_lost_device_work_gives_no_times():
    events = Events()
    events.add("a", 0, 10)
    events.add("cudaLaunchKernel", 1, 2, "api", correlation=1)
    assert times(events.part())[0] == ("a", None, None, None)


@pytest.mark.parametrize(
    ("name", "scopes", "phase"),
    [
        ("jit(step)/jit(main)/jvp(Model)/mlp/dot_general:", ["Model", "mlp"], "forward"),
        ("jit(step)/transpose(jvp(Model))/while/body/mlp/mul", ["Model", "mlp"], "backward"),
        ("jit(step)/transpose(jvp(a/b))/jit(relu)/max", ["a", "b"], "backward"),
        ("jit(f)/transpose(jvp(a))/checkpoint/rematted_computation/b/sin", ["a", "b"], "recompute"),
        ("jit(f)/a/transpose[permutation=(1, 0) name=x/y]", ["a"], "forward"),
        ("gradient_tape/model/dense/MatMul:MatMul", ["model", "dense"], "backward"),
        ("XlaModule:", [], "forward"),
    ],
)
def test_xla_names(name, scopes, phase):
    assert (xla_scopes(name), xla_phase(name)) == (scopes, phase)


def test_xla_work_goes_by_its_scopes():
    events = Events()
    events.launch(0, 2, framework_name="jit(f)/jvp(mlp)/dot_general")
    events.launch(10, 4, framework_name="jit(f)/transpose(jvp(mlp))/dot_general")
    events.launch(20, 1, framework_name="jit(f)/add")
    assert times(events.part()) == [("mlp", 2, 4, 0), ("(no region)", 1, 0, 0)]


def test_backward_nodes_agree_with_the_profilers_own_flows(traces):
    path = traces / "torch/ddp-collective-metadata/nccl_data.json.gz"
    flows = {}
    for event in document(path)["traceEvents"]:
        if event.get("cat") == "fwdbwd":
            flows.setdefault(event["id"], {})[event["ph"]] = event
    flows = [flow for flow in flows.values() if len(flow) == 2]
    assert len(flows) > 500
    # A region of its own around every forward operator leaves no room for a near miss.
    trace = linked(path)
    base = document(path).get("baseTimeNanoseconds", 0) - trace.identity.origin_ns
    starts, threads = trace.host["start"].to_numpy(), trace.host["thread"].to_numpy()
    numbered = trace.host["sequence"].is_not_null().to_numpy()

    def row_of(event):
        rows = np.flatnonzero(numbered & (threads == event["tid"]))
        distances = np.abs(starts[rows] - (round(event["ts"] * 1000) + base))
        assert distances.min() < 500
        return rows[distances == distances.min()][-1]

    pairs = [(row_of(flow["s"]), row_of(flow["f"])) for flow in flows]
    added = trace.host[[forward for forward, _ in pairs]].select("thread", "start", "end")
    added = added.with_columns(
        name=pl.format("flow {}", pl.int_range(pl.len())), kind=pl.lit("range")
    )
    host = pl.concat([trace.host.select(list(HOST)), conform(added, HOST)])
    marked = checked(Trace(identity=trace.identity, host=host))
    labels = RankTrace.of(marked).attribution.host.frame().filter(marked.host["kind"] != "range")
    places = np.cumsum((trace.host["kind"] != "range").to_numpy()) - 1
    for number, (_, backward) in enumerate(pairs):
        region, phase = labels.row(places[backward])
        assert (region.rpartition("/")[2], phase) == (f"flow {number}", "backward")


def test_an_nvtx_range_gets_the_kernels_of_the_autograd_thread(traces):
    path = traces / "nsight/operator-ranges/report.sqlite"
    query = """
        SELECT sum(k.end - k.start) FROM CUPTI_ACTIVITY_KIND_KERNEL k
        WHERE correlationId IN (
            SELECT correlationId FROM CUPTI_ACTIVITY_KIND_RUNTIME WHERE start BETWEEN ? AND ?)"""
    window = """
        SELECT start, end FROM NVTX_EVENTS LEFT JOIN StringIds ON id = textId
        WHERE coalesce(text, value) = 'backward pass'"""
    database = sqlite3.connect(f"file:{path}?mode=ro", uri=True)
    (expected,) = database.execute(query, database.execute(window).fetchone()).fetchone()
    database.close()
    rows = stepscope.load(path).table("regions").rows_by_key("name", named=True, unique=True)
    assert rows["backward pass"]["total_ms"] == pytest.approx(expected / MS, rel=0.005)
    assert rows["computing softmax"]["backward_ms"] > rows["computing softmax"]["forward_ms"] > 0


def test_a_range_named_backward_is_backward_without_sequence_numbers(traces):
    table = stepscope.load(traces / "nsight/ten-steps").table("regions")
    rows = table.rows_by_key("path", named=True, unique=True)
    assert rows["backward"]["backward_ms"] > rows["forward"]["forward_ms"] > 1
    assert rows["backward"]["forward_ms"] == rows["forward"]["backward_ms"] == 0


def test_recompute_is_found_in_a_real_trace_and_only_in_checkpointed_modules(traces):
    table = stepscope.load(traces / "torch/mi300-device-behind").table("regions")
    rerun = table.filter(pl.col("recompute_ms") > 0, pl.col("depth") > 2)
    assert len(rerun) > 40
    assert rerun["path"].str.contains("CheckpointWrapper").all()


def test_regions_that_nest_deeper_than_python_recurses():
    events = Events()
    for depth in range(1500):
        events.add("r", depth, 4000 - depth)
    events.add("a/b", 4000, 4010)
    events.launch(2000, 5)
    events.launch(4001, 7)
    table = regions.region_table(events.part())
    assert table["depth"].to_list() == [0, *range(1500), 0]
    assert table["total_ms"].to_list() == [7, *[5] * 1500, 0]
    assert table["path"][:3].to_list() == ["a/b", "r", "r/r"]
