"""The stopping rule, on simulated machines."""

import random
from math import exp

import pytest

from stepscope.tuning import speed

TRIES = 1000
NOISES = {
    "quiet": lambda rng: exp(rng.gauss(0, 0.005)),
    "noisy": lambda rng: exp(rng.gauss(0, 0.05)),
    "very noisy": lambda rng: exp(rng.gauss(0, 0.25)),
    "bursts": lambda rng: exp(rng.gauss(0, 0.02)) * rng.choice([1, 1, 1, 1.8]),
}


def trials(gain, noise):
    rng = random.Random(0)
    for _ in range(TRIES):
        ratios = []
        while not ratios or not (verdict := speed.verdict(ratios)):
            ratios.append(gain * NOISES[noise](rng) / NOISES[noise](rng))
        yield verdict, ratios


@pytest.mark.parametrize("noise", NOISES)
def test_an_edit_that_changes_nothing_is_seldom_kept_and_soon_given_up(noise):
    found = list(trials(1, noise))

    assert sum(verdict == "faster" for verdict, _ in found) < TRIES / 40
    assert sum(len(ratios) for _, ratios in found) < 4.5 * TRIES


@pytest.mark.parametrize(
    ("gain", "noise"), [(1.05, "quiet"), (1.2, "noisy"), (2, "very noisy"), (2, "bursts")]
)
def test_a_real_gain_is_kept_and_lies_in_its_interval(gain, noise):
    kept = [speed.speedup(ratios).interval for v, ratios in trials(gain, noise) if v == "faster"]

    assert len(kept) > 0.9 * TRIES
    assert sum(low < gain < high for low, high in kept) > 0.95 * len(kept)


def test_a_gain_of_under_two_percent_is_never_kept():
    assert "faster" not in {verdict for verdict, _ in trials(1.015, "quiet")}


def test_gains_multiply():
    first, second = speed.speedup([1.9, 2, 2.1]), speed.speedup([1.5, 1.5, 1.5])

    both = speed.combined([first, second])

    assert both.estimate == pytest.approx(3, rel=0.01)
    assert both.interval[0] == pytest.approx(first.interval[0] * second.interval[0])
