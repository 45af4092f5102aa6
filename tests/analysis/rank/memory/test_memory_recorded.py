import torch
from torch.profiler import profile, record_function, schedule

import stepscope

MIB = 1 << 20


def record(path, step):
    window = schedule(wait=0, warmup=1, active=3, repeat=1)
    with profile(profile_memory=True, schedule=window) as profiler:
        for _ in range(4):
            step()
            profiler.step()
    profiler.export_chrome_trace(str(path))
    return stepscope.load(path)


def risks(run):
    return [finding for finding in run.report()["findings"] if finding["kind"] == "memory"]


def test_known_allocations(tmp_path):
    def step():
        with record_function("first"):
            kept = torch.ones(MIB)
            torch.zeros(MIB // 2)
        with record_function("second"):
            torch.cat([kept, kept])

    table = record(tmp_path / "trace.json", step).table("memory")

    assert table.select("operator", "region", "bytes").rows() == [
        ("aten::cat", "second", 8 * MIB),
        ("aten::ones", "first", 4 * MIB),
        ("(before the capture)", None, None),
    ]
    assert table.select("memory", "peak_allocated_bytes").row(0) == ("host", 12 * MIB)


def test_a_planted_leak_and_its_fix(tmp_path):
    model = torch.nn.Linear(256, 256)
    optimizer = torch.optim.Adam(model.parameters())
    history = []

    def step(keep):
        optimizer.zero_grad()
        with record_function("model"):
            output = model(torch.ones(1024, 256))
        output.sum().backward()
        optimizer.step()
        history.append(keep(output.detach()))

    leaking = record(tmp_path / "leak.json", lambda: step(lambda output: output))
    fixed = record(tmp_path / "fixed.json", lambda: step(torch.mean))

    [finding] = risks(leaking)
    assert finding["details"]["growth_bytes_per_step"] == MIB
    assert "aten::linear in model" in finding["evidence"]
    assert risks(fixed) == []
    assert fixed.report()["memory"]["peak_allocated_bytes"] < 4 * MIB  # not the first capture's


def test_the_table_names_the_operator_and_the_region(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU())
    with profile(profile_memory=True) as profiler:
        with record_function("model"):
            loss = model(torch.randn(512, 256)).sum()
        loss.backward()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))

    table = stepscope.load(tmp_path / "trace.json").table("memory")

    assert ("aten::linear", "model") in table.select("operator", "region").rows()
