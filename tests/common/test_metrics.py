"""A row in the table of metrics, and a line that measures it, are all that a new metric needs."""

import json
import shutil
import subprocess
import sys

import pytest
from support.paths import DOCS, ROOT

from stepscope.common.metrics import METRICS

ROW = 'Metric("fuel_j", "J", "fuel", "fuel_j", over_ranks="sum"),'
SCRIPT = """
import json, time, stepscope
from stepscope.cli.main import stepscope as command
from click.testing import CliRunner

meter = stepscope.Meter("run", log_every=5, flops=False)
for _ in range(10):
    with meter.step():
        time.sleep(0.002)
meter.close()
run = stepscope.load("run")
ask = lambda *words: CliRunner().invoke(command, [*words, "run"], catch_exceptions=False).stdout
print(json.dumps({
    "summary": meter.summary()["fuel_j"],
    "report": run.report()["meter"]["fuel_j"],
    "watch": json.loads(ask("watch", "--json"))["fuel_j"],
    "sql": run.sql("SELECT max(fuel_j) FROM meter").item(),
    "shown": ["fuel 2.5 J" in text for text in (ask("report"), ask("watch"))],
    "drawn": "<figcaption>Fuel" in run.html(),
}))
"""


def test_a_new_metric_reaches_every_view_from_two_lines(tmp_path):
    package = shutil.copytree(ROOT / "src/stepscope", tmp_path / "stepscope")
    for name, before, line in (
        ("common/metrics.py", '    Metric("rss_bytes"', f"    {ROW}\n"),
        (
            "live/meter/readings.py",
            "        self._cpu_start = cpu\n",
            '        metrics["fuel_j"] = 2.5\n',
        ),
    ):
        text = (package / name).read_text()
        assert before in text
        (package / name).write_text(text.replace(before, line + before))

    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    figures = dict.fromkeys(("summary", "report", "watch", "sql"), 2.5)
    assert json.loads(done.stdout) == {**figures, "shown": [True] * 2, "drawn": True}
    assert "fuel 2.5 J" in done.stderr


@pytest.mark.parametrize("metric", METRICS, ids=lambda metric: metric.column)
def test_the_manual_names_it(metric):
    assert f"`{metric.column}`" in (DOCS / "reference.md").read_text()
    assert not metric.key or f"`{metric.key}`" in (DOCS / "meter.md").read_text()
