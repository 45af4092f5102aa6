import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from stepscope import UsageError
from stepscope.launch.folder import Member, claim, find_member, leave

SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3"}
TORCHRUN = {"RANK": "9", "WORLD_SIZE": "32", "TORCHELASTIC_RUN_ID": "none"}


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def members(count, token="a", restarts=0):
    return [
        Member(index=index, count=count, job="job", token=token, restarts=restarts)
        for index in range(count)
    ]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (SRUN, (3, 4)),
        (SRUN | TORCHRUN, (9, 32)),
        (SRUN | {"SLURM_PTY_PORT": "1"}, (3, 4)),
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, (0, 1)),
    ],
    ids=["srun", "torchrun under srun", "srun from an interactive shell", "a batch script"],
)
def test_a_member_knows_its_place(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "environ", environment)
    member = find_member()
    assert (member.index, member.count, member.job) == (*expected, "slurm-7")


@pytest.mark.parametrize("out", [None, Path("given")])
def test_members_share_one_folder_and_exactly_one_is_last(out):
    job = members(32)
    with ThreadPoolExecutor(8) as pool:
        (folder,) = set(pool.map(lambda member: claim(out, member), job))
        assert sum(pool.map(lambda member: leave(folder, member), job)) == 1
    assert not any(folder.iterdir())


def test_a_member_that_starts_after_another_has_ended_joins_it():
    early, late = members(2)
    folder = claim(None, early)
    (folder / "run.json").touch()
    assert not leave(folder, early)
    assert claim(None, late) == folder
    assert leave(folder, late)


@pytest.mark.parametrize("token", ["a", "b"], ids=["same token", "new token"])
def test_the_folder_of_a_killed_launch_is_never_reused(token):
    first = {claim(None, member) for member in members(2)}.pop()

    assert {claim(None, member).name for member in members(2, token)} == {"job-2"}
    with pytest.raises(UsageError, match="already holds files"):
        claim(first, members(2, token)[0])


def test_a_restarted_job_gets_a_folder_beside_the_given_one():
    claim(Path("given"), members(1)[0])
    assert claim(Path("given"), members(1, "b", restarts=1)[0]).name == "given-restart1"


def test_each_run_gets_a_new_folder_with_its_command_and_versions_but_no_environment(cli):
    Path("train.py").touch()
    for _ in range(2):
        cli("run", "--", "train.py", "a b", env=os.environ | {"API_KEY": "not-for-sharing"})

    texts = [path.read_text() for path in Path("stepscope-runs").glob("*/run.json")]
    assert len(texts) == 2
    assert "not-for-sharing" not in texts[0]
    run = json.loads(texts[0])
    assert run["command"] == [sys.executable, "train.py", "a b"]
    assert {"stepscope", "python", "torch"} <= run["versions"].keys()
    assert run["devices"]["cpu_count"] == os.cpu_count()
