"""Real CPU jobs. The faults are far larger than a busy machine's noise."""

import time

import pytest
import torch
from support.written import kinds
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.data import DataLoader

import stepscope


@pytest.fixture
def record(tmp_path):
    def run(step, count=4):
        with torch.profiler.profile() as profiler:
            for number in range(count):
                with torch.profiler.record_function(f"step {number}"):
                    step(number)
        profiler.export_chrome_trace(str(tmp_path / "trace.json"))
        return stepscope.load(tmp_path / "trace.json")

    return run


def fixes(run):
    report = run.report()
    return {each["kind"]: each["fix"] for each in report["plan"] + report["findings"]}


def test_attention_by_hand_is_named_and_the_fused_call_is_not(record):
    q = torch.randn(1, 4, 512, 8, requires_grad=True)
    by_hand = record(lambda _: ((q @ q.mT / 3).softmax(-1) @ q).sum().backward())
    assert "scaled_dot_product_attention" in fixes(by_hand)["attention"]
    fused = record(lambda _: scaled_dot_product_attention(q, q, q).sum().backward())
    assert "attention" not in fixes(fused)
    assert "attention" in fused.table("classes")["name"]


@pytest.mark.parametrize("fused", [False, True])
def test_an_optimizer_is_told_to_fuse_only_if_it_does_not(record, fused):
    weights = [nn.Parameter(torch.ones(100_000)) for _ in range(20)]
    for each in weights:
        each.grad = torch.ones(100_000)
    optimizer = torch.optim.AdamW(weights, fused=fused)
    fix = fixes(record(lambda _: optimizer.step()))["optimizer"]
    assert ("AdamW(params, fused=True)" in fix) != fused


def test_dropout_on_a_cpu_is_why_attention_is_not_fused_and_why_not_to_compile(record):
    q = torch.randn(4, 4, 256, 16, requires_grad=True)

    def step(_):
        x = scaled_dot_product_attention(q, q, q, dropout_p=0.1)
        for _ in range(40):
            x = nn.functional.dropout(x.tanh() * 2 + 1)
        x.sum().backward()

    found = {each["kind"]: each["fix_id"] for each in record(step).report()["findings"]}
    assert found["attention"] == "sdpa_without_dropout"
    assert "fusion" not in found


def test_a_closures_passes_are_not_the_optimizers_work(record):
    layer = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(layer.parameters())
    run = record(lambda _: optimizer.step(lambda: layer(torch.ones(4, 8)).sum().backward()))
    counts = dict(run.table("classes").select("name", "count").rows())
    assert (counts["matmul"], counts["optimizer"]) == (4 * 2, 4 * 2)


def test_a_loader_without_workers_is_named(record):
    batches = iter(DataLoader(range(4), collate_fn=lambda _: time.sleep(0.1) or torch.ones(9)))
    assert "has no workers" in fixes(record(lambda _: next(batches).sum()))["input"]


def test_compiling_for_each_new_shape_is_found(record):
    double = torch.compile(lambda x: x * 2, backend="eager", dynamic=False)
    double(torch.ones(1))
    sizes = [1, 1, 1, 2, 3, 4, 1]
    report = record(lambda number: double(torch.ones(sizes[number])), len(sizes)).report()
    assert (
        "TORCH_LOGS=recompiles"
        in report["findings"][kinds(report["findings"]).index("compile")]["fix"]
    )


def test_graph_breaks_are_found(record):
    pause = torch.compiler.disable(lambda: time.sleep(0.05))

    @torch.compile(backend="eager")
    def broken(x):
        x = x * 2
        pause()
        return x + 1

    broken(torch.ones(4))
    assert "TORCH_LOGS=graph_breaks" in fixes(record(lambda _: broken(torch.ones(4))))["compile"]
