"""The script should not be able to tell that stepscope started it. None of these imports torch."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import psutil
import pytest
from support.runs import wait_for_the_witness

from stepscope.common.records.run_settings import VARIABLE

RUN = [sys.executable, "-m", "stepscope", "run"]
ODD_ARGUMENTS = [
    "two words",
    "it's",
    '"quoted"',
    "",
    "$$HOME",
    "--",
    "--steps",
    "1:2",
    "-m",
    "--help",
]
DESCRIBE = """
import json, sys
print(json.dumps([sys.argv, __name__, sys.path, sys.stdin.read(), "torch" in sys.modules]))
"""
WAIT = """
import os, signal, sys, time
got = []
for number in (signal.SIGUSR1, signal.SIGINT):
    signal.signal(number, lambda number, _: got.append(number))
print("pids", os.getpid(), flush=True)
while not got:
    time.sleep(0.05)
time.sleep(0.5)
sys.exit(100 * (len(got) - 1) + got[0])
"""


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "train.py"


@pytest.fixture(params=["torch", "nsys"])
def profiler(request):
    if request.param == "nsys":
        request.getfixturevalue("nsys")
    return f"--profiler={request.param}"


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def start_waiting(script, *options):
    script.write_text(WAIT)
    run = subprocess.Popen([*RUN, *options, "--", script], stdout=subprocess.PIPE, text=True)
    return run, [int(pid) for pid in run.stdout.readline().split()[1:]]


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"]])
def test_the_script_sees_what_plain_python_shows_it(cli, script, program):
    script.write_text(DESCRIBE)
    plain = [sys.executable, *program, *ODD_ARGUMENTS]
    expected = subprocess.run(plain, input="typed", capture_output=True, text=True).stdout

    assert cli("run", "--", *program, *ODD_ARGUMENTS, input="typed").stdout == expected


def test_the_script_keeps_its_threads(cli, script, monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    script.write_text("import os; print(os.environ.get('OPENBLAS_NUM_THREADS'))")
    assert cli("run", "train.py").stdout == "None\n"


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"], ["-m", "train", "--"]])
def test_options_after_the_scripts_name_are_its_own(cli, script, program):
    script.write_text("import sys; print(*sys.argv[1:])")
    assert cli("run", *program, "--steps", "5").stdout == "--steps 5\n"


def test_under_nsys_the_script_keeps_its_arguments_streams_and_status(cli, script, nsys):
    script.write_text(DESCRIBE + "sys.exit(7)")
    done = cli("run", "--profiler=nsys", "--", "train.py", *ODD_ARGUMENTS, input="typed", status=7)

    argv, _, _, typed, _ = json.loads(done.stdout)
    assert (argv, typed) == (["train.py", *ODD_ARGUMENTS], "typed")
    assert "no step was recorded" in done.stderr


def test_a_command_runs_in_place_of_a_script_and_a_hidden_sitecustomize_still_loads(cli, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mine = 'loaded'")
    code = f"import os, sitecustomize; print(sitecustomize.mine, {VARIABLE!r} in os.environ)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}

    assert cli("run", "--", sys.executable, "-c", code, env=environment).stdout == "loaded True\n"


def test_a_failure_keeps_its_traceback_and_status(cli, script):
    script.write_text("raise KeyError('lost')")
    plain = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True)

    assert plain.stderr in cli("run", "--", "train.py", status=1).stderr


def test_a_signal_reaches_the_script_once(script, profiler):
    run, pids = start_waiting(script, profiler)
    run.send_signal(signal.SIGUSR1)

    assert run.wait(60) == signal.SIGUSR1
    assert not any(map(is_running, pids))


def test_a_script_that_dies_of_a_signal_ends_the_command_the_same_way(script):
    run, pids = start_waiting(script)
    run.terminate()

    assert run.wait(60) == -signal.SIGTERM
    assert not any(map(is_running, pids))


@pytest.mark.parametrize("options", [[], ["--nproc=1"]])
def test_the_script_does_not_outlive_a_killed_launcher(script, options):
    run, (pid,) = start_waiting(script, *options)
    run.kill()
    run.wait()

    deadline = time.monotonic() + 30
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(pid)


def test_ctrl_c_at_a_terminal_reaches_the_script_once(script, profiler):
    script.write_text(WAIT)
    keyboard, terminal = pty.openpty()
    run = subprocess.Popen(
        ["setsid", "--ctty", *RUN, profiler, "--", script], stdin=terminal, stdout=subprocess.PIPE
    )
    run.stdout.readline()
    wait_for_the_witness(run)
    os.write(keyboard, b"\x03")

    assert run.wait(60) == signal.SIGINT
    os.close(keyboard)
    os.close(terminal)


def test_under_torchrun_arguments_user_signals_and_a_ranks_status_pass_through(script):
    script.write_text("import sys, json; print(json.dumps(sys.argv[1:]))" + WAIT)
    arguments = ["--", *ODD_ARGUMENTS, "${local_rank}", "--no"]
    command = [*RUN, "--nproc=1", "--", script, *arguments]
    run = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    assert json.loads(run.stdout.readline()) == arguments
    pids = run.stdout.readline().split()[1:]
    torchrun = psutil.Process(int(pids[0])).parent()
    listening = {each.laddr.ip for each in torchrun.net_connections() if each.status == "LISTEN"}
    run.send_signal(signal.SIGUSR1)

    assert run.wait(120) == signal.SIGUSR1
    assert listening == {"127.0.0.1"}
    assert not any(map(is_running, pids))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the script"),
        (["--", "missing.py"], "missing.py: no such script"),
        (["--steps=3:3", "--", "train.py"], "--steps takes A:B"),
        (["--nproc=2", "--ranks=2", "--", "train.py"], "the last is 1"),
        (["--step-function=train.py:step", "--", "train.py"], "takes MODULE:NAME"),
        (["--stacks", "--profiler=none", "--", "train.py"], "needs --profiler torch"),
        (["--nodes=2", "--", "train.py"], "need --slurm"),
        (["--profiler=nsys", "--", "train.py"], "nsys is not on PATH"),
        (["--slurm", "--", "train.py"], "sbatch is not on PATH"),
        (["--out=.", "--", "train.py"], "already holds files"),
        (["--out=train.py/below", "--", "train.py"], "cannot write there"),
    ],
)
def test_mistakes_get_one_line_before_anything_starts(cli, script, arguments, message):
    script.write_text("print('started')")
    done = cli("run", *arguments, status=2, env=os.environ | {"PATH": ""})

    assert message in done.stderr
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert list(script.parent.iterdir()) == [script]


@pytest.mark.parametrize("has_torch", [False, True])
def test_another_interpreter_runs_unmetered_and_says_so_if_it_could_train(cli, tmp_path, has_torch):
    venv.create(tmp_path / "bare")
    if has_torch:
        (next(tmp_path.glob("bare/lib/*/site-packages")) / "torch.py").touch()
    environment = os.environ | {"PYTHONPATH": ""}
    done = cli("run", "--", tmp_path / "bare/bin/python", "-c", "print('ran')", env=environment)

    assert done.stdout == "ran\n"
    assert ("so not metering" in done.stderr) == has_torch
    assert "Error" not in done.stderr


def test_a_jax_script_with_no_step_function_hears_of_it_while_it_runs(script):
    script.with_name("jax.py").touch()
    script.write_text("import jax; input()")
    impatient = "from stepscope.launch import running; running._FIRST_STEP_S = 5"
    code = f"{impatient}; from stepscope.cli.main import main; main()"
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code, "run", script], **pipes) as run:
        _, notice = run.stderr.readline(), run.stderr.readline()
        run.communicate("go on\n")

    assert "no step yet" in notice
    assert "--step-function" in notice
    assert run.returncode == 0
