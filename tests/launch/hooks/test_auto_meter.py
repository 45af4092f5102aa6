"""Unchanged scripts. Importing torch is slow, so one process forks once for each loop."""

import gzip
import json
import re
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import pytest
from support.runs import one_thread_on_loopback

import stepscope

TICK = """
import os, time

def tick():
    time.sleep(0.005)
    with open(f"ticks-{os.environ['PMIX_RANK']}", "a") as file:
        print(time.time_ns(), file=file)
    time.sleep(0.005)
"""
SCRIPT = """
import gc, multiprocessing, sys
gc.disable()  # for speed
os.environ["OMP_NUM_THREADS"] = "1"
import torch, torch._dynamo
from torch.utils.data import DataLoader

class Rows(torch.utils.data.Dataset):
    def __init__(self, count, delay=0):
        self.count, self.delay = count, delay
    def __len__(self):
        return self.count
    def __getitem__(self, index):
        time.sleep(self.delay)
        return torch.full((4,), index / 10) @ torch.eye(4)

def parts():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)

def loop(model, update, loader):
    for batch in loader:
        model(batch).square().mean().backward()
        update()
        model.zero_grad()

def plain(steps=8):
    model, optimizer = parts()
    loop(model, optimizer.step, DataLoader(Rows(2 * steps, 0.01), batch_size=2))

def ends_in_window():
    plain(6)

def ends_at_window():
    plain(4)

def workers():
    model, optimizer = parts()
    loop(model, optimizer.step, DataLoader(Rows(16), batch_size=2, num_workers=1))

def loader_on_a_thread():
    import queue, threading
    model, optimizer = parts()
    ready = queue.Queue(1)
    def fill():
        for batch in DataLoader(Rows(16, 0.05), batch_size=2):
            ready.put(batch)
    threading.Thread(target=fill).start()
    loop(model, optimizer.step, (ready.get() for _ in range(8)))

def paused_by_hand():
    import stepscope
    model, optimizer = parts()
    def update():
        with stepscope.paused("chore"):
            optimizer.zero_grad(set_to_none=False)
        optimizer.step()
    loop(model, update, DataLoader(Rows(16), batch_size=2))

def accumulation():
    model, optimizer = parts()
    for index, batch in enumerate(DataLoader(Rows(48), batch_size=2), start=1):
        model(batch).sum().backward()
        if index % 3 == 0:
            optimizer.step()

def two_optimizers():
    model, first = parts()
    second = torch.optim.AdamW(model.parameters())
    loop(model, lambda: (first.step(), second.step()), DataLoader(Rows(16), batch_size=2))

def wrapped_optimizer():
    class Twice(torch.optim.SGD):
        def step(self):
            inner.step()
            inner.step()
    model, inner = parts()
    loop(model, Twice(model.parameters()).step, DataLoader(Rows(16), batch_size=2))

def optimizers_in_backward():
    model, _ = parts()
    for parameter in model.parameters():
        optimizer = torch.optim.SGD([parameter], lr=0.1)
        parameter.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step())
    loop(model, lambda: None, DataLoader(Rows(16), batch_size=2))

def skipped_steps():
    model, optimizer = parts()
    scaler = torch.amp.GradScaler("cpu")
    for index, batch in enumerate(DataLoader(Rows(16), batch_size=2)):
        scaler.scale(model(batch).sum() * (float("inf") if index % 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 2**12

def compiled_optimizer():
    model, optimizer = parts()
    update = torch.compile(lambda: optimizer.step(), backend="eager")
    loop(model, update, DataLoader(Rows(16), batch_size=2))

def compiled_later_without_loader():
    model, optimizer = parts()
    loop(model, optimizer.step, [torch.ones(2, 4)])
    loop(model, torch.compile(lambda: optimizer.step(), backend="eager"), [torch.ones(2, 4)] * 7)

def evaluation():
    model, optimizer = parts()
    for epoch in range(4):
        model.train()
        loop(model, optimizer.step, DataLoader(Rows(4), batch_size=2))
        model.eval()
        for batch in DataLoader(Rows(5, 0.02), batch_size=5):
            model(batch)

def evaluation_on_the_training_set():
    model, optimizer = parts()
    loader = DataLoader(Rows(4), batch_size=2)
    for epoch in range(4):
        loop(model, optimizer.step, loader)
        with torch.no_grad():
            for batch in loader:
                model(batch)

def no_loader():
    model, optimizer = parts()
    loop(model, optimizer.step, [torch.ones(2, 4)] * 8)

def own_eval_method():
    class Model(torch.nn.Linear):
        def eval(self):
            return self.train(False)
    model = Model(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(4):
        loop(model.train(), optimizer.step, DataLoader(Rows(4), batch_size=2))
        model.eval()
        for batch in DataLoader(Rows(5), batch_size=5):
            model(batch)

def gan(maker_every=1):
    (maker, for_maker), (critic, for_critic) = parts(), parts()
    for index, real in enumerate(DataLoader(Rows(16), batch_size=2)):
        tick()
        (critic(maker(real).detach()) - critic(real)).sum().backward()
        for_critic.step()
        if index % maker_every == 0:
            critic(maker(real)).sum().backward()
            for_maker.step()

def wasserstein_gan():
    gan(maker_every=3)

def reinforce(prompts, updates, rollout_s, mode=torch.no_grad):
    (policy, optimizer), (server, _) = parts(), parts()
    for prompt, count in zip(prompts, updates):
        with mode():
            answers = server.eval()(prompt)
            time.sleep(rollout_s())
        tick()
        loop(policy, optimizer.step, [answers.clone()] * count)
        server.load_state_dict(policy.state_dict())

def rl():
    rollouts = iter([0, 0.5] + [0] * 7)  # the second is the one that must stand out
    reinforce(torch.ones(9, 2, 4), [4] * 9, lambda: next(rollouts))

def rl_with_loader_and_early_stops():
    reinforce(DataLoader(Rows(18), batch_size=2), [3, 3, 3, 1, 3, 2, 3, 3, 3], lambda: 0)

def stepped_for_each_group():
    model, optimizer = parts()
    loop(model, lambda: (optimizer.step(), optimizer.step()), [torch.ones(2, 4)] * 9)

def evaluation_without_loader():
    model, optimizer = parts()
    for _ in range(2):
        with torch.no_grad():
            model.eval()(torch.ones(4))
            time.sleep(0.1)
        loop(model.train(), optimizer.step, [torch.ones(2, 4)] * 4)

def halved(x):
    with torch.no_grad():
        return x / 2

def scripted_no_grad():
    model, optimizer = parts()
    loop(model, optimizer.step, [torch.jit.script(halved)(torch.ones(2, 4))] * 8)

def checkpoints():
    from torch.distributed.checkpoint import save, state_dict
    model, optimizer = parts()
    state_dict.get_state_dict(model, optimizer)  # which steps the optimizer, to make its state
    for part in range(2):
        loop(model, optimizer.step, DataLoader(Rows(8), batch_size=2))
        save(model.state_dict(), checkpoint_id=f"saved-{part}", no_dist=True)

def optimizer_in_a_chore():
    class Fitted:
        def __reduce__(self):  # stands for an evaluation that fits a probe
            probe, optimizer = parts()
            loop(probe, optimizer.step, [torch.ones(2, 4)] * 4)
            return int, ()
    model, optimizer = parts()
    for part in range(2):
        loop(model, optimizer.step, DataLoader(Rows(8), batch_size=2))
        torch.save(Fitted(), "fitted.pt")

def own_meter():
    import stepscope
    model, optimizer = parts()
    batches = iter(DataLoader(Rows(32), batch_size=2))
    meter = stepscope.Meter(log=False)
    for _ in range(8):
        with meter.step(samples=7):
            loop(model, optimizer.step, [next(batches), next(batches)])

def as_rank(rank, name):
    os.environ["PMIX_RANK"] = str(rank)
    globals()[name]()

for rank, name in enumerate(sys.argv[1:]):
    child = multiprocessing.get_context("fork").Process(target=as_rank, args=(rank, name))
    child.start()
    child.join()
    assert child.exitcode == 0, name
gc.freeze()
"""
SAMPLES_A_STEP = {
    "plain": 2,
    "workers": 2,
    "loader_on_a_thread": 2,
    "paused_by_hand": 2,
    "accumulation": 6,
    "two_optimizers": 2,
    "wrapped_optimizer": 2,
    "optimizers_in_backward": 2,
    "skipped_steps": 2,
    "compiled_optimizer": 2,
    "compiled_later_without_loader": 2,
    "evaluation": 2,
    "evaluation_on_the_training_set": 2,
    "no_loader": 2,
    "own_eval_method": 2,
    "gan": 2,
    "wasserstein_gan": 2,
    "evaluation_without_loader": 2,
    "scripted_no_grad": 2,
    "checkpoints": 2,
    "optimizer_in_a_chore": 2,
    "own_meter": 7,
}
WITHOUT_LOADER = [
    "loader_on_a_thread",
    "compiled_later_without_loader",
    "no_loader",
    "evaluation_without_loader",
    "scripted_no_grad",
]
ITERATIONS = ["rl", "rl_with_loader_and_early_stops", "stepped_for_each_group"]
LOOPS = [*SAMPLES_A_STEP, *ITERATIONS, "ends_in_window", "ends_at_window"]
CAPTURED = ["plain", "loader_on_a_thread", "own_meter", "ends_in_window", "ends_at_window"]


@pytest.fixture(scope="module")
def out(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loops")
    (folder / "train.py").write_text(TICK + SCRIPT)
    ranks = ",".join(str(LOOPS.index(name)) for name in CAPTURED)
    options = ["--out=out", "--steps=4:7", "--ranks", ranks, "--no-report"]
    cli("run", *options, "--", "train.py", *LOOPS, cwd=folder)
    return folder / "out"


def log_lines(out, name, kind):
    text = (out / f"meter_rank_{LOOPS.index(name)}.jsonl").read_text()
    lines = list(map(json.loads, text.splitlines()))
    attempt = [line["attempt"] for line in lines if line["kind"] == "start"][-1]
    return [line for line in lines if (line["kind"], line["attempt"]) == (kind, attempt)]


def column(out, name, key):
    """Time decides where a line ends, and a line leaves out a column that has only nulls."""
    lines = [line | line.get("amounts", {}) for line in log_lines(out, name, "steps")]
    return [value for line in lines for value in line.get(key, [None] * len(line["time_ns"]))]


def ticks_in_each_step(out, name):
    """How many of the moments that the script noted lie in each step, by its start and time."""
    ticks = list(map(int, (out.parent / f"ticks-{LOOPS.index(name)}").read_text().split()))
    paused = Counter()
    for pause in log_lines(out, name, "pause"):
        paused[pause["step"]] += pause["time_ns"]
    first = log_lines(out, name, "steps")[0]["first"]
    steps = zip(column(out, name, "start_ns"), column(out, name, "time_ns"), strict=True)
    return [
        sum(start + paused[number] <= tick < start + paused[number] + time for tick in ticks)
        for number, (start, time) in enumerate(steps, first)
    ]


def traced_steps(out, name):
    (trace,) = out.glob(f"*_rank_{LOOPS.index(name)}.pt.trace.json.gz")
    (rank,) = stepscope.load(trace).report()["ranks"]
    return rank["steps"]


def marked_steps(out, name):
    """From the file, because a last step is timed only if no process held up its neighbours."""
    (trace,) = out.glob(f"*_rank_{LOOPS.index(name)}.pt.trace.json.gz")
    return sorted(
        map(int, re.findall(rb'"stepscope.step#(\d+)"', gzip.decompress(trace.read_bytes())))
    )


@pytest.mark.parametrize(("name", "samples"), SAMPLES_A_STEP.items())
def test_each_kind_of_loop_has_its_eight_steps_metered_once(out, name, samples):
    assert len(log_lines(out, name, "start")) == 1
    assert len(column(out, name, "time_ns")) == 8
    counts = column(out, name, "samples")
    if name in WITHOUT_LOADER:  # the model is found at the first update
        counts = [samples, *filter(None, counts)]
    assert counts == [samples] * 8


@pytest.mark.parametrize("name", ITERATIONS)
def test_the_updates_of_an_iteration_are_one_step(out, name):
    """The first iteration is the one that it learns from."""
    assert log_lines(out, name, "steps")[0]["first"] == 1
    assert len(column(out, name, "time_ns")) == 8
    if name.startswith("rl"):
        assert ticks_in_each_step(out, name) == [0] + [1] * 7


def test_both_networks_of_a_gan_count_in_every_step(out):
    matmul = 2 * 2 * 4 * 4
    assert ticks_in_each_step(out, "gan") == [1] * 8
    assert column(out, "gan", "model_flops")[1:] == [(5 + 5) * matmul] * 7
    assert log_lines(out, "gan", "warning") == []


def test_a_network_that_trains_now_and_then_counts_in_those_steps_only(out):
    """Its update falls in the next step. Step 7 is the first such step that is watched."""
    matmul = 2 * 2 * 4 * 4
    flops = column(out, "wasserstein_gan", "model_flops")
    assert [flops[step] for step in (2, 3, 5, 6, 7)] == [5 * matmul] * 4 + [10 * matmul]
    assert flops[4] in (None, 10 * matmul)
    assert log_lines(out, "wasserstein_gan", "warning") == []


def test_saving_a_distributed_checkpoint_is_a_pause(out):
    assert [pause["name"] for pause in log_lines(out, "checkpoints", "pause")] == ["checkpoint"] * 2


def test_the_wait_for_the_loader_is_input_in_the_log_and_in_the_trace(out):
    assert min(column(out, "plain", "input_ns")) >= 20e6
    assert min(step["breakdown_ms"]["input"] for step in traced_steps(out, "plain")) >= 20


@pytest.mark.parametrize("name", ["plain", "compiled_optimizer"])
def test_the_models_flops_are_counted_and_not_the_datasets(out, name):
    if name != "plain" and version("torch").startswith("2.9."):
        pytest.skip("compiled models are not watched")
    forward = 2 * 2 * 4 * 4
    assert column(out, name, "model_flops")[-1] == 2 * forward  # the input needs no gradient


def test_evaluation_is_a_pause_between_steps(out):
    pauses = log_lines(out, "evaluation", "pause")
    assert [pause["name"] for pause in pauses] == ["evaluation"] * 4
    assert min(pause["time_ns"] for pause in pauses) >= 100e6
    assert "failed" not in column(out, "evaluation", "excluded")


@pytest.mark.parametrize("name", ["plain", "own_meter"])
def test_the_window_is_captured(out, name):
    assert marked_steps(out, name) == [4, 5, 6]


def test_what_follows_the_last_step_is_not_traced_as_a_step(out):
    assert marked_steps(out, "ends_in_window") == [4, 5]


def test_only_chosen_ranks_that_reach_the_window_leave_a_trace(out):
    names = {path.name for path in out.iterdir() if not path.name.startswith("meter_")}
    traces = {f"steps_4-6_rank_{LOOPS.index(name)}.pt.trace.json.gz" for name in CAPTURED[:4]}
    assert names == {"run.json", *traces}


TRAINERS = """
import gc
gc.disable()  # for speed
import multiprocessing, sys, accelerate, deepspeed, lightning, torch, transformers
from transformers import Trainer, TrainingArguments

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(8, 4), torch.nn.Linear(4, 8)
    def eval(self):  # as the models of transformers have it
        return self.train(False)
    def forward(self, input_ids):
        tick() if self.training else time.sleep(0.05)
        return {"loss": self.head(self.embed(input_ids)).square().mean()}

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
    def training_step(self, batch):
        return self.net(**batch)["loss"]
    def validation_step(self, batch):
        self.net(**batch)
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

rows = [{"input_ids": torch.arange(5)}] * 16

def with_lightning():
    loaders = [torch.utils.data.DataLoader(rows, batch_size=size) for size in (2, 16)]
    lightning.Trainer(
        max_epochs=2, accumulate_grad_batches=2, accelerator="cpu", logger=False,
        enable_checkpointing=False, enable_progress_bar=False,
    ).fit(Module(), *loaders)

def with_transformers():
    arguments = TrainingArguments(
        "hf", num_train_epochs=2, per_device_train_batch_size=2, gradient_accumulation_steps=2,
        eval_strategy="epoch", save_strategy="epoch", report_to=[], use_cpu=True, disable_tqdm=True,
    )
    Trainer(Net(), arguments, train_dataset=rows, eval_dataset=rows).train()

def with_accelerate():
    accelerator, net = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), Net()
    loaders = [torch.utils.data.DataLoader(rows, batch_size=size) for size in (2, 16)]
    optimizer = torch.optim.AdamW(net.parameters())
    net, optimizer, *loaders = accelerator.prepare(net, optimizer, *loaders)
    for epoch in range(2):
        for batch in loaders[0]:
            with accelerator.accumulate(net.train()):
                accelerator.backward(net(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
        net.eval()
        for batch in loaders[1]:
            net(**batch)

def with_deepspeed():
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # a minute of C++
    os.environ["LOCAL_RANK"] = "0"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    net = Net()
    optimizer = torch.optim.AdamW([{"params": part.parameters()} for part in net.children()])
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}
    config |= {"zero_optimization": {"stage": 2, "reduce_bucket_size": 1000}}
    engine, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=config)
    for epoch in range(2):
        engine.train()
        for batch in torch.utils.data.DataLoader(rows, batch_size=2):
            engine.backward(engine(**batch)["loss"])
            engine.step()
        engine.eval()
        for batch in torch.utils.data.DataLoader(rows, batch_size=16):
            engine(**batch)

def as_rank(rank, train):
    os.environ["PMIX_RANK"] = str(rank)  # names the log, and neither trainer reads it
    train()

for rank, train in enumerate([with_deepspeed, with_lightning, with_transformers, with_accelerate]):
    child = multiprocessing.get_context("fork").Process(target=as_rank, args=(rank, train))
    child.start()
    child.join()
    assert child.exitcode == 0
gc.freeze()
"""


@pytest.fixture(scope="module")
def trainers_out(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    (folder / "train.py").write_text(TICK + TRAINERS)
    environment = one_thread_on_loopback() | {"HF_HUB_OFFLINE": "1"}
    options = ["--out=out", "--steps=5:7", "--no-report"]
    cli("run", *options, "--", "train.py", cwd=folder, env=environment)
    return Path(folder, "out")


@pytest.mark.parametrize(
    "name", LOOPS[:4], ids=["deepspeed", "lightning", "transformers", "accelerate"]
)
def test_trainers_run_unchanged(trainers_out, name):
    assert column(trainers_out, name, "tokens") == [2 * 2 * 5] * 8
    assert marked_steps(trainers_out, name) == [5, 6]
    assert ticks_in_each_step(trainers_out, name) == [2] * 8
    pauses = log_lines(trainers_out, name, "pause")
    assert sum(pause["time_ns"] for pause in pauses if pause["name"] == "evaluation") >= 100e6
    assert not log_lines(trainers_out, name, "warning")


def test_a_trainers_checkpoints_are_pauses(trainers_out):
    names = [pause["name"] for pause in log_lines(trainers_out, LOOPS[2], "pause")]
    assert names == ["evaluation", "checkpoint"] * 2


def test_a_wait_for_a_thread_that_loads_is_input(out):
    """Two batches wait after each of the meter's stalls, and the third takes 100 ms."""
    waits, times = (column(out, "loader_on_a_thread", key) for key in ("input_ns", "time_ns"))
    assert max((wait or 0) / time for wait, time in zip(waits, times, strict=True)) > 1 / 2


def test_a_script_can_pause_a_meter_that_it_does_not_hold(out):
    assert [line["name"] for line in log_lines(out, "paused_by_hand", "pause")] == ["chore"] * 8


def test_the_loaders_workers_are_logged(out):
    (start,) = (line for line in log_lines(out, "workers", "event") if line["name"] == "loader")
    assert start["details"] == {"workers": 1, "persistent": False}
