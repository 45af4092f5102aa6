"""The script that --slurm writes, read as text and run against stand-ins for a cluster's tools."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.manual import examples

from stepscope import UsageError
from stepscope.cli.main import stepscope
from stepscope.launch.slurm import NETWORKS

ODD_ARGUMENTS = ["two words", "it's", '"quoted"', "", "$(touch x) `id` $$ *", "a\n#SBATCH -x", "\\"]
RECORDER = f"""#!{sys.executable}
import json, os, sys
print(json.dumps([os.path.basename(sys.argv[0]), *sys.argv[1:]]), file=sys.stderr)
sys.exit(1 if "stepscope.launch.finish" in sys.argv else int(os.environ["STATUS"]))
"""


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    (tmp_path / "my project").mkdir()
    monkeypatch.chdir(tmp_path / "my project")


def dry_run(*options, program=("train.py",)):
    arguments = ["run", "--slurm", "--dry-run", *options, "--", *program]
    return CliRunner().invoke(stepscope, arguments, catch_exceptions=False).stdout


def calls(script, status=0):
    """Runs the script with tools that only say how they were called."""
    tools = Path("../tools").resolve()
    tools.mkdir()
    for name in ("srun", "python", "conda", "scontrol"):
        (tools / name).write_text(RECORDER)
        (tools / name).chmod(0o755)
    Path("job.sh").write_text(script)
    environment = {"PATH": f"{tools}:{os.defpath}", "SLURM_JOB_ID": "42", "STATUS": str(status)}
    done = subprocess.run(["bash", "job.sh"], env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return [json.loads(line) for line in done.stderr.splitlines()]


def test_the_script_is_short_titled_and_has_no_commented_out_line():
    options = "--nodes 4 --gpus-per-node 8 --partition gpu --time 0:20:00 --network efa-p5"
    lines = dry_run(*options.split(), "--sbatch", "account=ml", "--ranks=0,8-10").splitlines()

    comments = [line for line in lines[1:] if line.startswith("#")]
    assert [re.match(r"# (\w+)", line)[1] for line in comments if line[1] == " "] == [
        *("Resources", "Environment", "Versions", "Network", "Rendezvous", "Launch", "Report")
    ]
    wanted = ["nodes=4", "gpus-per-node=8", "partition=gpu", "time=0:20:00", "account=ml"]
    assert {f"#SBATCH --{option}" for option in wanted} <= set(comments)
    assert any("--nproc 8" in line and "--ranks 0,8-10" in line for line in lines)
    assert len(lines) < 50
    assert not any(Path().iterdir())


def test_arguments_arrive_intact_and_a_conda_environment_is_activated():
    made = calls(dry_run("--conda", "my env", program=["train.py", *ODD_ARGUMENTS]))

    assert ["conda", "activate", "my env"] in made
    (launch,) = [call for call in made if call[0] == "srun"]
    assert launch[launch.index("--") + 1 :] == ["train.py", *ODD_ARGUMENTS]


def test_a_killed_step_gets_its_report_afterwards_and_keeps_its_status_if_that_fails():
    made = calls(dry_run().replace(sys.executable, "python"), status=137)
    assert made[-1] == ["python", "-m", "stepscope.launch.finish", "stepscope-runs/slurm-42"]


def test_the_jobs_own_options_reach_every_node():
    flags = ["--stacks", "--no-progress", "--step-function", "train:step"]
    (launch,) = [call for call in calls(dry_run("--conda=a", *flags)) if call[0] == "srun"]
    assert set(flags) <= set(launch)


def test_an_image_is_imported_once_and_sees_the_folders(tmp_path):
    out = tmp_path / "results" / "a"
    options = ["--image=/a b.sqsh", "--mount=/data:/data", f"--out={out}", "--network=infiniband"]
    made = calls(dry_run(*options))

    assert [call[0] for call in made] == ["srun"]  # each step imports the image again
    assert out.parent.is_dir()
    mounts = f"{Path.cwd()}:{Path.cwd()},{out.parent}:{out.parent},/data:/data"
    for call in made:
        assert {"--container-image=/a b.sqsh", f"--container-mounts={mounts}"} <= set(call)
        assert "--container-env=MASTER_ADDR,MASTER_PORT,NCCL_DEBUG,NCCL_NET" in call
        assert not any("container-name" in word for word in call)  # Pyxis would keep it


@pytest.mark.parametrize("preset", NETWORKS)
def test_network_presets_ask_for_rdma_only_where_the_instance_has_it(preset):
    exported = dict(re.findall(r"^export (\w+)=(.*)", dry_run("--network", preset), re.MULTILINE))

    rdma = preset.startswith(("efa-p4", "efa-p5"))
    assert ("FI_EFA_USE_DEVICE_RDMA" in exported) == ("FI_EFA_FORK_SAFE" in exported) == rdma
    assert exported.get("FI_LOG_LEVEL") == ("warn" if preset.startswith("efa") else None)
    assert exported.get("NCCL_NET") == ("IB" if preset == "infiniband" else None)


@pytest.mark.parametrize(
    ("given", "written", "replaced"),
    [
        ("--job-name=mine", "--job-name=mine", "--job-name=stepscope"),
        ("-J mine", "-J mine", "--job-name=stepscope"),
        ("--cpus-per-task 12", "--cpus-per-task=12", "--exclusive"),
    ],
)
def test_an_sbatch_option_replaces_the_default(given, written, replaced):
    assert f"#SBATCH {replaced}\n" in dry_run()
    assert f"#SBATCH {replaced}\n" not in dry_run("--sbatch", given)
    assert f"#SBATCH {written}\n" in dry_run("--sbatch", given)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--network=efa"], "efa-p5"),
        (["--partition=a\nreboot"], "no line break"),
        (["--sbatch=ntasks=3"], "use --nodes and --nproc"),
        (["--sbatch=a b c"], "takes one option"),
        (["--venv=a", "--image=b"], "give one of"),
        (["--nodes=2", "--gpus-per-node=4", "--ranks=8"], "the last is 7"),
    ],
)
def test_a_job_that_cannot_work_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        dry_run(*options)


def test_the_whole_script_of_the_command_in_the_docs():
    command = examples("cluster.md", "bash")[0]
    expected = Path(__file__).with_name("documented.sbatch").read_text()
    arguments = shlex.split(command.replace("\\\n", ""))[1:]

    printed = CliRunner().invoke(stepscope, ["run", "--dry-run", *arguments[1:]]).stdout
    assert printed.replace(shlex.quote(str(Path.cwd())), "/shared/project") == expected
