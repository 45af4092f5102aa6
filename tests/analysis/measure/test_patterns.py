"""Logs with planted changes, whose kind, step, part and ranks are known."""

import numpy as np
import pytest
from support.step_logs import noisy, write
from support.written import finding

import stepscope
from stepscope.common.records.log_events import Compile
from stepscope.common.shifts import ShiftDetector

STEP = np.arange(1000)


def history(folder):
    return stepscope.load(folder).steps()["history"]


def brief(folder, *keys):
    return [tuple(each[key] for key in ("kind", *keys)) for each in history(folder)]


@pytest.mark.parametrize("seed", range(4))
def test_noise_and_wander_are_no_pattern(tmp_path, seed):
    assert history(write(tmp_path, noisy(noise=0.08, wander=0.02, seed=seed))) == []


@pytest.mark.parametrize("share", [0.3, 0.5])
def test_batches_in_two_sizes_are_no_shift(tmp_path, share):
    is_large = np.random.default_rng(1).random(1000) < share

    assert history(write(tmp_path, noisy() * (1 + 0.6 * is_large))) == []


@pytest.mark.parametrize("every", [2, 3, 4])
def test_a_short_period_as_in_gradient_accumulation(tmp_path, every):
    times = noisy() + 80 * (STEP % every == 1)

    assert brief(write(tmp_path, times), "every") == [("periodic", every)]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("slower", [(1.15, 1.15), (1, 1.25)], ids=["both kinds", "one kind"])
def test_a_slowdown_of_alternating_steps_is_the_same_live_and_in_the_report(tmp_path, seed, slower):
    at = 300 + 37 * seed
    times = noisy(seed=seed) * (1 + STEP % 2) * np.where(at > STEP, 1, np.take(slower, STEP % 2))
    detector, live = ShiftDetector(), []
    for second in np.array_split(STEP, 50):
        detector.add((int(step), times[step] * 1e6) for step in second)
        live += filter(None, [detector.check()])

    details = finding(stepscope.load(write(tmp_path, times)).report(), "slowdown")["details"]

    after_ms = 50 * slower[0] + 100 * slower[1]
    assert [details["from_step"], *(each.from_step for each in live)] == pytest.approx(
        [at] * 2, abs=5
    )
    assert (details["before_ms"], details["after_ms"]) == pytest.approx((150, after_ms), rel=0.02)


def test_loader_workers_that_fall_behind_are_one_slowdown(tmp_path):
    waits = 120.0 * (STEP % 4 == 0) * (STEP >= 500)

    report = stepscope.load(write(tmp_path, noisy() + waits, input=waits)).report()

    [found] = report["findings"]
    details = found["details"]
    assert (details["from_step"], details["part"]) == (pytest.approx(500, abs=5), "input")
    assert (details["before_ms"], details["after_ms"]) == pytest.approx((100, 130), rel=0.02)


def test_all_four_kinds_in_one_run_are_told_apart(tmp_path):
    times = noisy(2000, noise=0.02)
    step = np.arange(2000)
    times *= 1 + 0.3 * (step >= 500) + 0.5 * (step - 1200).clip(0) / 800
    times += 150 * (step % 50 == 49) + 3000 * (step == 777)

    periodic, shift, one_off, drift = history(write(tmp_path, times))

    assert (periodic["kind"], periodic["every"], periodic["count"]) == ("periodic", 50, 40)
    assert periodic["cost_ms"] == pytest.approx(150 / 50, rel=0.1)
    assert (shift["kind"], shift["from_step"], shift["ongoing"]) == ("shift", 500, True)
    assert (shift["before_ms"], shift["after_ms"]) == pytest.approx((100, 130), rel=0.02)
    assert (one_off["kind"], one_off["from_step"]) == ("one_off", 777)
    assert (drift["kind"], drift["from_step"]) == ("drift", pytest.approx(1200, abs=100))
    assert drift["after_ms"] == pytest.approx(180, rel=0.04)


def test_a_spell_that_passed_is_no_slowdown_and_nor_is_the_end_of_a_quick_one(tmp_path):
    for name, factor in (("slow", 1.5), ("quick", 0.6)):
        folder = write(tmp_path / name, noisy() * np.where((STEP >= 300) & (STEP < 450), factor, 1))

        assert brief(folder, "from_step", "to_step", "ongoing") == [
            ("shift", 300, 449, False),
            ("shift", 450, 999, False),
        ]
        kinds = [each["kind"] for each in stepscope.load(folder).report()["findings"]]
        assert "slowdown" not in kinds


def test_two_periods_and_steps_that_are_not_timed(tmp_path):
    times = noisy(noise=0.01) + 40 * (STEP % 10 == 0) + 2000 * (STEP % 300 == 250)
    folder = write(tmp_path, times, excluded={0: "warmup", 10: "profiled", 500: "counted"})

    assert brief(folder, "every") == [("periodic", 10), ("periodic", 300)]


def test_a_period_that_jitters_and_spikes_with_none(tmp_path):
    random = np.random.default_rng(0)
    even, uneven = np.cumsum(random.integers(58, 63, 15)), random.choice(1000, 15, replace=False)

    found = [
        brief(write(tmp_path / str(n), noisy() + 300 * np.isin(STEP, steps)), "count")
        for n, steps in enumerate([even, uneven])
    ]

    assert found == [[("periodic", 15)], [("irregular", pytest.approx(15, abs=1))]]


def test_a_late_shift_in_a_long_run_is_found_at_its_step(tmp_path):
    step = np.arange(100_000)
    times = noisy(100_000) * (1 + 0.2 * (step >= 31_234)) * (1 + 0.2 * (step >= 99_900))

    assert brief(write(tmp_path, times), "from_step") == [("shift", 31_234), ("shift", 99_900)]


@pytest.mark.parametrize("planted", [STEP >= 600, STEP % 40 == 7, STEP == 321, STEP / 1000])
@pytest.mark.parametrize(
    ("column", "part", "ranks"),
    [("input", "input", [3]), ("gc", "gc", [3]), ("cpu", "step", [3])],
)
def test_the_part_and_the_rank(tmp_path, planted, column, part, ranks):
    extra = 150.0 * planted
    for rank in range(4):
        parts = {"input": 0 * STEP + 2, "gc": 0 * STEP, "cpu": 0 * STEP + 80}
        parts[column] = parts[column] + extra * (rank == 3)
        write(tmp_path, noisy(noise=0.01, seed=rank) + extra, rank, 4, **parts)

    [found] = history(tmp_path)

    assert (found["part"], found["ranks"]) == (part, ranks)
    assert found["part_share"] > 0.9


def test_a_rank_that_trains_on_its_own(tmp_path):
    for rank in range(3):
        write(tmp_path, noisy(seed=rank) + 50 * (STEP >= 400) * (rank == 1), rank, 3)

    assert brief(tmp_path, "from_step", "ranks") == [("shift", 400, [1])]


def test_a_region_and_larger_batches_are_named(tmp_path):
    late = 60.0 * (STEP >= 500)
    regions = {"rollout": 50 + late, "rollout/decode": 30 + late, "update": 0 * late + 40}
    by_region = write(tmp_path / "a", noisy() + late, regions=regions)
    by_batch = write(tmp_path / "b", noisy() + late, tokens=1000 + 10 * late)

    assert brief(by_region, "region") == [("shift", "rollout/decode")]
    assert history(by_batch)[0]["cause"] == "a step then has 1.60 times as many tokens"
    report = stepscope.load(by_region).report()
    assert [each["name"] for each in report["meter"]["regions"]][:2] == list(regions)[:2]
    assert report["meter"]["regions"][2]["mean_ms"] == pytest.approx(40)


@pytest.mark.parametrize("steps", [0, 1, 7, 20, 21, 63])
def test_short_and_perfectly_even_runs(tmp_path, steps):
    assert history(write(tmp_path, np.full(steps + 1, 10.0), excluded={0: "warmup"})) == []


def test_recompiles_are_named_in_place_of_a_guess(tmp_path):
    def compiled(number, **more):
        guard = f"0/{number - 1}: tensor 'x' size mismatch at index 1"
        return Compile("forward", "/a/model.py", 16, f"0/{number}", number > 0, guard, **more)

    events = [(0, 9000, compiled(0)), (20, 4000, compiled(1)), (61, 2000, compiled(2))]
    events.append((20, 1000, compiled(1, backward=True)))
    times = noisy(100) + 5000 * (STEP[:100] == 20) + 2000 * (STEP[:100] == 61)
    for rank in (0, 1):
        write(tmp_path, times, rank, 2, events, excluded={0: "warmup"})

    report = stepscope.load(tmp_path).report()

    assert [(r["step"], r["cost_ms"], r["ranks"]) for r in report["recompiles"]] == [
        (20, 5000, [0, 1]),
        (61, 2000, [0, 1]),
    ]
    [found] = report["findings"]
    assert "forward (model.py:16) in steps 20, 61" in found["message"]
    assert found["evidence"].endswith("this guard failed: tensor 'x' size mismatch at index 1")
    assert report["plan"][0]["predicted_ms"] == pytest.approx(100, rel=0.02)


def test_a_recompile_within_an_evaluation_is_no_saving_of_a_step(tmp_path):
    guard = "GLOBAL_STATE changed: grad_mode"
    events = [
        (step, 4000, Compile("forward", "/a/model.py", 16, f"0/{step}", True, guard))
        for step in (20, 61)
    ]
    times = noisy(100) + 4000 * (STEP[:100] == 20)  # the second fell into a pause
    write(tmp_path, times, 0, 1, events, excluded={0: "warmup"})

    report = stepscope.load(tmp_path).report()

    [found] = report["findings"]
    assert found["fix_id"] == "eager_evaluation"
    assert report["plan"][0]["predicted_ms"] == pytest.approx(100, rel=0.02)


def test_more_work_at_fixed_intervals_is_not_blamed_on_the_batches(tmp_path):
    factor = 1 + 2 * (STEP % 5 == 1)
    report = stepscope.load(write(tmp_path, noisy() * factor, tokens=1000 * factor)).report()

    [found] = report["findings"]
    assert "more work at fixed intervals" in found["fix"]


def test_a_periodic_spike_is_the_evidence_of_uneven_steps(tmp_path):
    report = stepscope.load(write(tmp_path, noisy() + 250 * (STEP % 50 == 9))).report()

    [found] = report["findings"]
    assert found["kind"] == "uneven_steps"
    assert found["evidence"].startswith("Every 50 steps one takes 24")
    assert found["saving_ms"] == pytest.approx(5, rel=0.05)
