"""Loops in the shapes of public trainers. One process imports torch, and forks for each."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from support.paths import ROOT
from support.runs import one_thread_on_loopback

import stepscope

LOOPS = """
import gc, json, multiprocessing, os, pickle, sys, time, torch, torch._dynamo
from torch.utils.data import DataLoader

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(8, 4)
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(3))
    def forward(self, idx, targets=None):
        x = self.embed(idx)
        for block in self.blocks:
            x = block(x)
        return x.sum()

IDS = torch.ones(2, 5, dtype=torch.long)

def train(model, batches, before=lambda step: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, batch in enumerate(batches):
        before(step)
        model(batch, targets=batch).backward()
        optimizer.step()

def no_loader(model=None):
    model = Net() if model is None else model
    @torch.no_grad()
    def evaluate(step):
        if step % 6 == 0:
            model.eval()
            time.sleep(0.05)
            model(IDS)
            model.train()
    train(model, [IDS] * 20, evaluate)
    return model

def pickled():
    assert not pickle.loads(pickle.dumps(no_loader()))._forward_pre_hooks

def compiled():
    graphs = []
    no_loader(torch.compile(Net(), backend=lambda graph, _: graphs.append(graph) or graph))
    assert len(graphs) == 2, graphs  # with gradients and without

def rollouts():
    model = Net()
    @torch.no_grad()
    def generate(step):
        for _ in range(5 * (step % 2 == 0)):
            model(IDS)
            time.sleep(0.01)
    train(model, DataLoader(IDS.repeat(20, 1), 2), generate)

def sweep():
    for steps in (8, 14):
        train(Net(), DataLoader(IDS.repeat(steps, 1), 2))

def second_stage():
    model = Net()
    for steps in (8, 14):
        train(model, DataLoader(IDS.repeat(steps, 1), 2))

def tensorboard():
    from torch.utils.tensorboard import SummaryWriter
    with SummaryWriter("board"):
        train(Net(), [IDS] * 12)

def in_own_folder(name):
    from stepscope.launch.hooks.auto_meter import meter
    run = json.loads(os.environ["STEPSCOPE_RUN"])
    if name != "tensorboard":
        os.environ["STEPSCOPE_RUN"] = json.dumps(run | {"out": os.path.abspath(name), "log": None})
        meter.__init__()
    globals()[name]()

gc.disable()  # for speed
for name in sys.argv[1:]:
    child = multiprocessing.get_context("fork").Process(target=in_own_folder, args=(name,))
    child.start()
    child.join()
    assert child.exitcode == 0, name
"""
NAMES = ["pickled", "compiled", "rollouts", "sweep", "second_stage", "tensorboard"]


@pytest.fixture(scope="module")
def loops(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loops")
    (folder / "train.py").write_text(LOOPS)
    options = ["--out=out", "--log=tensorboard", "--flops-per-step=1e6", "--peak-flops=1e12"]
    cli("run", *options, "--", "train.py", *NAMES, cwd=folder, env=one_thread_on_loopback())
    return folder


def per_step(report, amount):
    return report["meter"][f"{amount}_per_s"] * report["step_time_ms"]["mean"] / 1000


@pytest.mark.parametrize("name", ["pickled", "compiled"])
def test_a_loop_without_a_loader_has_amounts_and_pauses_to_evaluate(loops, name):
    report = stepscope.load(loops / name).report()
    (pause,) = report["meter"]["pauses"]

    assert (per_step(report, "tokens"), per_step(report, "samples")) == pytest.approx((10, 2))
    assert (pause["name"], pause["count"]) == ("evaluation", 3)
    assert pause["total_ms"] >= 150


def test_the_default_window_has_the_layers_with_blocks_folded(loops):
    rows = {
        row["name"]: row for row in stepscope.load(loops / "pickled").table("regions").to_dicts()
    }

    assert {name for name in rows if "Optimizer" not in name} == {
        "Net",
        "embed",
        "blocks.*",
        "(no region)",
    }
    assert rows["blocks.*"]["calls_per_step"] == 3
    assert min(rows["blocks.*"]["forward_ms"], rows["blocks.*"]["backward_ms"]) > 0
    assert "blocks.*" in (loops / "out/report.txt").read_text()


def test_a_rollout_before_every_second_update_is_named(loops):
    report = stepscope.load(loops / "rollouts").report()
    kinds = {finding["kind"] for finding in report["findings"]}

    assert report["iteration"]["parts_ms"]["rollout"] >= 15
    assert kinds & {"rollout", "uneven_steps"} == {"rollout"}


def test_a_new_model_is_a_new_run_and_a_new_optimizer_is_not(loops):
    sweep, stages = (stepscope.load(loops / name).report() for name in ("sweep", "second_stage"))

    assert [(each["run"], each["steps"]) for each in sweep["trainers"]] == [(1, 8), (2, 14)]
    assert stages["trainers"] == []
    assert stages["meter"]["steps"] == 8 + 14


def test_the_scripts_tracker_gets_the_figures_and_the_verdict(loops):
    logged = b"".join(path.read_bytes() for path in (loops / "board").iterdir())
    report = json.loads((loops / "out/report.json").read_text())

    assert b"perf/mfu" in logged
    assert report["verdict"].encode() in logged
    assert report["mfu"] == pytest.approx(1e6 / 1e9 / report["step_time_ms"]["mean"])
    assert not list((loops / "out").glob(".*"))


@pytest.mark.parametrize(
    ("script", "reason"), [("pass", "No Python that stepscope reached"), ("import jax", "of JAX")]
)
def test_with_no_step_it_says_how_far_the_script_got(cli, tmp_path, script, reason):
    (tmp_path / "jax.py").touch()
    (tmp_path / "train.py").write_text(script)
    assert reason in cli("run", "--", "train.py", cwd=tmp_path).stderr


def test_a_launcher_that_replaces_pythonpath_does_not_lose_the_hooks(cli, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(tmp_path / "env")}))
    (packages / "borrowed.pth").write_text("\n".join(filter(None, sys.path)))
    shutil.copy(ROOT / "src/stepscope/launch/startup/stepscope.pth", packages)
    code = "import sys; print('stepscope.launch.hooks' in sys.modules)"
    command = ["env", "PYTHONPATH=.", tmp_path / "env/bin/python", "-c", code]

    assert cli("run", "--", *command, cwd=tmp_path).stdout == "True\n"
    assert subprocess.check_output(command, text=True) == "False\n"


KERAS = """
import time, keras, numpy as np

class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 8
    def __getitem__(self, index):
        time.sleep(0.02)
        return np.ones((4, 3), "float32"), np.ones((4, 1), "float32")

model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(Batches(), validation_data=Batches(), epochs=2, verbose=0)
"""


def test_each_batch_of_keras_is_a_step(cli, tmp_path):
    pytest.importorskip("jax")
    (tmp_path / "train.py").write_text(KERAS)
    environment = os.environ | {"KERAS_BACKEND": "jax", "KERAS_HOME": str(tmp_path)}
    cli("run", "--out=out", "--profiler=none", "--", "train.py", cwd=tmp_path, env=environment)
    report = json.loads((tmp_path / "out/report.json").read_text())

    assert (report["meter"]["steps"], per_step(report, "samples")) == (16, pytest.approx(4))
    assert report["meter"]["input_wait_ms"] >= 15
    assert {pause["name"]: pause["count"] for pause in report["meter"]["pauses"]}["evaluation"] == 2


def test_trls_grpo_is_split_and_its_tokens_are_the_scripts_own(cli, tmp_path):
    jobs = ROOT / "benchmarks/real_loops/jobs.py"
    options = ["--out=out", "--profiler=none", "--stop-after=7"]
    (tmp_path / "train.py").write_text(
        f"import runpy, sys\njobs = runpy.run_path({str(jobs)!r})\n"
        "try: jobs['grpo'](None)\nfinally: print(jobs['json'].dumps(jobs['steps']))"
    )
    environment = one_thread_on_loopback() | {"HF_HUB_OFFLINE": "1"}
    done = cli("run", *options, "--", "train.py", cwd=tmp_path, env=environment)
    own = json.loads(next(line for line in done.stdout.splitlines() if line.startswith("[{")))
    run = stepscope.load(tmp_path / "out")
    report, logged = run.report(), run.sql("SELECT step, tokens, excluded FROM meter").to_dicts()

    assert len(logged) == 7
    assert all(row["tokens"] == own[row["step"]]["tokens"] for row in logged)
    generated = [own[row["step"]]["generated"] for row in logged if not row["excluded"]]
    seconds = len(generated) * report["step_time_ms"]["mean"] / 1000
    assert report["iteration"]["generated_tokens_per_s"] == pytest.approx(sum(generated) / seconds)
    assert set(report["iteration"]["parts_ms"]) == {"rollout", "reward", "update"}


RAY = """
import time, ray

@ray.remote
class Generator:
    def __init__(self):
        import transformers
        sizes = dict(vocab_size=8, n_embd=4, n_layer=1, n_head=1)
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        self.model = transformers.GPT2LMHeadModel(config)
    def generate(self):
        import torch
        time.sleep(0.15)
        self.model.generate(torch.ones(2, 3, dtype=int), min_new_tokens=5, max_new_tokens=5)

@ray.remote
class Trainer:
    def __init__(self):
        import torch
        self.model, self.batch = torch.nn.Linear(4, 4), torch.ones(2, 4)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
    def train(self, _):
        for _ in range(3):
            self.model(self.batch).sum().backward()
            self.optimizer.step()

ray.init(address="127.0.0.1:6399", _node_ip_address="127.0.0.1")
generator, trainer = Generator.remote(), Trainer.remote()
for _ in range(14):
    ray.get(trainer.train.remote(generator.generate.remote()))
"""
CLUSTER = """
import psutil, subprocess, sys
assert [name for name, each in psutil.net_if_stats().items() if each.isup] == ["lo"]
head = "--head --port=6399 --node-ip-address=127.0.0.1 --num-cpus=2 --include-dashboard=false"
ray = [sys.executable, "-m", "ray.scripts.scripts"]
subprocess.run([*ray, "get-auth-token", "--generate"], check=True, capture_output=True)
subprocess.run([*ray, "start", "--object-store-memory=100000000", *head.split()], check=True)
run = [sys.executable, "-m", "stepscope", "run", "--out=out", "--profiler=none", "train.py"]
sys.exit(subprocess.run(run).returncode)
"""


def test_actors_that_generate_and_train_apart_on_a_running_cluster(tmp_path):
    # Ray asks cloud providers' addresses as it starts, so it gets a network with only loopback.
    apart = runpy.run_path(ROOT / "benchmarks/real_loops/check.py")["APART"]
    unshare = apart[: apart.index(sys.executable)]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs a network namespace")
    (tmp_path / "train.py").write_text(RAY)
    (tmp_path / "ray_bootstrap_config.yaml").touch()
    environment = one_thread_on_loopback() | {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0"}
    with TemporaryDirectory() as short:  # the path of a socket has a limit
        options = {"cwd": tmp_path, "env": environment | {"RAY_TMPDIR": short}, "timeout": 300}
        subprocess.run([*apart, "-c", CLUSTER], check=True, **options)
    report = json.loads((tmp_path / "out/report.json").read_text())

    assert per_step(report, "samples") == pytest.approx(6)
    assert report["iteration"]["is_apart"]
    generated = report["iteration"]["generated_tokens_per_s"] * report["step_time_ms"]["mean"]
    assert generated / 1000 == pytest.approx(2 * 5, rel=0.15)  # the last rollout may be unlogged
    assert 140 < report["iteration"]["parts_ms"]["rollout"] < report["step_time_ms"]["mean"]
