"""Each script runs under plain python and under `stepscope run`, and must end alike."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support.runs import wait_for_the_witness

RUN = [sys.executable, "-m", "stepscope", "run", "--out=out"]
SIGNALS = ["TERM", "INT", "HUP", "USR1", "USR2", "XCPU", "ALRM", "URG", "CONT"]
COUNTS = """
import signal, sys
for name in sys.argv[1:]:
    signal.signal(signal.Signals["SIG" + name], lambda got, _: print(got, flush=True))
print("ready", flush=True)
sys.exit(int(input()))
"""
METERED = """
import stepscope
meter = stepscope.Meter(log=False)
for _ in range(5):
    with meter.step():
        pass
meter.close()
"""
HOLDS_THE_PAGE = """
import os, sys, time
def hold(event, arguments):
    if event == "open" and "report.html" in str(arguments[0]):
        open("held", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.01)
sys.addaudithook(hold)
"""
SENDERS = {
    "the process": lambda job, number: job.send_signal(number),
    "its group": lambda job, number: os.killpg(job.pid, number),
    "all, parents first": lambda job, number: [p.send_signal(number) for p in family(job)],
    "all, children first": lambda job, number: [p.send_signal(number) for p in family(job)[::-1]],
}


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "train.py"


def family(job):
    return [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]


def start(*command, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, start_new_session=True, **pipes, **options)


def run_after(code):
    """`RUN`, in a process that runs `code` first."""
    main = "from stepscope.cli.main import main; main()"
    return [sys.executable, "-c", f"{code}\n{main}", *RUN[3:]]


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    return path.exists()


@pytest.mark.parametrize("to_all", [False, True])
@pytest.mark.parametrize("options", [[], ["--nproc=1"]])
def test_each_signal_comes_once_whoever_it_is_sent_to(script, options, to_all):
    script.write_text(COUNTS)
    senders = [send for whom, send in SENDERS.items() if whom.startswith("all") == to_all]
    # This test may lose its core between one process and the next.
    patient = "from stepscope.launch import processes as p; p._SPREAD_S = p._REMEMBERED_S = 3"
    run = run_after(patient) if to_all else RUN

    def outcome(*command):
        job, got = start(*command, script, *SIGNALS, "WINCH"), []
        job.stdout.readline()
        if command != (sys.executable,):
            wait_for_the_witness(job)
        for send in senders:
            for name in SIGNALS:
                send(job, signal.Signals[f"SIG{name}"])
                got.append(int(job.stdout.readline()))
        job.send_signal(signal.SIGWINCH)  # it would come after a second copy of the last one
        got.append(int(job.stdout.readline()))
        return got, job.communicate("7\n", timeout=60)[0], job.returncode

    assert outcome(*run, *options, "--") == outcome(sys.executable)


def test_a_signal_that_nohup_ignores_stays_ignored(script):
    script.write_text("import signal; print(signal.getsignal(signal.SIGHUP))")
    plain, run = (start("nohup", *c, script).communicate()[0] for c in ([sys.executable], RUN))
    assert run == plain == f"{signal.SIG_IGN}\n"


def test_ctrl_z_stops_the_command_with_the_script_and_both_go_on(script):
    script.write_text(COUNTS)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    job = subprocess.Popen([*RUN, script], process_group=0, **pipes)
    job.stdout.readline()
    os.killpg(job.pid, signal.SIGTSTP)
    assert os.WIFSTOPPED(os.waitpid(job.pid, os.WUNTRACED)[1])
    os.killpg(job.pid, signal.SIGCONT)
    job.communicate("7\n", timeout=60)
    assert job.returncode == 7


@pytest.mark.parametrize("status", [0, 3])
def test_background_work_outlives_the_command(script, status):
    upload = "while [ ! -e go ]; do sleep 0.05; done; touch uploaded"
    script.write_text(f"import os; os.system('({upload}) >/dev/null 2>&1 &'); exit({status})")
    job = start(*RUN, script)
    said = job.communicate(timeout=60)[1]
    Path("go").touch()

    assert (job.returncode, wait_for(Path("uploaded"))) == (status, True)
    assert "left processes running" in said


def test_signals_that_come_during_the_report_change_neither_it_nor_the_status(script):
    script.write_text(METERED)
    job = start(*run_after(HOLDS_THE_PAGE), script)
    assert wait_for(Path("held"))
    while job.poll() is None:
        job.send_signal(signal.SIGUSR1)
        job.send_signal(signal.SIGTERM)
        Path("go").touch()
        time.sleep(0.01)
    assert (job.returncode, Path("out/report.html").exists()) == (0, True)


def test_a_job_that_outstays_sigterm_has_a_report_before_it_is_killed(script):
    script.write_text(METERED + COUNTS)
    hasty = "from stepscope.launch import running; running._LAST_CHANCE_S = 0"
    job = start(*run_after(hasty), script, "TERM")
    job.stdout.readline()
    job.terminate()
    try:
        assert wait_for(Path("out/report.html"))
        Path("out/report.json").write_text('{"early": true}')
        job.communicate("0\n", timeout=120)
        assert "early" not in Path("out/report.json").read_text()
    finally:
        job.kill()


@pytest.mark.parametrize(("variables", "status"), [({"SLURM_JOB_ID": "1"}, 7), ({}, 2)])
def test_a_full_disk_is_refused_at_once_but_never_costs_a_queued_job(script, variables, status):
    script.write_text(METERED + "exit(7)")
    job = start("sh", "-c", 'ulimit -f 0; exec "$@"', "-", *RUN, script, env=os.environ | variables)
    (said,) = job.communicate(timeout=120)[1].splitlines()
    assert ("cannot write there" in said, job.returncode) == (True, status)
    assert not any(Path("out").iterdir())


def test_with_no_room_for_the_default_folder_the_script_runs_unrecorded(script):
    script.write_text("exit(7)")
    Path("stepscope-runs").touch()
    job = start(*RUN[:-1], script)
    assert "nothing is recorded" in job.communicate(timeout=120)[1]
    assert job.returncode == 7


@pytest.mark.parametrize(
    ("remade", "said"), [("", "out was removed"), ("os.mkdir('out')", "the full report is")]
)
def test_a_removed_folder_gets_a_report_on_what_is_left_or_the_reason(script, remade, said):
    script.write_text(f"import os, shutil; shutil.rmtree('out'); {remade}" + METERED * bool(remade))
    job = start(*RUN, script)
    assert said in job.communicate(timeout=120)[1]
    assert job.returncode == 0


def test_a_disk_that_stalls_does_not_hold_up_the_command(script):
    script.write_text("import os; os.mkfifo('out/.unfinished_rank_0'); exit(7)")  # never opens
    hasty = "from stepscope.launch import running; running._DISK_PATIENCE_S = 1"
    job = start(*run_after(hasty), script)
    assert "no report: the disk does not answer" in job.communicate(timeout=120)[1]
    assert job.returncode == 7
