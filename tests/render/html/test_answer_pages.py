"""The pages of `tune` and `fit`."""

from support import snapshots

import stepscope
from stepscope.analysis.documents.report import as_plain
from stepscope.analysis.job.memory import overview
from stepscope.common.records.fit import Fit
from stepscope.common.records.tuning import Advice, Trial, Tuning
from stepscope.render.html.answers import fit_page, tuning_page

PATCH = '@@ -1,2 +1,2 @@\n api_key = "hunter2hunter2"\n-load(0)  # <b>\n+load(4)\n'


def test_a_tuning_shows_its_trials_and_its_patch(visit, tmp_path):
    (patch := tmp_path / "tuned.patch").write_text(PATCH)
    times = {"before_ms": 100, "step_ms": 50, "speedup": (1.9, 2.1)}
    trials = [
        Trial(name="workers", change="Workers", patch=str(patch), kept=True, **times),
        Trial(name="bf16", change="Autocast", reason=f"it failed; see {tmp_path}/output.txt"),
    ]
    tuning = Tuning(baseline_ms=100, tuned_ms=50, speedup=(1.9, 2.1), patch=str(patch))
    tuning.trials, tuning.advice = trials, [Advice("sync", "tune has no edit for it", "Log less.")]
    page = tuning_page(tuning, tmp_path)
    assert "hunter2" not in page
    assert str(tmp_path) not in page
    (tmp_path / "page.html").write_text(page, encoding="utf-8")
    tab = visit(tmp_path / "page.html")
    assert tab.text("h1").startswith("A step takes 50.0 ms, down from 100.0 ms.")
    assert tab.texts("#patch .removed, #patch .added") == ["-load(0) # <b>", "+load(4)"]
    assert tab.texts("#trials td:last-child") == ["yes", "no"]
    assert tab.texts("#trials .group p")[1] == "Left out: it failed; see output.txt."
    assert "Log less." in tab.text("#advice")


def test_a_tuning_that_proved_nothing_has_no_patch(tmp_path):
    page = tuning_page(Tuning(ended="budget"), tmp_path)
    assert "so there is no patch" in page
    assert "The budget ran out" in page
    assert 'id="patch"' not in page


def test_a_fit_shows_who_holds_the_memory_on_each_gpu(visit, tmp_path):
    run = stepscope.load(snapshots.training().save(tmp_path / "snapshot.pickle"))._loaded
    memory = as_plain(overview(run.job))
    sizes = {"peak_allocated_bytes": 10**9, "peak_reserved_bytes": 2 * 10**9, "overhead_bytes": 0}
    alike = {"gpus": 1, "is_lower_bound": False, "doubts": [], "steps": 7, **sizes}
    large = Fit(gpu="H100", fits=True, device_bytes=80 * 10**9, memory=memory, **alike)
    small = Fit(gpu="Tiny", fits=False, device_bytes=10**8, step_time_unknown="it died", **alike)
    page = fit_page([(large, run), (small, None)], tmp_path)
    (tmp_path / "page.html").write_text(page, encoding="utf-8")
    tab = visit(tmp_path / "page.html")
    assert tab.texts("nav a") == ["Summary", "H100", "Tiny"]
    assert tab.text("h1").startswith("It fits on one H100")
    assert tab.texts("#memory-kinds .text")[1 : len(memory["kinds"]) + 1] == list(memory["kinds"])
    assert memory["owners"][0]["line"] in tab.texts("#gpu-0 .listing tbody tr")[0]
    assert tab.text("#gpu-1 .conclusion").startswith("It does not fit on one Tiny")
