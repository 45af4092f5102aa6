"""A question that was asked of the same traces before is answered from the cache."""

import json

import pytest
from support.loops import gpu_loop
from support.pipelines import Simulated
from support.written import synchronous_job, write_meter_log

import stepscope
from stepscope.analysis import sql_rows
from stepscope.analysis.documents import report, whatif
from stepscope.store import cache

QUERY = "SELECT * FROM device d JOIN host h ON h.rank = d.rank AND h.id = d.launch ORDER BY ALL"


@pytest.fixture(autouse=True)
def kept(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_CACHE", str(tmp_path / "cache"))
    return cache.cache_folder()


@pytest.fixture
def worked_out(monkeypatch):
    """The names of the functions that had to work an answer out."""
    names = []

    def note(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: names.append(name) or function(*args))

    note(report, "_full_report")
    note(whatif, "_predict")
    note(sql_rows, "_of_batch")
    return names


@pytest.fixture
def folder(tmp_path):
    return synchronous_job(tmp_path / "job", [[0, 30]] * 3)


def answers(path, **options):
    run = stepscope.load(path, **options)
    return run.report(), run.whatif(), run.whatif(remove="host"), run.sql(QUERY).rows()


def uncached(path, monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.setenv("STEPSCOPE_CACHE", "off")
        return answers(path, **options)


@pytest.mark.parametrize("job", ["straggler", "loop", "pipeline"])
def test_nothing_is_worked_out_twice(tmp_path, folder, worked_out, job):
    path = {
        "straggler": lambda: folder,
        "loop": lambda: gpu_loop(8).save(tmp_path / "loop.json"),
        "pipeline": lambda: Simulated(3, 4, replicas=2).write(tmp_path / "pipeline"),
    }[job]()
    first, count = answers(path), len(worked_out)
    assert (answers(path), len(worked_out), count) == (first, 5, 5)


@pytest.mark.parametrize(
    "case", ["torch/h100-stacks-shapes", "torch/memory-events", "xplane/tpu-4-chips"]
)
def test_real_reports_come_back_whole(traces, case, worked_out):
    first, second = (stepscope.load(traces / case).report() for _ in range(2))
    assert (second, worked_out) == (first, ["_full_report"])


def test_questions_that_differ_a_little_have_their_own_answers(folder):
    run = stepscope.load(folder)
    long = "x" * 300  # a pattern's `repr` stops before this does
    scales = [f"{long}|gemm=0.5", f"{long}|gemm=0.5000001", f"{long}|ge(m)m=0.5"]
    found = [run.whatif(scale=f"kernel:{scale}") for scale in scales]
    assert found[0]["predicted_ms"] < found[1]["predicted_ms"]
    assert found[0]["scale"] != found[2]["scale"]
    shares = [run.report(flops_per_step=1e12, peak_flops=peak)["mfu"] for peak in (1e14, 2e14)]
    assert shares == pytest.approx([1 / 9, 1 / 18])


CHANGES = {
    "a file changes": lambda folder: synchronous_job(folder, [[30, 0]] * 3),
    "a file goes": lambda folder: (folder / "rank1.json").unlink(),
    "a bad file comes": lambda folder: (folder / "rank2.json").write_text("no trace"),
    "a log comes": lambda folder: write_meter_log(
        folder, {"first": 0, "start_ns": [0], "time_ns": [10**7]}, 0, 2
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_answer_does_not_outlast_its_files(folder, monkeypatch, change):
    before = answers(folder)
    CHANGES[change](folder)
    assert before != answers(folder) == uncached(folder, monkeypatch)


@pytest.mark.parametrize("options", [{"layout": "tensor=2"}, {"communication": "gemm"}])
def test_nor_its_options(folder, monkeypatch, options):
    assert answers(folder) != answers(folder, **options) == uncached(folder, monkeypatch, **options)


def test_an_answer_about_files_that_changed_meanwhile_is_not_kept(folder, kept):
    run = stepscope.load(folder)
    CHANGES["a file changes"](folder)
    run.report()
    assert not list(kept.glob("*.answer-*"))


def test_a_damaged_answer_is_worked_out_again(folder, kept):
    first, items = answers(folder), list(kept.glob("*.answer-*"))
    for item in items:
        content = bytearray(item.read_bytes())
        content[len(content) // 3] ^= 1
        item.write_bytes(content)
    assert (answers(folder), len(items)) == (first, 5)


def test_the_report_leaves_the_ranked_fixes_ready(cli, folder, worked_out, monkeypatch):
    printed = json.loads(cli("report", folder, "--json").stdout)
    run = stepscope.load(folder)
    found = run.report(), run.whatif()
    assert (worked_out, found[0]) == ([], printed)
    assert found == uncached(folder, monkeypatch)[:2]
