"""What an expert would conclude from the real profiles. The conclusions are model-labelled."""

import gzip
import json
import re

import pytest
from rich.console import Console
from rich.text import Text
from support.written import kinds

import stepscope
from stepscope.analysis.documents.report import FlopOptions, full_report
from stepscope.render.terminal.report import report_view

CASES = {
    "nsight": "cuda-graphs fp32-matmuls parameter-uploads slow-input ten-steps",
    "torch": """copy-per-element h100-stacks-shapes host-runs-ahead launch-bound memory-events
    optimizer-markers-only resnet50-slow-input same-microsecond start-up two-of-128-ranks
    unfused-attention vllm-steps""",
    "xplane": "tpu-training",
}
NAMES = [f"{folder}/{name}" for folder, names in CASES.items() for name in names.split()]


@pytest.fixture(scope="module")
def verdicts(traces):
    return json.loads((traces / "verdicts.json").read_text())


def test_no_verdict_is_left_out(verdicts):
    assert sorted(verdicts) == sorted(NAMES)


@pytest.mark.parametrize("case", NAMES)
def test_the_verdict_holds(real_run, verdicts, case):
    assert_holds(real_run(case), verdicts[case])


@pytest.mark.parametrize("case", ["megatron-tp2", "aphelack-vit"])
def test_the_verdicts_on_later_profiles_hold(traces, case):
    folder = traces.parent / "advice"
    wanted = json.loads((folder / "verdicts.json").read_text())[case]
    assert_holds(stepscope.load(folder / case), wanted)


def assert_holds(run, wanted):
    report = run.report()
    findings, step_ms = report["findings"], report["step_time_ms"]["mean"]
    named = {*kinds(findings), *kinds(report["plan"])}
    savings = {each["kind"]: each["saving_ms"] or 0 for each in findings}
    text = json.dumps([report[key] for key in ("verdict", "findings", "plan", "warnings")])
    shares = dict(run.table("classes").select("name", "share").rows())
    checks = {
        **dict.fromkeys(("why", "files", "licence"), bool),
        "first": lambda allowed: findings[0]["kind"] in allowed,
        "also": named.issuperset,
        "never": named.isdisjoint,
        "saving_share": lambda ranges: all(
            low <= savings[kind] / step_ms <= high for kind, (low, high) in ranges.items()
        ),
        "max_saving_ms": lambda most: max(savings.values(), default=0) <= most,
        "says": lambda pattern: re.search(pattern, text, re.IGNORECASE),
        "never_says": lambda pattern: not re.search(pattern, text, re.IGNORECASE),
        "classes": lambda known: all(abs(shares[name] - known[name]) <= 0.03 for name in known),
        "median_step_ms": lambda ms: report["step_time_ms"]["median"] == pytest.approx(ms, 0.03),
        "trusted": lambda trusted: run.whatif(remove="gc")["trusted"] == trusted,
    }
    assert [key for key, value in wanted.items() if not checks[key](value)] == []

    assert all(saving <= step_ms for saving in savings.values())
    predicted = [step_ms, *(each["predicted_ms"] for each in report["plan"]), 0]
    assert predicted == sorted(predicted, reverse=True)
    for each in (each for each in findings if each["saving_ms"]):
        low, high = each["saving_range_ms"]
        assert low <= each["saving_ms"] <= high <= low + step_ms / 3
        if each["saving_from"] == "replay" and each["kind"] != "slow_operator":
            assert run.whatif(remove=each["kind"])["gain_ms"] >= each["saving_ms"] - 1e-6


def test_the_report_and_whatif_agree_where_the_file_has_no_launches(real_run):
    run = real_run("xplane/tensorflow-gpu")
    (found,) = run.report()["findings"]
    most = run.whatif(remove="host")["gain_ms"]
    assert found["saving_ms"] == pytest.approx(0.75 * most)
    assert most == pytest.approx(run.report()["breakdown_ms"]["host"], rel=0.01)


@pytest.mark.parametrize("width", [60, 80, 120])
def test_the_terminal_cuts_no_cause_and_no_fix_short(real_run, width):
    loaded, console = real_run("torch/resnet50-slow-input")._loaded, Console(width=width)
    report = full_report(loaded, FlopOptions())
    with console.capture() as captured:
        console.print(report_view(report, None))
    text = " ".join(Text.from_ansi(captured.get()).plain.split())
    assert len(report.findings) == 3
    assert all(f.message.removesuffix(".") in text and f.fix.text in text for f in report.findings)


@pytest.mark.parametrize(
    "case", ["host-runs-ahead", "resnet50-slow-input", "ddp-collective-metadata", "vllm-steps"]
)
def test_steps_are_found_again_once_their_markers_are_taken_out(real_run, traces, tmp_path, case):
    (path,) = (traces / "torch" / case).iterdir()
    text = gzip.decompress(path.read_bytes())
    (tmp_path / "trace.json").write_bytes(
        re.sub(rb"ProfilerStep#|Optimizer\.|execute_", b"x", text)
    )
    marked, found = real_run(f"torch/{case}").steps(), stepscope.load(tmp_path).steps()
    assert found["ranks"][0]["step_marker"] == "repeating kernels"
    assert "steps_inferred" in kinds(found["warnings"])
    assert found["step_time_ms"]["median"] == pytest.approx(marked["step_time_ms"]["median"], 0.05)
