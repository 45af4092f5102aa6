import numpy as np
import pytest

from stepscope.analysis.documents.diff.changes import critical_t, noise_margin


@pytest.mark.parametrize(
    ("freedom", "published"), [(1, 12.706), (2, 4.303), (5, 2.571), (10, 2.228), (30, 2.042)]
)
def test_critical_values_are_students(freedom, published):
    assert critical_t(freedom) == pytest.approx(published, abs=1e-3)


def test_the_interval_is_welchs():
    stats = pytest.importorskip("scipy.stats")
    before, after = np.array([10.0, 12, 11, 15]), np.array([20.0, 29, 14, 22, 35, 18])
    low, high = stats.ttest_ind(after, before, equal_var=False).confidence_interval()
    assert noise_margin(before, after) == pytest.approx((high - low) / 2, rel=1e-4)


def test_one_step_has_no_noise_and_equal_steps_have_none():
    assert noise_margin(np.array([1.0]), np.array([1.0, 2])) is None
    assert noise_margin(np.full(3, 1.0), np.full(50, 2.0)) == 0
    assert noise_margin(np.full(3, 1.0), np.array([1.0, 3])) == pytest.approx(12.706, abs=1e-3)


def test_drifting_step_times_raise_few_false_alarms():
    """Taken as independent, steps this correlated would differ in about two pairs of three."""
    random, memory = np.random.default_rng(0), 0.9 ** np.arange(100)

    def run():
        return 100 + np.convolve(random.normal(size=2099), memory, "valid")

    pairs = [(run(), run()) for _ in range(300)]
    alarms = sum(abs(a.mean() - b.mean()) > noise_margin(a, b) for a, b in pairs)
    assert 3 <= alarms <= 27
