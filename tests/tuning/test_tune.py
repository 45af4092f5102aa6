"""The command, as a user runs it. The demo's test proves a patch from end to end."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.runs import one_thread_on_loopback
from support.trials import TRANSFORMER, changed

from stepscope.launch.guard import TrialError
from stepscope.tuning import patches
from stepscope.tuning.runs import Runner

RANKS = """\
import torch
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
while True:
    model(torch.randn(4)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.save(model.state_dict(), "model.pt")
"""


def write(script, *replacements):
    Path("train.py").write_text(script)
    Path("own.patch").write_bytes(
        patches.diff({"train.py": changed(script, *replacements).encode()})
    )


def test_an_edit_that_is_wrong_on_one_rank_is_refused_and_no_file_changes(cli):
    write(RANKS, "lr=0.1", "lr=0.1 + rank")
    Path("model.pt").write_text("mine")

    options = ["--nproc=2", "--patch=own.patch", "--out=out", "--json"]
    result = json.loads(cli("tune", *options, "train.py", env=one_thread_on_loopback()).stdout)

    (trial,) = result["trials"]
    assert (trial["numerics"], trial["kept"], result["patch"]) == ("differs", False, None)
    assert result["baseline_ms"] == result["tuned_ms"] > 0
    assert (Path("model.pt").read_text(), Path("train.py").read_text()) == ("mine", RANKS)


def test_an_edit_reaches_a_script_that_runs_as_a_module(cli):
    write(TRANSFORMER, "import math", "import math; raise ValueError('edited')")

    result = json.loads(cli("tune", "--patch=own.patch", "--json", "-m", "train").stdout)

    assert "ValueError: edited" in result["trials"][0]["reason"]


def test_ctrl_c_gives_the_result_so_far():
    write(TRANSFORMER, "import math", "import math, time; time.sleep(600)")
    command = [sys.executable, "-m", "stepscope", "tune", "--patch=own.patch", "train.py"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as tune:
        next(line for line in tune.stderr if "comparing" in line)
        tune.send_signal(signal.SIGINT)
        said = tune.stdout.read()

    assert tune.returncode == 130
    assert "patch: Left out: it was interrupted" in said
    assert "there is no patch. A step takes" in said


def test_an_endless_script_with_no_optimizer_is_refused(cli):
    write("import torch\nwhile True: torch.ones(1, requires_grad=True).backward()\n")

    assert "no optimizer" in cli("tune", "train.py", status=2).stderr


def test_the_budget_ends_a_run(cli):
    write("import time; time.sleep(600)\n")

    result = json.loads(cli("tune", "--budget=0.5", "--json", "train.py").stdout)

    assert (result["ended"], result["baseline_ms"], result["trials"]) == ("budget", None, [])


@pytest.mark.parametrize(
    ("code", "limit_s", "reason"),
    [
        ("import time; time.sleep(600)", 0.5, "it hung"),
        ("raise ValueError('no good')", 100, "it failed with ValueError: no good"),
        ("bytearray(2**60)", 100, "ran out of memory"),
        ("import os; os.kill(os.getpid(), 9)", 100, "killed"),
    ],
)
def test_a_run_that_goes_wrong_says_how(tmp_path, code, limit_s, reason):
    write("")

    with pytest.raises(TrialError, match=reason):
        Runner(["train.py"], None, tmp_path, 200).time({"train.py": code.encode()}, 8, limit_s)


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--budget=nan"], "--budget"), (["--only=magic"], "workers"), (["--patch=no"], "No such")],
)
def test_bad_options_are_refused_before_anything_is_written(cli, options, message):
    Path("train.py").touch()

    assert message in cli("tune", *options, "train.py", status=2).stderr
    assert list(Path().iterdir()) == [Path("train.py")]
