"""A script on trial sees its own writes, and nobody else does."""

import socket
import subprocess
import sys
from pathlib import Path
from select import select

import psutil
import pytest

from stepscope.launch.guard import _failure, guarded

VANDAL = """
import os, shutil, sqlite3, sys
from pathlib import Path
import numpy, safetensors.torch, torch

for folder in (Path("data"), Path(sys.argv[1]), Path("link")):
    (folder / "text").write_text("new")
    assert (folder / "text").read_text() == "new"
    with open(folder / "log", "a") as file:
        file.write("+")
    assert (folder / "log").read_text().startswith("old+")
    torch.save(torch.ones(2), folder / "model.pt")
    assert torch.load(folder / "model.pt").sum() == 2
    safetensors.torch.save_file({"w": torch.ones(3)}, folder / "model.safetensors")
    assert safetensors.torch.load_file(folder / "model.safetensors")["w"].sum() == 3
    numpy.save(folder / "array.npy", numpy.ones(2))
    sqlite3.connect(folder / "new.db").execute("create table if not exists t (x)")
    shutil.rmtree(folder / "checkpoint")
    os.makedirs(folder / "checkpoint", exist_ok=folder.is_symlink())
    assert sys.argv[2] == "landlock" or not os.listdir(folder / "checkpoint")
    os.makedirs(folder / "a/b", exist_ok=True)
    shutil.copy2(folder / "text", folder / "a/b")
    assert os.listdir(folder / "a/b") == ["text"]
    (folder / "partial").write_text("new")
    os.replace(folder / "partial", folder / "renamed")
    assert (folder / "renamed").read_text() == "new"
    os.chmod(folder / "text", 0o600)
    os.system(f"rm -f '{folder}/removed'; echo new > '{folder}/shell'")
Path("kept/result").write_text("done")
"""
NAMES = "text log model.pt model.safetensors array.npy checkpoint/weights renamed removed shell"


def contents(folder):
    files = (path for path in folder.rglob("*") if "kept" not in path.parts)
    return {path: (path.is_file() and path.read_bytes(), path.stat().st_mode) for path in files}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for folder in ("project/data", "else, where"):
        for name in NAMES.split():
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / name).write_text("old")
    monkeypatch.chdir(tmp_path / "project")
    Path("link").symlink_to(tmp_path / "else, where")
    Path("kept").mkdir()
    return tmp_path


@pytest.fixture(params=["overlay", "landlock"])
def under_guard(request):
    """For the second, a user namespace that may make no other namespace stands for a container."""
    limits = "; ".join(f"echo 0 > /proc/sys/user/max_{each}_namespaces" for each in ("mnt", "user"))
    container = ["unshare", "-Ur", "sh", "-c", f'{limits}; exec "$@"', "sh"]
    if subprocess.run([*container, "true"]).returncode:
        pytest.skip("needs user namespaces")

    def command(*program, **options):
        run = [sys.executable, "-m", "stepscope", "run", "--out=kept/run", "--no-report", "--"]
        run += [*map(str, program), request.param]
        outside = container if request.param == "landlock" else []
        return [*outside, *guarded(run, writable=[Path("kept")], **options)]

    return command


def test_no_file_changes_by_any_path_or_library(project, under_guard):
    Path("train.py").write_text(VANDAL)
    before = contents(project)

    subprocess.run(under_guard("train.py", project / "else, where"), check=True, timeout=300)

    assert Path("kept/result").read_text() == "done"
    assert contents(project) == before


def test_edited_files_stand_in_for_the_script_and_its_modules(project, under_guard):
    Path("train.py").write_text("print('old')")
    Path("library.py").write_text("word = 'old'")
    subprocess.run([sys.executable, "-m", "py_compile", "library.py"], check=True)
    edited = project / "edited"
    edited.mkdir()
    (edited / "train.py").write_text("import library, added; print(library.word, __file__)")
    (edited / "library.py").write_text("word = 'edited'")
    (edited / "added.py").write_text("")
    before = contents(project)

    said = subprocess.check_output(under_guard("train.py", edited=edited), text=True, timeout=100)

    assert said.split() == ["edited", str(Path("train.py").resolve())]
    assert contents(project) == before


@pytest.mark.parametrize("online", [False, True])
def test_a_server_is_reached_only_if_that_is_allowed(project, under_guard, online):
    with socket.create_server(("127.0.0.1", 0)) as bucket:
        code = f"import socket; socket.create_connection({bucket.getsockname()}).send(b'weights')"
        Path("train.py").write_text(code)

        done = subprocess.run(under_guard("train.py", online=online), timeout=100)

        assert (done.returncode == 0) == online
        assert bool(select([bucket], [], [], 0)[0]) == online


def test_ending_the_guard_ends_what_the_script_detached(project, under_guard):
    code = "import subprocess as s, time; p = s.Popen(['sleep', '600'], start_new_session=True)\n"
    Path("train.py").write_text(code + "print(p.pid, flush=True); time.sleep(600)")
    with subprocess.Popen(under_guard("train.py"), stdout=subprocess.PIPE) as guard:
        detached = int(guard.stdout.readline())
        guard.terminate()

    assert not psutil.pid_exists(detached)


@pytest.mark.parametrize(
    ("error", "is_cut_off"),
    [
        ("OSError: [Errno 101] Network is unreachable", True),
        ("URLError: <urlopen error [Errno -3] Temporary failure in name resolution>", True),
        ("httpx.ConnectError: All connection attempts failed", True),
        ("EndpointConnectionError: Could not connect to the endpoint URL", True),
        ("OSError: We couldn't connect to the hub to load the files", True),
        ("ConnectionError: Couldn't reach 'text' on the Hub (OfflineModeIsEnabled)", True),
        ("[rank1]: RuntimeError: [gloo/pair.cc:534] Connection closed by peer", False),
        ("RuntimeError: Gloo connectFullMesh failed", False),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", False),
        ("AssertionError: unreachable", False),
    ],
)
def test_only_a_lack_of_network_gets_the_hint_about_it(error, is_cut_off):
    assert ("--network" in str(_failure(1, error, Path("log"), online=False))) == is_cut_off
    assert "--network" not in str(_failure(1, error, Path("log"), online=True))
