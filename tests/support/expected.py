"""Compares a report with a case of the real profiles' expected.json, at its stated tolerances."""

import json

import pytest


def check(report, traces, case):
    expected = json.loads((traces / "expected.json").read_text())[case]
    assert len(report["ranks"]) == len(expected)
    for rank, wanted in zip(report["ranks"], expected, strict=True):
        for key in {"rank", "device_events"} & set(wanted):
            assert rank[key] == wanted[key], key
        for key, ms in wanted.get("totals_ms", {}).items():
            assert rank["totals_ms"][key] == pytest.approx(ms, rel=1e-3, abs=2e-3), key
        if "step_times_ms" in wanted:
            times = [step["time_ms"] for step in rank["steps"]]
            assert times == pytest.approx(wanted["step_times_ms"], rel=0.01)
        if "median_step_ms" in wanted:
            median = rank["step_time_ms"]["median"]
            assert median == pytest.approx(wanted["median_step_ms"], rel=0.01)
        for part, ms in wanted.get("mean_breakdown_ms", {}).items():
            slack = 0.01 * rank["step_time_ms"]["mean"]
            assert rank["breakdown_ms"][part] == pytest.approx(ms, abs=slack), part
        for step in rank["steps"]:
            if None not in step["breakdown_ms"].values():
                assert sum(step["breakdown_ms"].values()) == pytest.approx(step["time_ms"])
