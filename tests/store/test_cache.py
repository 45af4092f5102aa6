"""The cache spares the parsing, and never changes a result."""

import os
import pickle
import random
import stat
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.written import Written, synchronous_job, training

import stepscope
from stepscope.analysis.job import selection
from stepscope.analysis.loaded import TABLE_NAMES
from stepscope.analysis.rank.tables import TOP
from stepscope.store import cache, loading, passes
from stepscope.store.loading import read_job


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """The folder of the items."""
    monkeypatch.setenv("STEPSCOPE_CACHE", str(tmp_path / "cache"))
    return cache.cache_folder()


@pytest.fixture
def parsed(monkeypatch):
    """The names of the files that were parsed."""
    names, parse = [], passes.Passes._parse

    def noted(self, file, *rest):
        names.append(file.path.name)
        return parse(self, file, *rest)

    monkeypatch.setattr(passes.Passes, "_parse", noted)
    return names


@pytest.fixture
def trace(tmp_path):
    return training().save(tmp_path / "input" / "trace.json")


def answers(path):
    run = stepscope.load(path)
    tables = {name: run.table(name).to_dicts() for name in TABLE_NAMES}
    return run.report(), run.whatif(), tables, run.events(0).to_dicts()


def uncached(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("STEPSCOPE_CACHE", "off")
        return answers(path)


def test_a_second_reading_parses_nothing_and_gives_the_same(trace, kept, parsed, monkeypatch):
    first = answers(trace)
    assert (answers(trace), parsed) == (first, ["trace.json"])
    assert uncached(trace, monkeypatch) == first
    assert os.listdir(trace.parent) == ["trace.json"]  # noqa: PTH208


def test_pages_and_queries_need_no_second_parsing_without_the_cache(trace, parsed, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_CACHE", "off")
    monkeypatch.setattr(selection, "CENTRAL_EVENTS", 1)
    run = stepscope.load(trace)
    run.html(), run.diff(run), run.sql("FROM host")
    assert parsed == ["trace.json"]


@pytest.mark.parametrize(
    "case",
    [
        "torch/dlrm-8-ranks",
        "torch/h100-stacks-shapes",
        "nsight/two-processes",
        "xplane/tpu-4-chips",
    ],
)
def test_real_profiles_come_back_whole(traces, case, kept, parsed):
    with ThreadPoolExecutor(1) as here:
        first = stepscope.load(traces / case, executor=here)
        count = len(parsed)
        second = stepscope.load(traces / case, executor=here)
        assert second.report() == first.report()
        assert second.events(0).equals(first.events(0))
    assert len(parsed) == count > 0


def test_a_table_that_was_not_made_comes_from_the_kept_events(trace, kept, parsed):
    read_job([trace], tables=("kernels",))
    assert read_job([trace], tables=("operators",)).table("operators")["name"].to_list() == [
        "aten::mm"
    ]
    for events in kept.glob("*.events-*"):
        events.unlink()
    both = read_job([trace], tables=("kernels", "operators"))
    assert (both.table("kernels")["count"].to_list(), parsed) == ([4], ["trace.json"])


@pytest.mark.parametrize("has_device", [True, False])
def test_operators_are_summed_for_a_report_only_where_it_lists_them(tmp_path, kept, has_device):
    on_cpu = Written().steps(0, 100)
    on_cpu.operator("aten::mm", 10, 50)
    path = (training() if has_device else on_cpu).save(tmp_path / "trace.json")
    read_job([path], tables=())
    for loaded in (read_job([path], tables=(TOP,)), read_job([path], marker="Step", tables=(TOP,))):
        assert loaded.top_table()["name"].to_list() == ["gemm" if has_device else "aten::mm"]
        assert ("operators" in loaded.job.ranks[0].windows[0].tables) != has_device


def test_a_file_changed_in_place_misses_though_its_size_and_date_are_the_same(trace, kept):
    assert stepscope.load(trace).table("kernels")["name"].to_list() == ["gemm"]
    before = trace.stat()
    trace.write_text(trace.read_text().replace("gemm", "conv"))
    os.utime(trace, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert stepscope.load(trace).table("kernels")["name"].to_list() == ["conv"]


def test_another_option_or_release_misses(trace, kept, parsed, monkeypatch):
    stepscope.load(trace)
    talking = stepscope.load(trace, communication="gemm").report()
    assert talking["breakdown_ms"]["communication"] == 50
    assert stepscope.load(trace, marker="aten::mm").steps()["ranks"][0]["step_marker"] == "aten::mm"
    monkeypatch.setattr(cache, "_release", lambda: "another")
    stepscope.load(trace)
    assert len(parsed) == 4


@pytest.mark.parametrize("seed", range(6))
def test_damage_changes_no_result(trace, kept, seed):
    first, chance = answers(trace), random.Random(seed)
    for item in kept.iterdir():
        content = bytearray(item.read_bytes())
        at = chance.randrange(len(content))
        content[at] ^= 1 << chance.randrange(8)
        item.write_bytes(content[:at] if seed % 3 == 0 else content)
    assert answers(trace) == first


def test_an_item_cannot_run_code(trace, kept, tmp_path):
    class Touch:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    first = answers(trace)
    for item in kept.iterdir():
        with zipfile.ZipFile(item, "w") as archive:
            archive.writestr("outline", pickle.dumps(Touch()))
    assert answers(trace) == first
    assert not (tmp_path / "ran").exists()


def test_a_folder_that_cannot_be_written_changes_no_result(trace, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_CACHE", str(trace / "under a file"))
    assert answers(trace) == uncached(trace, monkeypatch)


def test_a_full_disk_changes_no_result_and_leaves_nothing_behind(trace, kept, cli, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python would keep its cut-off files

    def small_files():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))

    limited = cli("report", trace, "--json", preexec_fn=small_files).stdout
    assert list(kept.iterdir()) == []
    assert limited == cli("report", trace, "--json").stdout


def test_readers_at_the_same_time_agree(tmp_path, kept, monkeypatch):
    folder = synchronous_job(tmp_path / "job", [[0, 30]] * 3)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(answers, [folder] * 4))
    assert found == [uncached(folder, monkeypatch)] * 4


def test_only_the_user_can_read_it(trace, kept):
    stepscope.load(trace)
    assert stat.S_IMODE(kept.stat().st_mode) == 0o700
    assert {stat.S_IMODE(item.stat().st_mode) for item in kept.iterdir()} == {0o600}


def test_the_items_used_longest_ago_make_room(tmp_path, kept, parsed, monkeypatch):
    files = [training().save(tmp_path / f"{name}.json") for name in "abc"]
    stepscope.load(files[0])
    one = sum(item.stat().st_size for item in kept.iterdir())
    for item in kept.iterdir():
        os.utime(item, (0, 0))
    (kept / "notes.txt").write_text("not the cache's")
    monkeypatch.setattr(cache, "LIMIT_BYTES", int(2.05 * one))
    for file in [*files[1:], *files[1:]]:
        stepscope.load(file)
    assert sum(item.stat().st_size for item in kept.glob("*.zip")) <= cache.LIMIT_BYTES
    stepscope.load(files[0])
    assert parsed == ["a.json", "b.json", "c.json", "a.json"]
    assert (kept / "notes.txt").exists()


@pytest.mark.parametrize(("is_cached", "room"), [(True, 0), (False, 1000), (False, 0)])
def test_a_run_whose_file_is_written_again_says_so_and_mixes_nothing(
    trace, kept, monkeypatch, is_cached, room
):
    monkeypatch.setattr(loading, "_KEPT_EVENTS", room)
    monkeypatch.setenv("STEPSCOPE_CACHE", str(kept.parent) if is_cached else "off")
    old, run = uncached(trace, monkeypatch), stepscope.load(trace)
    training().kernel(1, 1, 1, "another").save(trace)
    new = uncached(trace, monkeypatch)
    stepscope.load(trace)

    with pytest.warns(UserWarning, match="trace.json has changed since it was loaded"):
        assert run.whatif() == old[1]
    if is_cached or room:
        assert run.events(0).to_dicts() == old[3]
    else:
        with pytest.raises(stepscope.InputError, match="load it again"):
            run.events(0)
    assert answers(trace) == new != old


def test_an_item_is_stored_as_it_was_before_the_block_added_to_it(kept, tmp_path):
    (source := tmp_path / "trace.json").write_text("{}")
    entry = cache.Entry(kept, source, cache.state_of(source), ())
    value = {f"table {number}": np.arange(10_000) for number in range(50)}
    before = list(value)
    with entry.putting("item", value):
        value["derived"] = 1
    assert list(entry.get("item")) == before
