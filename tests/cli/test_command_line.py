import csv
import io
import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner
from rich.console import Console
from support.written import Written, synchronous_job, training

import stepscope
from stepscope.analysis.documents.report import FlopOptions, full_report
from stepscope.cli import main, reading
from stepscope.render.terminal.console import warn
from stepscope.render.terminal.report import report_view

HOSTILE = "=HYPERLINK(1)\x1b]0;x\x07\x9b[red]x[/bad]"


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return training().save(tmp_path_factory.mktemp("cli") / "trace.json")


def test_an_interrupted_diff_does_not_look_like_a_failed_gate(trace, monkeypatch):
    monkeypatch.setattr(
        reading, "read_job", lambda *_: signal.default_int_handler(signal.SIGINT, None)
    )
    arguments = ["diff", str(trace), str(trace), "--fail-above=5"]
    done = CliRunner().invoke(main.stepscope, arguments, env={"OPENBLAS_NUM_THREADS": "1"})
    assert (done.exit_code, done.output) == (130, "")


def test_the_report_has_its_sections_and_json_equals_the_librarys(cli, trace):
    text = cli("report", trace).stdout
    assert text.startswith("A step takes 100.0 ms, and 30% of it goes to waiting for data.")
    assert all(section in text for section in ("compute", "█", "Fix:", "Top kernels", "gemm"))
    assert json.loads(cli("report", trace, "--json").stdout) == stepscope.load(trace).report()


def test_steps_is_the_report_without_breakdowns_and_findings(cli, trace):
    text = cli("steps", trace, "--json", "--flops-per-step", "1e9", "--peak-flops", "1e11").stdout
    assert "breakdown_ms" not in text
    assert "findings" not in text
    assert json.loads(text)["mfu"] == pytest.approx(0.1)
    assert cli("steps", trace).stdout.count("100.0 ms") == 4 + 4


def test_names_stay_text_in_every_output(cli, tmp_path):
    trace = Written().steps(0, 100).operator(HOSTILE, 0, 90).kernel(80, 80, 10, HOSTILE)
    path = trace.save(tmp_path / "trace.json")
    for command in (["report"], ["whatif"], ["table", "kernels"], ["table", "operators", "--json"]):
        text = cli(*command, path).stdout
        assert "[/bad]" in text
        assert not {"\x1b", "\x07", "\x9b"} & set(text)
    (row,) = csv.DictReader(io.StringIO(cli("table", "kernels", path, "--csv").stdout))
    assert row["name"].startswith("'=HYPERLINK(1)\\x1b")
    assert (row["count"], row["total_ms"]) == ("1", "10.0")


def test_errors_are_one_line_with_status_2(cli, trace, tmp_path):
    for arguments, cause in [
        (["report", tmp_path / "nowhere"], "nowhere: no such file"),
        (["report", trace, "--marker", "("], "no regular expression"),
        (["whatif", trace, "--scale", "kernel:nothing=0.5"], "no kernel with work"),
        (["report", trace, "--html", trace], "never overwritten"),
    ]:
        done = cli(*arguments, status=2)
        assert (done.stdout, done.stderr.count("\n")) == ("", 1)
        assert cause in done.stderr


def test_a_long_read_shows_progress_on_a_terminal(trace):
    code = "from stepscope.cli import main, reading; reading._QUIET_SECONDS = 0; main.main()"
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", code, "steps", trace, "--json"]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=theirs, env={**os.environ, "TERM": "xterm"}
    )
    assert b"Reading" in os.read(ours, 65536)
    assert json.loads(done.stdout)["step_time_ms"]["count"] == 4
    os.close(ours)
    os.close(theirs)


def test_the_report_of_many_ranks_fits_one_screen(tmp_path):
    run = stepscope.load(synchronous_job(tmp_path, [[rank % 7 * 9 for rank in range(40)]] * 3))
    report, console = run.report(), Console(file=io.StringIO(), width=80)
    typed = full_report(run._loaded, FlopOptions())
    console.print(report_view(typed, run.table("kernels")))
    warn(typed.warnings, console)
    assert len(report["ranks"]) == 40
    assert console.file.getvalue().count("\n") <= 32


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import stepscope", "torch polars numpy"),
        ("import stepscope.cli.main", "torch polars numpy"),
        ("import stepscope; stepscope.load(sys.argv[1]).report()", "torch jax"),
    ],
)
def test_heavy_libraries_load_only_when_needed(trace, code, absent):
    script = f"import sys; {code}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script, trace], text=True).split()
    assert not set(absent.split()) & set(loaded)
