import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepscope import UsageError
from stepscope.sizing.sizer import ProbeResult, find_largest


def search(share_of, usable=1.0, refused_from=float("inf")):
    """The answer, and the numbers that were tried."""
    tried = []

    def attempt(number, is_near):
        tried.append(number)
        fits = share_of(number) <= usable and number < refused_from
        has_share = number < refused_from and (fits or not is_near)
        return ProbeResult(fits, share_of(number) if has_share else None)

    return find_largest(attempt), tried


@given(st.floats(0, 0.9), st.integers(1, 900), st.sampled_from([1, 2]), st.floats(0.92, 1))
def test_it_finds_the_last_that_fits_in_few_runs(fixed, limit, power, usable):
    def share_of(number):
        return fixed + (usable - fixed) * (number / (limit + 0.5)) ** power

    largest, tried = search(share_of, usable)
    assert largest == limit and len(tried) == len(set(tried)) <= 20


def test_a_usual_batch_takes_six_runs_at_most():
    largest, tried = search(lambda batch: 0.3 + batch / 50, usable=0.97)
    assert (largest, len(tried) <= 6) == (33, True)


def test_a_number_that_the_script_refuses_is_a_limit_too():
    assert search(lambda length: length / 10**5, refused_from=1025)[0] == 1024


def test_nothing_fits():
    assert search(lambda _: 2) == (0, [1])


def test_a_number_that_changes_nothing_is_refused():
    with pytest.raises(UsageError, match="hardly changes memory"):
        search(lambda _: 0.5)
