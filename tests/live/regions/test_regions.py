"""Regions in real PyTorch traces. Matmuls are counted, so that only one test depends on time."""

import copy
import json
import pickle
import time
from collections import Counter

import pytest
import torch
from support.captures import linked, names_in, run_examples, run_script
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepscope
from stepscope import UsageError, region, tag_modules
from stepscope.trace.rank_trace import RankTrace


def leaf():
    return torch.randn(4, 4, requires_grad=True)


def record(folder, function, **options):
    stepscope.profile(folder, wait=True, **{"stacks": False} | options)(function)()
    (path,) = folder.glob("*.gz")
    return path


def count(path, operator="aten::mm"):
    """{(region, phase): calls of the operator}"""
    trace = linked(path)
    labels = RankTrace.of(trace).attribution.host.frame().filter(trace.host["name"] == operator)
    return dict(Counter(labels.iter_rows()))


def both_ways(**matmuls):
    """A matmul of two tensors that need gradients has two in its backward."""
    return {
        (name.replace("_", "/"), phase): factor * n
        for name, n in matmuls.items()
        for phase, factor in (("forward", 1), ("backward", 2))
    }


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)

    def forward(self, x):
        return self.down(self.up(x).sin()).sin()


class Model(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(layers))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def test_times_in_forward_and_in_backward_agree_with_the_scripts_own_clock(tmp_path, cli):
    clock_ms = {}

    def nap(key, x):
        start = time.perf_counter()
        time.sleep(0.1 if "heavy" in key else 0.01)
        clock_ms[key] = (time.perf_counter() - start) * 1000
        return x.clone()

    class Nap(torch.autograd.Function):
        @staticmethod
        def forward(context, x, name):
            context.region = name
            return nap((name, "forward_ms"), x)

        @staticmethod
        def backward(context, gradient):
            return nap((context.region, "backward_ms"), gradient), None

    def step():
        x = leaf()
        for name in ("light", "heavy"):
            with region(name):
                x = Nap.apply(x, name)
        x.sum().backward()

    record(tmp_path, step)
    rows = json.loads(cli("table", "regions", tmp_path, "--json").stdout)
    by_name = {row["name"]: row for row in rows}
    assert by_name.keys() == {"heavy", "light", "(no region)"}
    mean = stepscope.load(tmp_path).report()["step_time_ms"]["mean"]
    assert sum(row["total_ms"] for row in rows) == pytest.approx(mean, rel=0.01)
    for (name, phase), ms in clock_ms.items():
        assert 0.99 * ms < by_name[name][phase] < 1.01 * ms + mean - sum(clock_ms.values())


@pytest.mark.parametrize("named", [region, torch.profiler.record_function])
def test_nesting_shared_inputs_side_outputs_and_in_place_operators(tmp_path, named):
    def step():
        x, w, side = leaf(), leaf(), []
        with named("a"):
            y = x @ w
            with named("b"):
                side.append((x @ w @ w).sum())
        with named("c"):
            y[:2].mul_(x[:2])
            z = x @ w
        (y.sum() + z.sum() + side[0] + (x @ w).sum()).backward()

    path = record(tmp_path, step)
    assert count(path) == both_ways(a=1, a_b=2, c=1) | {(None, None): 3}
    assert count(path, "torch::autograd::CopySlices") == {("c", "backward"): 1}


@pytest.mark.parametrize("stacks", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_recompute_in_the_forward_regions(tmp_path, reentrant, stacks):
    x, w = leaf(), leaf()

    def block(x):
        x = x @ w
        with region("a"):
            x = x @ w @ w
        with region("b"):
            return (x @ w).sin()

    def step():
        with region("block"):
            y = checkpoint(block, x, use_reentrant=reentrant)
        y.sum().backward()

    rerun = {("block", "recompute"): 1, ("block/a", "recompute"): 2, ("block/b", "recompute"): 1}
    path = record(tmp_path, step, stacks=stacks)
    assert count(path) == both_ways(block=1, block_a=2, block_b=1) | rerun
    table = stepscope.load(path).table("regions")
    assert table["calls_per_step"].to_list() == [1, 1, 1, None]
    assert (table["recompute_ms"][:3] > 0).all()


def test_a_gradient_penalty_is_no_recompute(tmp_path):
    def step():
        x, w = leaf(), leaf()
        with region("a"):
            y = (x @ w).sin().sum()
        (gradient,) = torch.autograd.grad(y, x, create_graph=True)
        gradient.square().sum().backward()

    assert count(record(tmp_path, step)) == {("a", "forward"): 1, ("a", "backward"): 5}


def test_a_range_around_backward_takes_what_no_forward_region_claims(tmp_path):
    def step():
        with region("a"):
            y = leaf() @ leaf()
        loss = (y @ leaf()).sum()
        with region("back"):
            loss.backward()

    assert count(record(tmp_path, step)) == both_ways(a=1) | {
        (None, None): 1,
        ("back", "backward"): 2,
    }


def test_module_frames_serve_as_regions(tmp_path):
    block = Block()
    path = record(tmp_path, lambda: block(leaf()).sum().backward(), stacks=True)
    assert {key: n for key, n in count(path).items() if key[1] == "backward"} == {
        ("Block_0/Linear_0", "backward"): 2,
        ("Block_0/Linear_1", "backward"): 2,
    }


def test_awkward_names_come_back(tmp_path):
    def step():
        for name in ("注意", 'say "x"', "a\tb"):
            with region(name):
                leaf() @ leaf()

    assert {name for name, _ in count(record(tmp_path, step))} == {"注意", "say 'x'", "a\tb"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"depth": 0}, ["Model"]),
        ({"depth": 1}, ["Model", "layers.0", "layers.1"]),
        ({"filter": Block}, ["layers.0", "layers.1"]),
        ({"filter": r"1\.up$"}, ["layers.1.up"]),
        ({"filter": lambda name, _: "0" in name, "depth": 1}, ["layers.0"]),
    ],
)
def test_tags_follow_depth_and_filter_and_can_be_removed(tmp_path, options, expected):
    model = Model()
    tags = tag_modules(model, **options)

    def step():
        model(leaf())
        tags.remove()
        model(leaf())

    assert names_in(record(tmp_path, step), "user_annotation")[1:] == expected


def test_tags_and_regions_change_no_gradient(tmp_path):
    plain, x = Model(), leaf()
    tagged = copy.deepcopy(plain)
    tag_modules(tagged)
    plain(x).sum().backward()
    record(tmp_path, region("all")(lambda: copy.deepcopy(tagged) and tagged(x).sum().backward()))
    for left, right in zip(plain.parameters(), tagged.parameters(), strict=True):
        assert torch.equal(left.grad, right.grad)


def test_ranges_close_when_forward_raises(tmp_path):
    model = Model(1)
    tag_modules(model)

    def step():
        with pytest.raises(RuntimeError), region("a"):
            model(torch.ones(3, 3))
        torch.ones(1).cos()

    assert count(record(tmp_path, step), "aten::cos") == {(None, None): 1}


def test_a_profiler_sees_a_region_that_has_long_been_idle(tmp_path):
    idle = region("long idle")
    for _ in range(5000):
        with idle:
            pass
    path = record(tmp_path, idle(lambda: leaf() @ leaf()))
    assert count(path) == {("long idle", "forward"): 1}


@pytest.fixture
def graphs():
    """The graphs that torch.compile hands to `graphs.backend`."""

    class Graphs(list):
        def backend(self, module, _):
            self.append(module)
            return module

    torch.compiler.reset()
    return Graphs()


def test_fullgraph_compiles_once_with_and_without_a_profiler(tmp_path, graphs):
    model = Model()
    tag_modules(model)
    decorated = region("decorated")(lambda x: x.cos())

    @torch.compile(backend=graphs.backend, fullgraph=True)
    def forward(x):
        with region("a"):
            return decorated(model(x))

    forward(leaf())
    path = record(tmp_path, region("around")(lambda: forward(leaf())))
    assert len(graphs) == 1
    assert count(path) == {("around", "forward"): 4}


def test_tagged_blocks_share_one_compiled_graph(tmp_path, graphs):
    model = Model(10)
    for block in model.layers:
        block.compile(backend=graphs.backend, fullgraph=True)
    tag_modules(model)
    model(leaf())
    counts = count(record(tmp_path, lambda: model(leaf()).sum().backward()))
    assert len(graphs) == 1
    assert counts["Model/layers.9", "backward"] == 4


def test_a_graph_may_break_inside_a_region(graphs):
    def forward(x):
        with region("a"):
            x = x.sin()
            torch._dynamo.graph_break()
            return x.cos()

    torch.compile(forward, backend=graphs.backend)(leaf())
    assert len(graphs) == 2


def test_fsdp2_with_checkpointing(tmp_path):
    script = """
import stepscope, torch, torch.distributed as dist, torch.multiprocessing as mp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
import torch._inductor.config

def train(rank):
    dist.init_process_group("gloo", init_method=f"file://{__file__}.store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    blocks = [nn.Sequential(nn.Linear(4, 4, bias=False), nn.GELU()) for _ in range(2)]
    model = nn.Sequential(*(fully_shard(checkpoint_wrapper(b), mesh=mesh) for b in blocks))
    fully_shard(model, mesh=mesh)
    stepscope.tag_modules(model, filter=r"^\\d")
    for _ in range(2):
        with stepscope.profile("out", name="step", start=1, stacks=False):
            loss = model(torch.randn(4, 4, requires_grad=True)).sum()
            stepscope.graph(loss, f"{rank}.dot", model=model)
            loss.backward()
    dist.destroy_process_group()

mp.start_processes(train, nprocs=2, start_method="fork")
"""
    run_script(tmp_path, script)
    phases = {"forward": 1, "backward": 2, "recompute": 1}
    expected = {(f"{i}/{i}.0", phase): n for i in range(2) for phase, n in phases.items()}
    for rank in range(2):
        assert count(tmp_path / f"out/step_call1_rank_{rank}.pt.trace.json.gz") == expected
    assert "1.0.weight" in (tmp_path / "0.dot").read_text()


def test_misuse_raises():
    with pytest.raises(UsageError, match="takes a name"):
        region(leaf)
    with pytest.raises(UsageError, match="generator"):
        region("a")(lambda: (yield))
    with pytest.raises(UsageError, match="no module"):
        tag_modules(Model(), filter="missing")


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = run_examples("meter.md", "Name regions")["table"]
    assert {"encoder", "encoder/Sequential/0", "loss"} <= set(table["path"])
    assert (table["backward_ms"] > 0).all()


def test_a_tagged_model_pickles_and_scripts_as_if_it_had_no_tags(tmp_path):
    model, x = Model(), leaf()
    plain = pickle.dumps(model)
    with tag_modules(model), tag_modules(model, depth=0):
        pickled = pickle.dumps(model)
        assert torch.equal(torch.jit.script(model)(x), model(x))
        assert "layers.1.up" in names_in(record(tmp_path, lambda: model(x)), "user_annotation")
    assert b"stepscope" not in pickled
    assert len(pickled) == len(plain)


def test_removing_tags_also_frees_deep_copies_and_spares_the_users_hooks(tmp_path):
    model, calls = Model(), []
    handle = model.register_forward_hook(lambda *_: calls.append(1))
    tags = tag_modules(model, depth=0)
    twin = copy.deepcopy(copy.deepcopy(model))

    def step():
        twin(leaf())
        tags.remove()
        twin(leaf())

    assert names_in(record(tmp_path, step), "user_annotation")[1:] == ["Model"]
    assert (len(calls), len(twin._forward_hooks), len(twin._forward_pre_hooks)) == (2, 1, 0)
    handle.remove()
    assert not model._forward_hooks
