"""A Meter that is pickled, forked and read from threads."""

import copy
import cProfile
import multiprocessing
import os
import pickle
import pstats
import re
import shutil
import sys
import threading

import pytest
import torch
from support.fake_clocks import Gpu, Host, Mark

from stepscope import Meter
from stepscope.live.torch_private import compiler
from stepscope.readers import meter_log


@pytest.fixture
def gpu(monkeypatch):
    return Gpu(monkeypatch, Host(monkeypatch))


def train(meter, steps, gpu=None):
    for _ in range(steps):
        with meter.step(tokens=10):
            if gpu:
                gpu.launch(10)
                gpu.drain()


def logged(folder):
    return meter_log.read(folder / "meter_rank_0.jsonl")


@pytest.mark.parametrize("enabled", [True, False])
def test_a_look_at_one_batch_leaves_every_epoch_whole(enabled):
    batches = Meter(enabled=enabled).batches([1, 2, 3])
    assert next(batches) == 1
    assert [list(batches) for _ in range(3)] == [[1, 2, 3]] * 3


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_loader_draws_its_random_numbers_when_it_would_without_the_meter(steps_before):
    def drawn(meter):
        train(meter, steps_before)
        torch.manual_seed(0)
        batches = iter(meter.batches(torch.utils.data.DataLoader(range(8), shuffle=True)))
        return torch.rand(4).tolist(), [each.item() for each in batches]

    assert drawn(Meter(flops=False)) == drawn(Meter(enabled=False))


def test_a_thread_that_reads_ahead_from_the_start_leaves_no_wait_open(tmp_path):
    asked, may_go_on = threading.Event(), threading.Event()

    def loader():
        asked.set()
        yield may_go_on.wait()

    meter = Meter(tmp_path, flops=False)
    reader = threading.Thread(target=next, args=(meter.batches(loader()),))
    reader.start()
    asked.wait()
    with meter.step():
        may_go_on.set()
        reader.join()
    assert meter._recorder.position().phase == "between"


class Trainer:
    pickled = 0

    def __init__(self):
        self.meter, self.reports = Meter(log=self.log, log_every=2, flops=False), 0

    def log(self, figures):
        self.reports += 1

    def __getstate__(self):
        Trainer.pickled += 1
        return vars(self)


def test_a_meter_that_logs_to_its_owner_is_pickled_without_going_round_in_circles():
    resumed = pickle.loads(pickle.dumps(Trainer()))
    train(resumed.meter, 4)
    assert (Trainer.pickled, resumed.reports) == (2, 2)


def test_a_checkpoint_resumes_where_its_meter_s_folder_cannot_be_written(tmp_path):
    checkpoint = pickle.dumps(Meter(tmp_path / "logs", flops=False, profile_steps=range(1, 2)))
    shutil.rmtree(tmp_path / "logs")
    (tmp_path / "logs").touch()
    resumed = pickle.loads(checkpoint)
    with pytest.warns(UserWarning, match="cannot write the meter's log"):
        train(resumed, 5)
    assert resumed.summary()["steps"] == 5


@pytest.mark.parametrize("part", ["observer.Observer.__init__", "estimate.Tally.total"])
def test_a_failure_in_counting_flops_costs_only_the_flops(monkeypatch, part):
    monkeypatch.setattr(f"stepscope.live.flops.{part}", lambda _: 1 / 0)
    meter = Meter(log=lambda _: None, log_every=2)
    with pytest.warns(UserWarning, match="part of the meter failed"):
        train(meter, 6)
    assert meter.summary()["timed_steps"] > 0


def test_a_meter_from_a_checkpoint_goes_on_in_its_own_log(tmp_path):
    meter = Meter(tmp_path / "logs", log=lambda figures: None, flops=False)
    train(meter, 5)
    checkpoint = pickle.dumps(meter)
    meter.close()
    with (tmp_path / "mine").open("w"):  # it gets the lowest free descriptor
        resumed = pickle.loads(checkpoint)
        train(resumed, 3)
        resumed.close()
    assert (tmp_path / "mine").read_text() == ""
    log = logged(tmp_path / "logs")
    assert log.steps["step"].to_list() == list(range(8))
    assert [each.start.first_step for each in log.attempts] == [0, 5]


def test_a_copy_that_is_never_used_writes_nothing(tmp_path):
    meter = Meter(tmp_path, flops=False)
    train(meter, 2)
    copy.deepcopy(meter).close()
    meter.close()
    assert len(logged(tmp_path).attempts) == 1


@pytest.mark.parametrize("child_steps", [0, 2])
def test_a_forked_child_logs_only_its_own_steps(tmp_path, child_steps):
    meter = Meter(tmp_path, flops=False)
    train(meter, 3)
    child = multiprocessing.get_context("fork").Process(target=train, args=(meter, child_steps))
    child.start()
    child.join(300)
    meter.close()
    log = logged(tmp_path)
    steps = {each.start.pid: log.steps.filter(attempt=each.index)["step"] for each in log.attempts}
    assert child.exitcode == 0
    assert steps.pop(os.getpid()).to_list() == [0, 1, 2]
    assert [each.to_list() for each in steps.values()] == ([[3, 4]] if child_steps else [])


def test_threads_that_poll_all_the_time_log_each_step_once(tmp_path):
    meter, done, seen = Meter(tmp_path, log=False, flops=False), threading.Event(), []

    def poll():
        while not done.is_set():
            seen.append(meter.summary())

    threads = [threading.Thread(target=poll) for _ in range(2)]
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        while sum(figures["steps"] > 0 for figures in seen[:]) < 200:  # polls among the steps
            assert all(thread.is_alive() for thread in threads)
            train(meter, 100)
    finally:
        done.set()
        sys.setswitchinterval(usual)
    for thread in threads:
        thread.join()
    steps = meter.summary()["steps"]
    meter.close()
    assert logged(tmp_path).steps["step"].to_list() == list(range(steps))


def test_a_signal_handler_may_ask_for_a_summary_while_the_device_is_read(gpu, monkeypatch):
    meter, query = Meter(flops=False, warmup=0), Mark.query

    def interrupted(event):
        with monkeypatch.context() as patch:
            patch.setattr(Mark, "query", query)
            meter.summary()
        return query(event)

    monkeypatch.setattr(Mark, "query", interrupted)
    train(meter, 5, gpu)
    meter.close()
    assert meter.summary()["timed_steps"] == 5


def test_a_capture_with_stacks_leaves_the_script_s_cprofile_running(tmp_path):
    meter = Meter(tmp_path, flops=False, profile_steps=range(1, 3), profile_stacks=True)
    with cProfile.Profile() as profile:
        for _ in range(5):
            train(meter, 1)
    meter.close()
    assert pstats.Stats(profile).get_stats_profile().func_profiles["train"].ncalls == "5"
    assert len(list(tmp_path.glob("*.gz"))) == 1


def test_the_default_line_comes_with_the_log_s_next_write(tmp_path, capsys):
    meter = Meter(tmp_path, flops=False, first_step=100)
    train(meter, 49)
    meter.summary()
    assert capsys.readouterr().err == ""
    train(meter, 2)
    meter.close()
    assert re.fullmatch(r"step 15[01] \| .*/step \| .* tokens/s.*\n", capsys.readouterr().err)


def test_the_log_function_runs_on_the_training_thread(tmp_path):
    threads = []
    meter = Meter(tmp_path, log=lambda _: threads.append(threading.current_thread()), log_every=2)
    train(meter, 4)
    assert threads == [threading.current_thread()] * 2


def test_a_container_s_prerelease_of_torch_counts_as_its_release():
    assert compiler.release("2.10.0a0+b4e4ee81d3.nv25.12") == (2, 10)
