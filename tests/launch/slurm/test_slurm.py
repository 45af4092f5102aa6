"""Through a real one-node Slurm."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from support.runs import RECIPE, assert_traced_steps_match_the_meter, one_thread_on_loopback
from support.slurm import free_ports, one_node_slurm, wait_until

RUN = [sys.executable, "-m", "stepscope", "run"]
TELL = "import json, os, sys; print(json.dumps([os.environ.get('RANK'), *sys.argv[1:]]))"
ENDLESS = """
import os, time, stepscope
print("later" if "SLURM_RESTART_COUNT" in os.environ else "first attempt", flush=True)
meter = stepscope.Meter(log=False)
for step in range(10**6):
    with meter.step():
        time.sleep(0.02)
    if step == 30:
        meter.summary(), open("ready", "w").close()
"""


@pytest.fixture(scope="session")
def slurm(tmp_path_factory):
    with one_node_slurm(tmp_path_factory.mktemp("slurm")) as environment:
        yield one_thread_on_loopback(environment)


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def srun(environment, *command):
    done = subprocess.run(
        ["srun", "--ntasks=2", *command],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_a_submitted_job_trains_the_recipe_under_nsys_and_reports(cli, slurm, nsys):
    options = ["--slurm", "--partition=main", "--time=10", "--sbatch=wait"]
    options += ["--venv", sys.prefix] if sys.prefix != sys.base_prefix else []
    profile = ["--profiler=nsys", "--nproc=2", "--steps=4:7"]
    secret = {"API_KEY": "not-for-sharing"}
    recipe = [*RECIPE, "--steps=9", "--fault=input", "--fault-ms=300"]  # long steps at no cost
    done = cli("run", *options, *profile, "--", *recipe, env=slurm | secret)

    job = done.stdout.split()[-1]
    out = Path("stepscope-runs", f"slurm-{job}")
    report = assert_traced_steps_match_the_meter(out, ranks=[0, 1], steps=[4, 5, 6])
    assert report["verdict"][:40] in Path(f"stepscope-{job}.log").read_text()
    assert "# Rendezvous" in (out / "job.sbatch").read_text()
    host = json.loads((out / "run.json").read_text())["host"].partition(".")[0]
    stems = {f"slurm-{job}_rank_{rank}_{host}" for rank in (0, 1)}
    assert {path.stem for path in out.glob("*.sqlite")} == stems
    assert {path.stem for path in Path(f"{out}-nsys-rep").iterdir()} == stems
    for path in out.iterdir():
        assert b"not-for-sharing" not in path.read_bytes(), path


def test_a_jobs_status_is_its_scripts_and_odd_values_arrive_intact(cli, slurm):
    Path("fail.py").write_text(f"{TELL}; os.system('squeue -h -o %k'); sys.exit(7)")
    comment, arguments = """it's #1 "a\\b" """, ["a  b", "'\"", "$HOME $$"]
    options = ["--sbatch=wait", "--sbatch=output=a b.log", f"--sbatch=comment={comment}"]
    cli("run", "--slurm", *options, "--", "fail.py", *arguments, env=slurm, status=7)

    lines = Path("a b.log").read_text().splitlines()
    assert json.dumps(["0", *arguments]) in lines
    assert comment in lines


def test_a_job_that_slurm_ends_gets_its_report_and_a_requeue_keeps_the_log(cli, slurm):
    """A requeue ends a job as its time limit does, with SIGTERM to every process."""
    Path("train.py").write_text(ENDLESS)
    job = cli("run", "--slurm", "--out=new/out", "--", "train.py", env=slurm).stdout.split()[-1]
    log = Path(f"stepscope-{job}.log")
    wait_until(Path("ready").exists, Path())
    subprocess.run(["scontrol", "requeue", job], env=slurm, check=True)
    try:
        wait_until(Path("new/out/report.html").exists, Path())
        shown = ["scontrol", "show", "job", job]
        wait_until(lambda: b"PENDING" in subprocess.check_output(shown, env=slurm), Path())
        subprocess.run(["scontrol", "update", f"job={job}", "StartTime=now"], env=slurm, check=True)
        wait_until(lambda: "out-restart1" in log.read_text(), Path())
    finally:
        subprocess.run(["scancel", job], env=slurm, check=True)

    report = json.loads(Path("new/out/report.json").read_text())
    assert "stopped by SIGTERM" in report["verdict"]
    assert "first attempt" in log.read_text()


def test_tasks_of_srun_share_one_folder_and_finish_once(slurm):
    Path("train.py").touch()
    done = srun(slurm, *RUN, "--", "train.py")

    (out,) = Path("stepscope-runs").iterdir()
    assert json.loads((out / "run.json").read_text())["processes"] == 2
    assert done.stderr.count("no step was recorded") == 1


def test_with_nproc_each_task_is_a_node_of_one_torchrun_job(slurm):
    Path("train.py").write_text(TELL)
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(*free_ports(1))}
    done = srun(slurm | meeting, *RUN, "--nproc=2", "--", "train.py")

    assert sorted(done.stdout.replace("]", "]\n").split()) == [f'["{rank}"]' for rank in range(4)]
    assert len(list(Path("stepscope-runs").iterdir())) == 1


def test_a_shell_of_srun_pty_is_alone_and_the_steps_that_it_starts_are_not(slurm):
    Path("tell.py").write_text(
        "import sys, pathlib; from stepscope.launch.folder import find_member\n"
        "member = find_member()\n"
        "pathlib.Path(f'{sys.argv[1]} {member.index} {member.count}').touch()"
    )
    tell = f"{sys.executable} tell.py"
    batch = f"{tell} batch; srun {tell} batch-step; touch done"
    shell = (
        f"{tell} shell; srun --overlap -n2 {tell} step; sbatch -n2 -o /dev/null --wrap '{batch}'"
    )
    keyboard, terminal = pty.openpty()
    command = ["srun", "-n2", "--pty", "bash", "-c", f"if [ -t 0 ]; then {shell}; fi; true"]
    subprocess.run(command, env=slurm, stdin=terminal, stdout=terminal, timeout=300, check=True)
    os.close(keyboard)
    os.close(terminal)
    wait_until(Path("done").exists, Path())

    assert {path.name for path in Path().glob("* *")} == {
        *("shell 0 1", "step 0 2", "step 1 2"),
        *("batch 0 1", "batch-step 0 2", "batch-step 1 2"),
    }


def test_a_job_is_watched_captured_and_explains_its_slowdown_from_outside(cli, slurm):
    """The script goes on until it is told to stop, so nothing here depends on the clock."""
    script = Path(__file__).parents[2] / "support" / "slowing_job.py"
    options = ["--slurm", "--nproc=2", "--out=out", "--time=10"]
    options += ["--venv", sys.prefix] if sys.prefix != sys.base_prefix else []
    cli("run", *options, "--", script, env=slurm)
    wait_until(Path("out/run.json").exists, Path())
    command = [sys.executable, "-m", "stepscope", "watch", "out", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watching:
        states = map(json.loads, watching.stdout)
        try:
            healthy = next(state for state in states if (state["step"] or 0) > 60)
            asked = json.loads(cli("capture", "out", "--ranks=1", "--json").stdout)
            Path("slow").touch()
            slow = next(s for s in states if traced_since(s, Path("onset")))
        finally:
            Path("stop").touch()
        *_, last = slow, *states
    wait_until(Path("out/report.html").exists, Path())

    assert (healthy["status"], last["status"], watching.returncode) == ("running", "finished", 0)
    assert [rank["rank"] for rank in healthy["ranks"]] == [0, 1]
    assert healthy["regions"][0]["name"] == "rollout"
    assert [rank["rank"] for rank in asked["ranks"]] == [1]
    assert any("input on rank 1" in problem for problem in slow["problems"])
    finding = json.loads(Path("out/report.json").read_text())["findings"][0]
    assert (finding["kind"], finding["ranks"]) == ("slowdown", [1])
    assert finding["details"]["from_step"] == pytest.approx(int(Path("onset").read_text()), abs=5)
    assert "is input on rank 1, in fetch() at slowing_job.py" in finding["message"]


def traced_since(state, onset):
    first = int(onset.read_text() or 10**9) if onset.exists() else 10**9
    return any(event["kind"] == "capture" and event["step"] > first for event in state["events"])
