"""SQL over small traces with known answers."""

import json
import re

import pytest
from support.paths import DOCS
from support.written import synchronous_job, training, write_meter_log

import stepscope
from stepscope.cli.data import sql as command
from stepscope.store.sql.catalog import CATALOG


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Rank 1 waits 30 ms for input in each of three steps, and its clock is 5 s ahead."""
    folder = synchronous_job(tmp_path_factory.mktemp("job"), [[0, 30]] * 3, clocks={1: 5000})
    for rank in range(2):
        starts = [1_700_000_000 * 10**9 + step * 90_000_000 for step in range(3)]
        steps = {"first": 0, "start_ns": starts, "time_ns": [90_000_000] * 3}
        write_meter_log(folder, {**steps, "input_ns": [rank * 30_000_000] * 3}, rank, 2)
    return folder


@pytest.fixture(scope="module")
def run(folder):
    return stepscope.load(folder)


def test_every_table_has_its_declared_columns_and_all_ranks(run):
    for name, table in CATALOG.items():
        rows = run.sql(f"SELECT * FROM {name}")
        assert (rows.columns, set(rows["rank"])) == (list(table.columns), {0, 1})


def test_device_work_has_its_step_operator_region_and_class(tmp_path):
    trace = training(steps=2).range("block", 134, 12)
    rows = trace.load(tmp_path).sql("SELECT step, operator, region, class, ms FROM device").rows()
    assert rows == [(0, "aten::mm", None, "matmul", 50), (1, "aten::mm", "block", "matmul", 50)]


def test_times_of_all_tables_are_on_one_clock(run):
    for query in (
        "SELECT max(end_ns) - min(end_ns) FROM collectives GROUP BY instance",
        "SELECT max(end_ns) - min(end_ns) FROM device WHERE kind = 'communication' GROUP BY step",
        "SELECT max(start_ns) - min(start_ns) FROM steps GROUP BY step",
    ):
        assert run.sql(query).to_series().to_list() == [0, 0, 0]


def test_the_manuals_queries(run):
    queries = re.findall(r"```sql\n(.*?)```", (DOCS / "report.md").read_text(), re.DOTALL)
    kernels, slower, leads, last, history = (run.sql(query).rows() for query in queries)
    assert kernels[0] == (None, "gemm", 6, 300)
    assert {extra for _, extra in slower} == {0}
    assert [step for step, _ in leads] == [0, 1, 2]
    assert (last, history) == ([(1, 3, 90)], [(0, 90, 15)])


def test_a_table_with_nothing_in_it_is_empty(tmp_path):
    rows = training().load(tmp_path).sql("SELECT count(*), sum(step) FROM meter")
    assert rows.rows() == [(0, None)]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELECT duration FROM steps", r'"duration" not found.*steps has rank, step, excluded'),
        ("SELECT * FROM kernels", "kernels does not exist; the tables are device, host, steps"),
        ("SELEC 1", "syntax error"),
        ("", "give one query"),
        ("DROP VIEW steps", "give one query that reads"),
        ("SELECT name::INT FROM device", "Could not convert"),
    ],
)
def test_a_wrong_query_is_explained(run, query, message):
    with pytest.raises(stepscope.UsageError, match=message):
        run.sql(query)


def test_a_query_cannot_write(run, tmp_path):
    with pytest.raises(stepscope.UsageError):
        run.sql(f"SELECT 1; COPY steps TO '{tmp_path}/out.csv'")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "query",
    [
        "SELECT * FROM read_text('{}/private.txt')",
        "SELECT * FROM '{}/private.csv'",
        "SELECT * FROM glob('{}/*')",
        "SELECT * FROM read_text(current_setting('temp_directory') || '/../..{}/private.txt')",
        "SELECT * FROM enable_logging(storage='file', storage_path='{}/logs')",
        "SELECT * FROM enable_profiling(format='json', save_location='{}/profile.json')",
    ],
)
def test_a_query_touches_no_other_file(folder, tmp_path, query):
    for name in ("private.txt", "private.csv"):
        (tmp_path / name).write_text("a\n1\n")
    run = stepscope.load(folder)
    with pytest.raises(stepscope.UsageError):
        run.sql(query.format(tmp_path))
    assert run.sql("SELECT count(*) FROM steps").item() > 0
    assert len(list(tmp_path.iterdir())) == 2


def test_the_command(cli, folder):
    query = "SELECT rank, sum(step) AS n, 1.5 AS x, '=a' AS t, DATE '2020-01-02' AS d FROM steps"
    query += " GROUP BY rank ORDER BY rank"
    rows = json.loads(cli("sql", query, folder, "--json").stdout)
    assert rows[1] == {"rank": 1, "n": 3, "x": 1.5, "t": "=a", "d": "2020-01-02"}
    assert cli("sql", query, folder, "--csv").stdout.splitlines()[1] == "0,3,1.5,'=a,2020-01-02"
    assert "steps has" in cli("sql", "SELECT x FROM steps", "no such folder", status=2).stderr
    listed = cli("sql", "--help").stdout
    assert all(f"{name}: a row is" in listed for name in CATALOG)


def test_the_terminal_shows_any_value_as_text(cli, tmp_path):
    path = training().kernel(1, 1, 1, "evil\x1b[2J[red]").save(tmp_path / "trace.json")
    query = "SELECT name, list(step) AS steps, 0/0 AS nan, sum(ms) AS ms FROM device GROUP BY name"
    shown = cli("sql", query, path).stdout
    assert r"evil\x1b[2J[red]" in shown
    assert "[0, 1, 2, 3]" in shown


def test_sums_agree_with_the_tables_of_a_real_profile(traces):
    run = stepscope.load(traces / "torch/h100-stacks-shapes")
    sums = dict(run.sql("SELECT name, sum(ms) FROM device GROUP BY name").rows())
    for name, ms in run.table("kernels").select("name", "total_ms").rows():
        assert sums[name] == pytest.approx(ms)


def test_intervals_become_text_and_columns_get_distinct_names(run):
    rows = run.sql("SELECT 1 AS a, 2 AS a, to_milliseconds(90) AS took")
    assert rows.to_dicts() == [{"a": 1, "a_1": 2, "took": "00:00:00.09"}]


def test_a_long_answer_is_printed_whole_and_in_order(folder, capsys):
    query = "SELECT range AS n FROM range(130000)"  # more than a batch
    command([query, str(folder), "--json"], standalone_mode=False)
    assert json.loads(capsys.readouterr().out) == [{"n": n} for n in range(130_000)]
    command([query, str(folder), "--csv", "--limit", "125000"], standalone_mode=False)
    assert capsys.readouterr().out.split() == ["n", *map(str, range(125_000))]
