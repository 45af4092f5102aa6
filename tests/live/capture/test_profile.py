import asyncio
import gc
import inspect
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import pytest
import torch
from support.captures import document, file_names, names_in, run_examples, run_script
from torch import nn

import stepscope
from stepscope import StepscopeError, UsageError
from stepscope.live import ranks
from stepscope.live.capture import trace_files
from stepscope.live.capture.torch_recording import TorchRecording

END = ".pt.trace.json.gz"


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for pair in ranks._LAUNCHER_VARIABLES:
        for variable in pair:
            monkeypatch.delenv(variable, raising=False)


def work(x=1.0, *, scale=2):
    """Doubles."""
    return (torch.tensor(x) * scale).item()


def written(folder):
    trace_files.wait_for_writers()
    return [name.removesuffix(END) for name in file_names(folder)]


def test_chosen_calls_are_traced_and_become_steps(tmp_path):
    traced = stepscope.profile(tmp_path, start=1, stop=6, every=2, rank=3)(work)
    assert [traced(float(n)) for n in range(8)] == [2.0 * n for n in range(8)]
    assert written(tmp_path) == [f"work_call{n}_rank_3" for n in (1, 3, 5)]
    first = tmp_path / f"work_call1_rank_3{END}"
    assert names_in(first, "user_annotation") == ["stepscope.call:work#1"]
    assert "aten::mul" in names_in(first, "cpu_op")
    assert any(name.endswith(": work") for name in names_in(first, "python_function"))
    (rank,) = stepscope.load(tmp_path).report()["ranks"]
    assert (rank["rank"], [step["step"] for step in rank["steps"]]) == (3, [1, 3, 5])


def test_options_choose_what_is_recorded(tmp_path):
    stepscope.profile(tmp_path, stacks=False, shapes=True, memory=True, wait=True)(work)()
    (path,) = tmp_path.iterdir()
    assert not names_in(path, "python_function")
    assert "[memory]" in names_in(path, "cpu_instant_event")
    assert any("Input Dims" in e.get("args", {}) for e in document(path)["traceEvents"])


def test_signature_and_exception_are_kept_and_the_trace_is_written(tmp_path):
    traced = stepscope.profile(tmp_path, rank=0)(work)
    assert (inspect.signature(traced), traced.__doc__) == (inspect.signature(work), "Doubles.")
    with pytest.raises(TypeError, match="unsupported operand"):
        traced(scale=None)
    assert traced() == 2
    assert written(tmp_path) == ["work_call0_rank_0", "work_call1_rank_0"]


def test_a_block_counts_its_runs_across_objects(tmp_path):
    for _ in range(3):
        with stepscope.profile(tmp_path, name="load/all", start=2, rank=0):
            work()
    assert written(tmp_path) == ["load_all_call2_rank_0"]


def test_unnamed_blocks_are_told_apart_by_line(tmp_path):
    def step():
        with stepscope.profile(tmp_path, rank=0):
            work()
        with stepscope.profile(tmp_path, rank=0):
            work()

    step()
    line = step.__code__.co_firstlineno
    assert set(written(tmp_path)) == {f"step_line{line + n}_call0_rank_0" for n in (1, 3)}


def test_disabled_does_nothing(tmp_path):
    off = stepscope.profile(tmp_path / "none", enabled=False)
    with off:
        assert off(work) is work
    assert not file_names(tmp_path)


def test_a_coroutine_is_traced_across_its_awaits(tmp_path):
    @stepscope.profile(tmp_path, rank=0, wait=True)
    async def update():
        await asyncio.sleep(0)
        return work()

    async def both():
        return await asyncio.gather(update(), update())

    assert inspect.iscoroutinefunction(update)
    assert asyncio.run(both()) == [2, 2]
    assert written(tmp_path) == ["update_call0_rank_0"]
    assert "aten::mul" in names_in(tmp_path / f"update_call0_rank_0{END}", "cpu_op")


def test_a_worker_thread_is_traced_and_an_overlapping_call_is_reported(tmp_path):
    inside, leave = threading.Event(), threading.Event()

    @stepscope.profile(tmp_path, rank=0)
    def update(hold):
        if hold:
            inside.set()
            leave.wait(60)
        return work()

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(update, True)
        assert inside.wait(60)
        with pytest.warns(RuntimeWarning, match="overlap"):
            assert update(False) == 2
        leave.set()
        assert first.result() == 2
    assert written(tmp_path) == ["update_call0_rank_0"]
    assert "aten::mul" in names_in(tmp_path / f"update_call0_rank_0{END}", "cpu_op")


def test_recursion_stays_in_the_outer_trace(tmp_path):
    @stepscope.profile(tmp_path, rank=0)
    def count(n):
        return n and 1 + count(n - 1)

    assert count(3) == 3
    assert written(tmp_path) == ["count_call0_rank_0"]


def test_a_class_survives_cloudpickle_and_finds_its_rank_at_call_time(tmp_path, monkeypatch):
    class Actor:
        @stepscope.profile(tmp_path, ranks=[5])
        def update(self):
            with stepscope.region("copy"):
                return work()

    sent = pickle.loads(cloudpickle.dumps(Actor))()
    monkeypatch.setenv("RANK", "4")
    assert sent.update() == 2
    monkeypatch.setenv("RANK", "5")
    monkeypatch.setenv("WORLD_SIZE", "8")
    sent.update()
    assert written(tmp_path) == ["update_call1_rank_5"]
    info = document(tmp_path / f"update_call1_rank_5{END}")["distributedInfo"]
    assert info == {"rank": 5, "world_size": 8}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (None, None)),
        ({"RANK": "-1"}, (None, None)),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, (1, 2)),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "RANK": "9", "WORLD_SIZE": "16"}, (9, 16)),
        ({"SLURM_PROCID": "0", "OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"}, (3, 4)),
    ],
)
def test_the_innermost_launcher_gives_the_rank(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (ranks.current_rank(), ranks.world_size()) == expected


def test_an_earlier_run_is_never_replaced(tmp_path):
    (tmp_path / f"work_call0_rank_0{END}").write_text("earlier")
    (tmp_path / f".work_call0_rank_0_run2{END}.partial").write_text("being written")
    stepscope.profile(tmp_path, rank=0, wait=True)(work)()
    assert (tmp_path / f"work_call0_rank_0{END}").read_text() == "earlier"
    assert document(tmp_path / f"work_call0_rank_0_run3{END}")["traceEvents"]


@pytest.mark.parametrize("start", [0, 1000])
def test_an_unwritable_folder_raises_before_the_work(tmp_path, start):
    (tmp_path / "file").touch()
    done = []
    with pytest.raises(UsageError, match="cannot write traces"):
        stepscope.profile(tmp_path / "file" / "traces", start=start)(done.append)(1)
    assert not done


def test_a_trace_that_cannot_be_stored_is_kept(tmp_path):
    plain = tmp_path / "plain.json"
    plain.write_text("{}")
    (tmp_path / "file").touch()
    with pytest.raises(StepscopeError, match=r"kept in .*plain\.json"):
        trace_files.store(plain, tmp_path / "file", "x", wait=True)
    assert plain.read_text() == "{}"


@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.filterwarnings("ignore:.*[Pp]rofiler")
def test_starting_inside_another_profiler_raises_and_spares_it(tmp_path, warmup):
    traced = stepscope.profile(tmp_path, rank=0)(work)
    schedule = torch.profiler.schedule(wait=0, warmup=warmup, active=2)
    with torch.profiler.profile(schedule=schedule) as outer:
        with pytest.raises(UsageError, match="another profiler"):
            traced()
        outer.step()
        work()
    assert "aten::mul" in [event.name for event in outer.events()]
    traced()
    assert written(tmp_path) == ["work_call1_rank_0"]


def test_a_profiler_started_inside_raises_instead_of_crashing(tmp_path):
    script = """
import pytest, stepscope, torch
for schedule in (None, torch.profiler.schedule(wait=0, warmup=1, active=1)):
    with pytest.raises(stepscope.UsageError, match="another profiler ended"):
        with stepscope.profile("out"), torch.profiler.profile(schedule=schedule):
            torch.ones(2)
with stepscope.profile("out", name="after", rank=0):
    torch.ones(2)
"""
    run_script(tmp_path, script)
    assert written(tmp_path / "out") == ["after_call0_rank_0"]


def test_files_are_complete_at_exit_and_processes_without_rank_do_not_collide(tmp_path):
    script = """
import atexit, multiprocessing, time, stepscope, torch, torch._inductor.config
from stepscope.live.capture import trace_files

store = trace_files.move
trace_files.move = lambda *arguments: (time.sleep(0.5), store(*arguments))

@stepscope.profile("out")
def update():
    torch.ones(2)

children = [multiprocessing.get_context("fork").Process(target=update) for _ in range(2)]
[child.start() for child in children]
[child.join() for child in children]
update()
atexit.register(update)
"""
    run_script(tmp_path, script)
    paths = list((tmp_path / "out").iterdir())
    assert len(paths) == 4
    assert len({path.name.partition("_rank_")[2] for path in paths}) == 3
    assert all("aten::ones" in names_in(path, "cpu_op") for path in paths)


@pytest.mark.parametrize(
    "options", [{"start": -1}, {"every": 0}, {"start": 2, "stop": 2}, {"ranks": 0}, {"ranks": "0"}]
)
def test_bad_options_raise(options):
    with pytest.raises(UsageError):
        stepscope.profile("traces", **options)


def test_a_missing_call_and_a_generator_raise():
    with pytest.raises(UsageError, match="takes a folder"):
        stepscope.profile(work)
    with pytest.raises(UsageError, match="generator"):
        stepscope.profile("traces")(lambda: (yield))


def test_ranges_of_a_capture_may_cross(tmp_path):
    capture = TorchRecording(tmp_path)
    capture.warm_up()
    capture.start()
    first, second = capture.open_range("first"), capture.open_range("second")
    capture.close_range(first)
    capture.close_range(second)
    trace_files.store(capture.stop(), tmp_path, "x", wait=True)
    assert names_in(tmp_path / f"x{END}", "user_annotation") == ["first", "second"]


def test_a_small_function_has_under_a_tenth_of_its_steps_trace(tmp_path):
    model = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(16, 2, 32), 4, enable_nested_tensor=False
    )
    optimizer = torch.optim.AdamW(model.parameters())
    copies = [torch.empty_like(p) for p in model.parameters()]
    weights = [p.detach() for p in model.parameters()]

    def update_weights():
        for copy, weight in zip(copies, weights, strict=True):
            copy.copy_(weight)

    def step():
        model(torch.randn(4, 2, 16)).sum().backward()
        optimizer.step()
        update_weights()

    step()
    for function in (step, update_weights):
        stepscope.profile(tmp_path, rank=0, wait=True)(function)()
    whole, small = (path.stat().st_size for path in sorted(tmp_path.iterdir()))
    assert small < whole / 10


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("meter.md", "Trace one function")
    stems = [name.partition("_rank_")[0] for name in written(tmp_path / "traces")]
    assert stems == ["load_call0", "update_weights_call1", "update_weights_call2"]


@pytest.mark.parametrize("end", ["stop", "abandon"])
def test_a_recording_leaves_its_events_to_no_later_collection(tmp_path, request, end):
    request.addfinalizer(gc.enable)
    gc.disable()
    recording = TorchRecording(tmp_path)
    recording.warm_up()
    recording.start()
    work()
    session = weakref.ref(recording._profiler.profiler)
    if trace := getattr(recording, end)():
        trace.unlink()
    assert session() is None
