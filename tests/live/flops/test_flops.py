import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from support import small_llama as llama
from support.small_llama import Llama, analytic_flops, train
from torch import nn
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from torch.utils.flop_counter import register_flop_formula

from stepscope import Meter
from stepscope.common import flops
from stepscope.live.flops import operators as operator_flops
from stepscope.live.flops.observer import Observer
from stepscope.live.meter.options import Options
from stepscope.live.meter.recorder import Recorder
from stepscope.live.torch_private import compiler
from stepscope.readers import meter_log

pytestmark = pytest.mark.filterwarnings("error:stepscope")

STEP = analytic_flops(2, 24)
LAYERS = llama.layers_forward(2, 24)
DOWN = llama.LAYERS * 2 * 48 * llama.WIDTH * llama.HIDDEN
ATTENTION = llama.LAYERS * 4 * 48 * 24 * llama.WIDTH
SAVE_MATMULS = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])


def per_step(meter):
    summary = meter.summary()
    return summary["model_flops_per_step"], summary["hardware_flops_per_step"]


def count(work):
    meter = Meter(log=False)
    for _ in range(2):
        with meter.step():
            work()
    return per_step(meter)[0]


@pytest.mark.parametrize(
    ("checkpointing", "autocast", "recomputed"),
    [
        (None, False, 0),
        (None, True, 0),
        ({"use_reentrant": True}, False, LAYERS),
        ({"use_reentrant": False}, False, LAYERS - DOWN),  # it stops before a block's last matmul
        ({"use_reentrant": False, "context_fn": SAVE_MATMULS}, False, ATTENTION),
    ],
    ids=["eager", "autocast", "reentrant", "non-reentrant", "selective"],
)
def test_llama_is_counted_exactly_and_trains_the_same(checkpointing, autocast, recomputed):
    meter = Meter(log=False)
    metered = train(Llama(checkpointing, dropout=0.1), meter, autocast=autocast)
    plain = train(Llama(checkpointing, dropout=0.1), None, autocast=autocast)
    assert per_step(meter) == (STEP, STEP + recomputed)
    assert metered.is_identical_to(plain)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="compiled models are not watched")
@pytest.mark.parametrize(
    ("backend", "checkpointing"), [("inductor", None), ("aot_eager", {"use_reentrant": False})]
)
def test_a_compiled_llama_stays_compiled(backend, checkpointing):
    torch.compiler.reset()
    counters.clear()
    model = Llama(checkpointing)
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    meter = Meter(log=False)
    metered = train(compiled, meter)
    metered.weights = [weight.clone() for weight in metered.weights]
    model.load_state_dict(start)
    assert metered.is_identical_to(train(compiled, None))
    assert counters["stats"]["unique_graphs"] == 1
    assert compiled(metered.batches[0]).grad_fn.name() == "CompiledFunctionBackward"
    model_flops, hardware_flops = per_step(meter)
    least, most = (LAYERS - DOWN, LAYERS) if checkpointing else (0, 0)  # the compiler chooses
    assert model_flops == STEP
    assert least <= hardware_flops - STEP <= most


def test_a_torch_that_would_recompile_counts_only_until_something_is_compiled(monkeypatch):
    monkeypatch.setattr(compiler, "release", lambda _: (2, 9))
    torch.compiler.reset()
    counters.clear()
    eager, compiled = Meter(log=False), Meter(log=False)
    train(Llama(), eager)
    assert per_step(eager) == (STEP, STEP)
    with pytest.warns(UserWarning, match="would recompile the model"):
        train(torch.compile(Llama(), backend="eager", fullgraph=True), compiled)
    assert per_step(compiled) == (None, None)
    assert counters["stats"]["unique_graphs"] == 1
    torch.compiler.reset()


@pytest.mark.parametrize("attention", ["fused", "matmuls"])
def test_varying_shapes_are_estimated_within_two_percent(tmp_path, attention):
    draw = random.Random(0)
    shapes = [(2, 16)] * 8 + [(draw.randint(1, 3), draw.randint(20, 200)) for _ in range(16)]
    backends = torch.nn.attention.SDPBackend
    meter = Meter(tmp_path, log=False, log_every=1)
    with torch.nn.attention.sdpa_kernel(
        backends.MATH if attention == "matmuls" else backends.FLASH_ATTENTION
    ):
        train(Llama(), meter, shapes)
    meter.close()
    steps = meter_log.read(tmp_path / "meter_rank_0.jsonl").steps
    expected = [analytic_flops(*shape) for shape in shapes]
    assert steps["model_flops"].to_list()[1:] == approx(expected[1:], rel=0.02)
    assert steps.filter(excluded="counted")["step"].to_list() == [7, 16]


def test_two_lengths_and_shifted_tokens_are_fitted(tmp_path):
    def work(source, target):
        sizes = [(source, 32, 64), (target - 1, 32, 96)]
        return sizes, [(source, 8, source), (target - 1, 8, source), (target - 1, 8, target - 1)]

    draw, expected = random.Random(1), []
    meter = Meter(tmp_path, log=False, log_every=200)
    for _ in range(100):
        rows, source, target = draw.randint(1, 4), draw.randint(40, 200), draw.randint(40, 200)
        dense, square = work(source, target)
        batch = {"input_ids": torch.ones(rows, source).long(), "labels": torch.ones(rows, target)}
        with meter.step(batch):
            for m, k, n in dense:
                torch.ones(rows * m, k) @ torch.ones(k, n)
            for m, k, n in square:
                torch.ones(rows, m, k) @ torch.ones(rows, k, n)
        expected.append(sum(2 * rows * m * k * n for m, k, n in dense + square))
    meter.close()
    steps = meter_log.read(tmp_path / "meter_rank_0.jsonl").steps
    assert steps["model_flops"].to_list() == approx(expected, rel=0.02)


def test_flops_that_shapes_do_not_explain_warn():
    meter = Meter(log=False)
    for number in range(10):
        with meter.step():
            torch.ones(1 + number, 8) @ torch.ones(8, 8)
    with pytest.warns(UserWarning, match="shapes do not explain"):
        meter.summary()


@pytest.mark.parametrize(
    ("layer", "shape", "forward"),
    [
        (nn.Conv2d(4, 6, 3), (2, 4, 8, 8), 2 * 2 * 36 * 6 * 4 * 9),
        (nn.Conv2d(4, 4, 3, groups=4), (2, 4, 8, 8), 2 * 2 * 36 * 4 * 9),
        (nn.ConvTranspose1d(4, 6, 3, stride=2), (2, 4, 8), 2 * 2 * 8 * 4 * 6 * 3),
        (nn.LSTM(8, 16, 2), (5, 2, 8), 2 * 10 * 64 * (8 + 16 + 16 + 16)),
        (nn.LSTM(8, 16, bidirectional=True), (5, 2, 8), 2 * 2 * 10 * 64 * 24),
        (nn.Linear(8, 16), (3, 5, 8), 2 * 15 * 8 * 16),
    ],
    ids=str,
)
def test_layers(layer, shape, forward):
    x = torch.ones(shape, requires_grad=True)
    assert count(lambda: layer(x)[0].sum().backward()) == 3 * forward
    assert count(torch.inference_mode()(lambda: layer(x))) == forward


def test_frozen_weights_get_no_gradient_and_a_gru_is_counted():
    frozen = nn.Conv1d(4, 4, 1).requires_grad_(False)
    x = torch.ones(2, 4, 8, requires_grad=True)
    assert count(lambda: frozen(x).sum().backward()) == 2 * (2 * 16 * 16)
    assert count(lambda: nn.GRU(8, 16)(x)) == 2 * 8 * 48 * 24


@pytest.mark.parametrize("used", [32, 24])
def test_grouped_matmuls_count_the_rows_in_use(used):
    tokens = torch.ones(32, 16, dtype=torch.bfloat16, requires_grad=True)
    experts = torch.ones(4, 16, 24, dtype=torch.bfloat16, requires_grad=True)
    ends = torch.tensor([8, 8, 16, used], dtype=torch.int32)

    def work():
        torch._grouped_mm(tokens, experts, ends).backward(torch.ones(32, 24, dtype=torch.bfloat16))

    assert count(work) == 3 * 2 * used * 16 * 24


@pytest.mark.parametrize("closure", [False, True])
def test_an_optimizer_s_matmuls_are_not_the_model_s(closure):
    layer = nn.Linear(8, 16, bias=False)
    optimizer = torch.optim.Muon(layer.parameters())

    def loss():
        with torch.no_grad():
            layer(torch.ones(4, 8))
        layer(torch.ones(4, 8)).sum().backward()

    work = partial(optimizer.step, loss) if closure else lambda: (loss(), optimizer.step())
    assert count(work) == 3 * 2 * 4 * 8 * 16


def test_work_in_a_pause_is_not_counted():
    meter, matrix = Meter(), torch.ones(4, 4)
    for _ in range(2):
        with meter.step():
            matrix @ matrix
            with meter.paused("eval"):
                matrix @ matrix
    assert per_step(meter) == (128, 128)


def test_the_first_step_is_never_watched():
    with Meter().step():
        assert not torch._C._len_torch_dispatch_stack()


def test_steps_need_not_nest_with_the_user_s_dispatch_mode():
    class Mine(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **kwargs or {})

    recorder, matrix, mine = Recorder(Options()), torch.ones(4, 4), Mine()
    recorder.begin_step()
    for _ in range(4):
        with mine:
            matrix @ matrix
            recorder.end_step()
            recorder.begin_step()
            matrix + 1
    assert mine.calls == 8
    assert recorder.summary()["model_flops_per_step"] == 128
    recorder.close()
    assert not torch._C._len_torch_dispatch_stack()


def custom_matmul(name):
    @torch.library.custom_op(f"meter_test::{name}", mutates_args=())
    def operator(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ b

    return partial(operator, torch.ones(4, 4), torch.ones(4, 4))


def test_a_custom_operator_warns_unless_it_has_a_formula():
    with pytest.warns(UserWarning, match="meter_test::secret"):
        assert count(custom_matmul("secret")) is None
    work = custom_matmul("declared")
    register_flop_formula(torch.ops.meter_test.declared)(lambda *_, **__: 777)
    assert count(work) == 777


def test_a_formula_that_fails_warns_and_leaves_the_step_running():
    @torch.library.custom_op("meter_test::misdeclared", mutates_args=())
    def misdeclared(matrix: torch.Tensor) -> torch.Tensor:
        return matrix @ matrix

    register_flop_formula(torch.ops.meter_test.misdeclared)(lambda only, these: 1)
    with pytest.warns(UserWarning, match="inside meter_test::misdeclared"):
        count(lambda: misdeclared(torch.ones(4, 4)))


def test_a_function_with_a_kernel_of_its_own_warns():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            return torch.from_numpy(weight.numpy() @ weight.numpy())

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    weight = nn.Parameter(torch.ones(4, 4))
    with pytest.warns(UserWarning, match="inside Fused"):
        count(lambda: Fused.apply(weight).sum().backward())


FLEX_KERNEL = "def triton_tem_0(arg_Q, arg_KV_NUM_BLKS): pass\n"


@pytest.mark.parametrize(
    "code",
    [
        "triton_tem_fused_mm_0 = None",
        f"{FLEX_KERNEL}def triton_tem_1(arg_A): pass\ntriton_tem_0.run(triton_tem_1.run())",
        f"{FLEX_KERNEL}inductor_entry = load_pybinding('call_triton_tem_0()')",
        "cpp_fused_flex_attention_0 = async_compile.cpp_pybinding()",
    ],
    ids=["matmul", "matmul beside flex", "flex in a C++ wrapper", "flex on a CPU"],
)
def test_generated_matmul_kernels_warn(monkeypatch, tmp_path, code):
    from torch._inductor.codecache import PyCodeCache

    source = tmp_path / "compiled.py"
    source.write_text(code)
    module = type("Module", (), {"__file__": str(source), "call": None})
    monkeypatch.setattr(PyCodeCache, "modules", [module])
    with pytest.warns(UserWarning, match="torch.compile generated"):
        count(lambda: torch.ones(4) + 1)


def test_a_cuda_graph_gives_no_count_rather_than_a_part(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    with pytest.warns(UserWarning, match="CUDA graphs"):
        assert (
            count(lambda: (torch.cuda.CUDAGraph.replay(None), torch.eye(2) @ torch.eye(2))) is None
        )


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it compiles, so is not watched")
def test_eager_flex_attention_is_counted():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    q = torch.ones(1, 2, 16, 8)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without")
        assert count(lambda: flex_attention(q, q, q)) == 4 * 2 * 16 * 16 * 8
        mask = create_block_mask(lambda b, h, i, j: (i - j).abs() < 4, None, None, 16, 16, "cpu", 4)
        kept = 4 + 2 * 3  # the blocks on the diagonal, and beside it
        assert count(lambda: flex_attention(q, q, q, block_mask=mask)) == 4 * 2 * kept * 16 * 8


def test_gpu_attention_layouts():
    """No CPU runs these operators, so their formulas get the arguments that a GPU would."""

    def work(name, query, key, **more):
        named = {"query": torch.ones(query), "key": torch.ones(key), "value": torch.ones(key)}
        found = operator_flops.FORMULAS[f"aten::{name}"]((), named | more, None).flops
        return found() if callable(found) else found

    dense = 4 * 2 * 8 * 10 * 12 * 16
    assert work("_scaled_dot_product_flash_attention", (2, 8, 10, 16), (2, 2, 12, 16)) == dense
    assert work("_flash_attention_backward", (2, 10, 8, 16), (2, 12, 2, 16)) == 2 * dense
    ends = {name: torch.tensor([0, 3, 10]) for name in ("cum_seq_q", "cum_seq_k")}
    assert work("_flash_attention_forward", (10, 8, 16), (10, 2, 16), **ends) == 4 * 8 * 58 * 16
    used = ends | {"seqused_k": torch.tensor([2, 5])}
    assert work("_flash_attention_forward", (10, 8, 16), (10, 2, 16), **used) == 4 * 8 * 41 * 16
    windows = [
        ({"window_size_left": 3, "window_size_right": 2}, 6),
        ({"window_size_left": 3, "window_size_right": -1, "is_causal": True}, 4),
        ({"window_size_left": -1, "window_size_right": 0}, 12),  # causal, which counts in full
        ({"window_size": [99, 0]}, 12),
        ({"window_size": 3}, 3),
    ]
    for window, keys in windows:
        found = work("_flash_attention_forward", (2, 10, 8, 16), (2, 12, 2, 16), **window)
        assert found == dense * keys // 12


def test_data_parallel_counts_the_forward_on_its_threads_and_gives_one_devices_flops(monkeypatch):
    """With no GPU, the replicas' threads are real and the second device is a label."""

    def on_threads(_, replicas, inputs, kwargs):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda replica, batch: replica(batch), replicas, inputs))

    monkeypatch.setattr(nn.DataParallel, "parallel_apply", on_threads)
    layer, observer = nn.Linear(8, 16), Observer()
    observer.start()
    for result in nn.DataParallel(layer).parallel_apply([layer] * 2, torch.ones(2, 4, 8), None):
        result.sum().backward()
    tally = observer.stop()
    assert nn.DataParallel.parallel_apply is on_threads
    tally.work = [call._replace(device=at % 2) for at, call in enumerate(tally.work)]
    assert tally.total()[0].dense == 2 * (2 * 4 * 8 * 16)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="some are newer than this torch")
def test_every_named_aten_operator_exists():
    names = {*operator_flops.FORMULAS, *operator_flops.COMPOSITES, *operator_flops.OPAQUE}
    own = [name.removeprefix("aten::") for name in names if name.startswith("aten::")]
    assert [name for name in own if not hasattr(torch.ops.aten, name)] == []


@pytest.mark.parametrize(
    ("left", "right"), [((3,), (3,)), ((2, 3), (3,)), ((5, 1, 2, 3), (4, 3, 6)), ((3,), (7, 3, 2))]
)
def test_matmul_formula_broadcasts(left, right):
    assert flops.matmul(left, right) == 2 * (torch.ones(left) @ torch.ones(right)).sum()


def test_sparse_work_is_not_counted_as_dense():
    with pytest.warns(UserWarning, match="aten::mm"):
        assert count(lambda: torch.mm(torch.eye(4).to_sparse(), F.relu(torch.eye(4)))) is None
