"""Advice fits the job, one cause is one finding, and the verdict claims only what is known."""

import pytest
from support.kernels import ADD, BF16_GEMM
from support.written import ALL_REDUCE, Written, finding, kinds, synchronous_job

import stepscope

UPLOAD = "Memcpy HtoD (Pinned -> Device)"


def launch_bound(kernel=BF16_GEMM):
    trace = Written().steps(0, 20)
    for index in range(200):
        trace.kernel(index / 10, index / 10, 0.01, kernel)
    return trace


def test_a_compiled_model_gets_graphs_and_is_not_one_slow_call(tmp_path):
    eager = finding(launch_bound().load(tmp_path).report(), "host")
    assert "model = torch.compile(" in eager["fix"]
    compiled = launch_bound().operator("Torch-Compiled Region: 0/0", 0, 20)
    fix = finding(compiled.load(tmp_path).report(), "host")["fix"]
    assert "reduce-overhead" in fix and "torch.compile(" not in fix
    slow = Written().steps(0, 20).operator("CompiledFunction", 0, 19).kernel(18, 18, 2)
    assert "Single calls" not in finding(slow.load(tmp_path).report(), "host")["fix"]


@pytest.mark.parametrize(
    ("kernel", "place", "words"),
    [
        (ADD, "train.py(3): total", "whole tensors"),
        (BF16_GEMM, "transformers/generation/utils.py(9): generate", "cache_implementation"),
        (BF16_GEMM, "torch/distributed/fsdp/_runtime_utils.py(9): _unshard", "compile(model) or"),
    ],
    ids=["no model", "generate", "FSDP"],
)
def test_cuda_graphs_are_advised_only_where_they_can_work(tmp_path, kernel, place, words):
    trace = launch_bound(kernel).add("python_function", place, 0, 20)
    assert words in finding(trace.load(tmp_path).report(), "host")["fix"]


@pytest.mark.parametrize(
    ("hidden", "exposed", "words"),
    [(0, 25, "async_op"), (25, 25, "beside compute already"), (0, 75, "too little compute")],
)
def test_overlap_is_advised_only_where_it_is_missing_and_possible(tmp_path, hidden, exposed, words):
    trace = Written().steps(0, 100).kernel(0, 0, 100 - exposed)
    trace.kernel(
        1, 100 - exposed - hidden, hidden + exposed, ALL_REDUCE, stream=20 if hidden else 7
    )
    if hidden:
        trace.kernel(0.5, 100 - exposed - hidden - 1, 1, stream=20)
    trace.call("cudaDeviceSynchronize", 2, 98)
    report = trace.load(tmp_path).report()
    assert words in finding(report, "communication")["fix"]


@pytest.mark.parametrize(
    ("sign", "words"),
    [
        ("FSDP::post_backward_reduce", "set_requires_gradient_sync"),
        ("FullyShardedDataParallel._post_backward_hook", "no_sync()"),
        ("deepspeed/runtime/zero/stage3.py(9): reduce", "overlap_comm"),
    ],
)
def test_each_way_of_sharding_gets_its_own_options(tmp_path, sign, words):
    trace = Written().steps(0, 100).kernel(0, 0, 25, ALL_REDUCE).kernel(1, 25, 75)
    trace.range(sign, 0, 1).range("backward", 1, 1).call("cudaDeviceSynchronize", 2, 98)
    assert words in finding(trace.load(tmp_path).report(), "communication")["fix"]


def test_with_one_rank_of_many_the_network_is_not_blamed(tmp_path):
    trace = Written(0, 8).steps(0, 100).kernel(0, 0, 70, ALL_REDUCE).kernel(1, 70, 30)
    trace.call("cudaDeviceSynchronize", 2, 98)
    report = trace.load(tmp_path).report()
    assert "70% of it goes to the network or late ranks" in report["verdict"]
    assert finding(report, "communication")["fix"].startswith("Trace all ranks")


def test_a_saving_far_below_the_lost_time_is_explained(tmp_path):
    trace = Written().steps(0, 100).kernel(0, 0, 95, ALL_REDUCE).kernel(85, 95, 5)
    trace.call("cudaDeviceSynchronize", 85, 15)
    found = finding(trace.load(tmp_path).report(), "communication")
    assert found["saving_range_ms"] == pytest.approx([2, 9], abs=0.2)
    assert "something else would then set the pace" in found["evidence"]


@pytest.mark.parametrize("with_ddp", [False, True])
def test_ddps_options_need_ddp(tmp_path, with_ddp):
    trace = Written().steps(0, 100).kernel(0, 0, 25, ALL_REDUCE).kernel(1, 25, 75)
    trace.call("cudaDeviceSynchronize", 2, 98)
    trace.range("DistributedDataParallel.forward" if with_ddp else "forward", 0, 1)
    fix = finding(trace.load(tmp_path).report(), "communication")["fix"]
    assert ("no_sync" in fix) == ("bucket_cap_mb" in fix) == with_ddp


@pytest.mark.parametrize(
    ("frame", "words"),
    [
        ("train.py(9): save_checkpoint", "async_save"),
        ("wandb/sdk/wandb_run.py(9): log", "Log less often"),
        ("torchvision/transforms/functional.py(9): resize", "num_workers"),
        ("transformers/models/bert/modeling_bert.py(9): forward", "Move that work"),
    ],
)
def test_host_work_gets_the_advice_of_its_kind(tmp_path, frame, words):
    trace = Written().steps(0, 100).add("python_function", frame, 1, 70).kernel(80, 80, 20)
    assert words in finding(trace.load(tmp_path).report(), "host")["fix"]


@pytest.mark.parametrize(
    ("function", "words"), [("get_batch", "num_workers"), ("poll", "Move that")]
)
def test_on_a_cpu_one_long_call_is_not_a_matter_for_the_compiler(tmp_path, function, words):
    trace = Written().steps(0, 100).add("python_function", f"train.py(3): {function}", 0, 60)
    report = trace.operator("aten::mm", 60, 40).load(tmp_path).report()
    assert words in finding(report, "host")["fix"]


@pytest.mark.parametrize(
    ("operator", "fix"),
    [("aten::add_", "quicker_optimizer"), ("aten::_fused_adam_", "lighter_optimizer")],
)
def test_an_optimizers_time_is_not_sent_to_the_loader(tmp_path, operator, fix):
    trace = Written().steps(0, 100).add("python_function", "train.py(9): update", 1, 70)
    trace.operator(operator, 3, 1)
    report = (
        trace.range("Optimizer.step#Adam.step", 2, 68).kernel(80, 80, 20).load(tmp_path).report()
    )
    assert finding(report, "host")["fix_id"] == fix


def test_a_gap_before_an_upload_is_taken_for_the_making_of_a_batch(tmp_path):
    trace = Written().steps(0, 100).kernel(70, 70, 1, UPLOAD).kernel(71, 71, 29)
    assert "num_workers" in finding(trace.load(tmp_path).report(), "host")["fix"]


@pytest.mark.parametrize(("phase", "words"), [("FSDP::pre_forward", "parameters"), ("x", "batch")])
def test_copies_give_their_rate_and_tell_parameters_from_batches(tmp_path, phase, words):
    trace = Written().steps(0, 100).range(phase, 0, 1)
    trace.kernel(0, 0, 40, UPLOAD, args={"bytes": 10**9}).kernel(2, 40, 60)
    trace.call("cudaDeviceSynchronize", 3, 97)
    found = finding(trace.load(tmp_path).report(), "copy")
    assert "1 GB at 25.0 GB/s" in found["evidence"]
    assert words in found["fix"]


def test_the_allocators_time_is_not_the_hosts(tmp_path):
    trace = Written().steps(0, 100, 200, 300)
    for at in (0, 100, 200):
        trace.call("cudaFree", at, 10)
        trace.call("cudaMalloc", at + 10, 5)
        trace.kernel(at + 15, at + 15, 85).call("cudaStreamSynchronize", at + 15, 85)
    run = trace.load(tmp_path)
    (found,) = run.report()["findings"]
    assert (found["kind"], found["saving_ms"]) == ("allocator", pytest.approx(15))
    assert "cudaFree" in found["evidence"] and "empty_cache" in found["fix"]
    assert run.table("runtime").select("name", "count", "total_ms", "device_idle_ms").rows()[
        :2
    ] == [
        ("cudaStreamSynchronize", 3, 255, 0),
        ("cudaFree", 3, 30, 30),
    ]


def test_compiling_after_the_first_steps_is_one_finding(tmp_path):
    trace = Written().steps(0, 100, 200, 300, 900, 1000)
    trace.range("_compile.compile_inner (dynamo_timed)", 300, 500)
    for at in (0, 100, 200, 800, 900):
        trace.kernel(at, at, 100)
    (found,) = trace.load(tmp_path).report()["findings"]
    assert (found["kind"], found["saving_ms"]) == ("compile", pytest.approx(100))
    assert "TORCH_LOGS=recompiles" in found["fix"]


def test_a_slow_loader_on_one_rank_is_one_finding(tmp_path):
    report = stepscope.load(synchronous_job(tmp_path, [[0, 40]] * 4)).report()
    (found,) = (each for each in report["findings"] if each["kind"] != "communication")
    assert (found["kind"], found["ranks"]) == ("straggler", [1])
    assert (found["saving_ms"], "num_workers" in found["fix"]) == (pytest.approx(40), True)
    assert report["bound"]["shares"]["network"] == pytest.approx(0.1)


def test_host_and_sync_do_not_claim_the_same_time(tmp_path):
    trace = Written().steps(0, 100, 200, 300)
    for at in (0, 100, 200):
        trace.kernel(at, at, 80).call("cudaStreamSynchronize", at + 1, 79)
    assert kinds(trace.load(tmp_path).report()["findings"]) == ["sync"]


def test_a_saving_stands_beside_the_mean_from_which_it_comes(tmp_path):
    trace = Written().steps(0, 10, 20, 1030, 1040, 1050).range("data_load", 20, 1000)
    for at in (0, 10, 1020, 1030, 1040):
        trace.kernel(at, at, 10)
    verdict = trace.load(tmp_path).report()["verdict"]
    assert verdict.startswith("A step takes 210.0 ms on average and is bound by input: 95% of it")


@pytest.mark.parametrize(("launch", "words"), [(0, "no other process"), (80, "with_stack=True")])
def test_a_step_that_is_mostly_unexplained_says_so_and_what_to_record(tmp_path, launch, words):
    trace = Written().steps(0, 100).kernel(launch, 80, 20, BF16_GEMM)
    report = trace.load(tmp_path).report()
    assert report["verdict"].startswith("A step takes 100.0 ms, and ")
    assert "80% of it" in report["verdict"] and "the trace cannot explain" in report["verdict"]
    assert words in report["verdict"]
    assert report["plan"] == []
    assert not any(each["saving_ms"] for each in report["findings"])


def test_skipped_delay_is_an_error_even_where_the_host_keeps_the_steps_length(tmp_path):
    result = Written().steps(0, 100).kernel(0, 40, 20).load(tmp_path).whatif()
    assert result["replayed_ms"] == result["measured_ms"]
    assert (result["error"], result["trusted"]) == (pytest.approx(-0.4, abs=0.01), False)
