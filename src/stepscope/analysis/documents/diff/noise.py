"""How far the difference of two mean step times may be off: Welch's interval on batch means."""

import numpy as np

from stepscope.analysis.graph import Floats

CONFIDENCE = 0.95
_BATCHES = 10


def margin(before: Floats, after: Floats) -> float | None:
    """Half the interval's width, from each side's step times in order; None from a single step."""
    if min(len(before), len(after)) < 2:
        return None
    sides = [_batch_means(before), _batch_means(after)]
    variances = np.array([side.var(ddof=1) / len(side) for side in sides])
    if not variances.any():
        return 0.0
    shares = variances / variances.sum()
    freedom = 1 / sum(s**2 / (len(side) - 1) for s, side in zip(shares, sides, strict=True))
    return critical_t(freedom) * float(np.sqrt(variances.sum()))


def critical_t(freedom: float) -> float:
    """Student's two-sided critical value, which spares a dependency on SciPy.

    With t = sqrt(freedom) * tan(angle), the density is proportional to cos(angle)^(freedom - 1).
    """
    angles = np.linspace(0, np.pi / 2, 20_001)
    mass = np.r_[0, np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))]
    return float(np.sqrt(freedom) * np.tan(np.interp(CONFIDENCE * mass[-1], mass, angles)))


def _batch_means(times: Floats) -> Floats:
    """Neighbouring steps are alike, so a long run holds fewer independent samples than steps."""
    if len(times) < 2 * _BATCHES:
        return times
    return np.array([batch.mean() for batch in np.array_split(times, _BATCHES)])
