import subprocess
import sys

import numpy as np
import polars as pl
from hypothesis import given
from hypothesis import strategies as st
from support.loops import gpu_loop

from stepscope.trace.columns import by_distinct_rows, once_a_name, reordered, take
from stepscope.trace.schema import nulls

names = st.sampled_from([None, "", "a", "bb", "ccc"])


@given(st.lists(st.tuples(names, names), min_size=1))
def test_describing_distinct_rows_is_describing_all(rows):
    def describe(table):
        return table.select(joined=pl.concat_str(pl.all().fill_null("?"), separator="|"))

    table = pl.DataFrame(rows, {"a": pl.String, "b": pl.String}, orient="row")
    assert by_distinct_rows(table.cast(pl.Categorical), describe).rows() == describe(table).rows()


@given(st.lists(names, min_size=1), st.data())
def test_minus_one_takes_a_null(values, data):
    rows = data.draw(st.lists(st.integers(-1, len(values) - 1)))
    taken = take(pl.Series(values, dtype=pl.Categorical), np.array(rows, np.int64))
    assert taken.to_list() == [values[row] if row >= 0 else None for row in rows]


@given(st.permutations(range(5)))
def test_reordering_moves_every_column(order):
    table = pl.DataFrame({"number": range(5), "empty": nulls("", pl.Int64, 5)})
    assert reordered(table, np.array(order)).rows() == [(row, None) for row in order]


def test_a_name_is_classified_once():
    asked = []

    @once_a_name
    def lengths(texts):
        asked.extend(texts)
        return texts.str.len_chars().to_numpy()

    assert lengths(pl.Series(["a", "bb", None, "a"], dtype=pl.Categorical)).tolist() == [1, 2, 0, 1]
    assert lengths(pl.Series(["ccc", "bb"], dtype=pl.Categorical)).tolist() == [3, 2]
    assert sorted(asked) == ["a", "bb", "ccc"]


def test_writing_to_an_empty_column_leaves_the_others_empty():
    first, second = nulls("first", pl.Int64, 3), nulls("second", pl.Int64, 3)
    assert first.scatter(1, 7).to_list() == [None, 7, None]
    assert second.to_list() == nulls("third", pl.Int64, 3).to_list() == [None] * 3


def test_the_names_of_a_dropped_run_are_freed(tmp_path):
    script = (
        "import gc, sys, polars, stepscope; stepscope.load(sys.argv[1]).report(); gc.collect();"
        "print(polars.Series(['new'], dtype=polars.Categorical).to_physical()[0])"
    )
    path = gpu_loop(4).save(tmp_path / "trace.json")
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "0\n"
