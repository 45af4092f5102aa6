from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepscope.readers.kineto.tables import SEPARATOR, to_nanoseconds


def read(*texts):
    return to_nanoseconds(SEPARATOR.join(text.encode() for text in texts)).to_list()


def shaped(whole, decimals):
    fraction = rf"\.[0-9]{{{decimals}}}" if decimals else ""
    return st.from_regex(f"[1-9][0-9]{{{whole - 1}}}{fraction}", fullmatch=True)


shapes = st.tuples(st.integers(1, 17), st.integers(0, 3))
alike = shapes.flatmap(lambda shape: st.lists(shaped(*shape), min_size=1, max_size=5))
mixed = st.lists(shapes.flatmap(lambda shape: shaped(*shape)), min_size=1, max_size=5)


@given(alike | mixed)
def test_times_are_exact_whether_or_not_they_share_a_shape(texts):
    exact = [int(Decimal(text) * 1000) for text in texts]
    assert read(*texts) == [ns if ns < 1 << 63 else None for ns in exact]


@pytest.mark.parametrize(
    ("texts", "nanoseconds"),
    [
        (["12.50", "1.250"], [12_500, 1_250]),
        (["12.5", "1205"], [12_500, 1_205_000]),
        (["123", "1", "12345"], [123_000, 1_000, 12_345_000]),
        (["100", "1e2", "-10"], [100_000, 100_000, -10_000]),
        (["1000", "null"], [1_000_000, None]),
        (["", ""], [None, None]),
    ],
)
def test_texts_that_only_seem_to_line_up(texts, nanoseconds):
    assert read(*texts) == nanoseconds
