"""The same result wherever the files are read."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.manual import examples
from support.slurm import free_ports
from support.written import finding, synchronous_job, training

import stepscope


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    delays = [[30 * (rank == 17) for rank in range(24)]] * 3
    return synchronous_job(tmp_path_factory.mktemp("job"), delays)


@pytest.fixture(scope="module")
def local(folder):
    return stepscope.load(folder).report()


def test_of_many_ranks_the_straggler_is_among_those_replayed(local):
    assert len(local["replay"]["ranks"]) == 8
    found = finding(local, "straggler")
    assert (found["ranks"], found["saving_ms"], found["saving_from"]) == ([17], 30, "replay")


def test_any_executor_will_do(folder, local):
    with ThreadPoolExecutor(2) as executor:
        run = stepscope.load(folder, executor=executor)
    assert run.report() == local


def test_a_script_needs_no_main_guard(folder, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"import stepscope\nprint(len(stepscope.load({str(folder)!r}).steps()['ranks']))"
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "24\n"


def test_a_dask_cluster_agrees_even_when_a_worker_is_killed(cli, folder, local, tmp_path):
    distributed = pytest.importorskip("distributed")
    killed = tmp_path / "killed"

    class DieOnce(distributed.WorkerPlugin):
        def transition(self, key, start, finish, **details):
            if finish == "executing" and "read_file" in str(key) and not killed.exists():
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_port": 0}
    options |= {"worker_dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        cluster.get_client() as client,
    ):
        client.register_plugin(DieOnce())
        done = cli("report", folder, "--json", "--scheduler", cluster.scheduler_address)
    assert killed.exists()
    assert json.loads(done.stdout) == local


def test_the_manuals_dask_cluster_serves_only_those_who_hold_its_key(tmp_path):
    pytest.importorskip("distributed")
    training().save(tmp_path / "traces" / "trace.json")
    (recipe,) = (each for each in examples("cluster.md", "bash") if "dask scheduler" in each)
    stand_ins = 'hostname() { echo 127.0.0.1; }; srun() { "${@:3}"; }\n'
    stand_ins += 'dask() { exec python -m dask "$@"; }\n'
    without_key = """
    status=0
    python -c "if True:
        import socket, ssl
        context = ssl._create_unverified_context()
        context.wrap_socket(socket.create_connection(('127.0.0.1', 8786), 30)).recv(1) or exit(1)
    " || status=$?
    echo "without the key: $status"
    kill """
    script = stand_ins + recipe.replace("\nkill ", without_key) + "wait"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-c", script.replace("8786", str(*free_ports(1)))],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert "Step time" in done.stdout, done.stderr
    assert "without the key: 1" in done.stdout
    assert "CERTIFICATE" in done.stderr.upper()
