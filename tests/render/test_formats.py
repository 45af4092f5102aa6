import json

import polars as pl
from hypothesis import example, given
from hypothesis import strategies as st

from stepscope.render.formats import as_json, rows_as_json

texts = st.lists(st.sampled_from([*'\\"ud0é\0\x1b,[', "\udc80", "\ud800", "😀"])).map("".join)
numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    st.none() | texts | numbers, lambda inner: st.lists(inner) | st.dictionaries(texts, inner)
)


@given(st.lists(st.dictionaries(texts, values, max_size=3), max_size=3))
@example([{"path": "C:\\udata\\\udc80.json"}])
def test_json_is_what_the_standard_library_writes(rows):
    assert as_json(rows) == json.dumps(rows, indent=2)


@given(st.lists(st.lists(st.text('a\\"é\0\x1b\x7f\x9b😀') | st.none(), max_size=2), max_size=3))
def test_rows_in_pieces_are_one_list(pieces):
    frames = [pl.DataFrame({"name": names}, {"name": pl.String}) for names in pieces]
    rows = [{"name": name} for names in pieces for name in names]
    assert "".join(rows_as_json(frames)) == as_json(rows) + "\n"
