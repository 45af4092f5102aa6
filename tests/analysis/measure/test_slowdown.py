"""A slowdown with written traces from before and after it."""

import pytest
from support.slowdowns import slowed

from stepscope.common.errors import UsageError


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ("input", "all of it is input on rank 1, in fetch() at data.py:7."),
        ("host", "all of it is on the host on rank 1, in log() at train.py:30."),
        ("compute", "all of it is compute on rank 1, in aten::mm."),
    ],
)
def test_the_finding_names_the_step_the_part_the_rank_and_the_place(tmp_path, part, cause):
    report = slowed(tmp_path, part).report()

    finding = report["findings"][0]
    assert (finding["kind"], finding["ranks"]) == ("slowdown", [1])
    assert finding["details"]["from_step"] == 300
    assert finding["message"] == report["verdict"]
    assert report["verdict"].startswith("Since step 300 a step takes 1")
    assert report["verdict"].endswith(cause)
    assert not {"straggler", "uneven_steps"} & {each["kind"] for each in report["findings"]}
    assert report["plan"][0]["predicted_ms"] == pytest.approx(100, rel=0.01)


def test_the_captures_are_not_pooled_but_all_can_be_reached(tmp_path):
    run = slowed(tmp_path, "input")

    report = run.report()
    assert report["breakdown_ms"]["input"] == pytest.approx(10)
    assert report["profiler_overhead"] == pytest.approx(0, abs=0.01)
    assert "later_captures" in [each["kind"] for each in report["warnings"]]
    assert run.sql("SELECT max(step) FROM host").item() == 402


@pytest.mark.parametrize(("windows", "places"), [((), []), ((400,), ["fetch() at data.py:7"])])
def test_with_fewer_captures(tmp_path, windows, places):
    finding = slowed(tmp_path, "input", windows).report()["findings"][0]

    assert (finding["details"]["part"], finding["details"]["places"]) == ("input", places)


def test_a_diff_of_two_ranges_of_one_run(tmp_path):
    run = slowed(tmp_path, "input")

    whole = run.diff(run, before_steps=range(300), after_steps=range(300, 500), fail_above=5)
    assert run.diff(run, before_steps="0:300", after_steps="300:500", fail_above=5) == whole
    within = run.diff(run, before_steps=range(10, 11), after_steps=range(11, 13))

    assert whole["change"]["ms"] == pytest.approx(60 / 2, rel=0.02)
    assert whole["breakdown"]["parts"]["input"]["change_ms"] == pytest.approx(60 / 2)
    assert whole["gate"]["outcome"] == "failed"
    assert whole["after"]["source"].endswith("steps 300:500")
    assert "stacks_on_one_side" in [each["kind"] for each in whole["warnings"]]
    assert (within["before"]["steps"], within["after"]["steps"]) == (1, 2)
    with pytest.raises(UsageError, match="600:700 hold no timed step; the run has steps 0 to 499"):
        run.diff(run, after_steps=range(600, 700))


def test_steps_lists_the_metered_steps_beside_the_traced_ones(tmp_path):
    listed = slowed(tmp_path, "input").steps()["metered_steps"]

    assert [each["step"] for each in listed] == list(range(500))
    assert (listed[301]["slowest_rank"], listed[301]["input_ms"]) == (1, 70)
    assert (listed[9]["excluded"], listed[10]["excluded"]) == (None, "profiled")
