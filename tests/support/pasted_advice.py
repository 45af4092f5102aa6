"""All the advice that findings give, and for each piece of code in it a job to paste it into."""

import ast
import re
from pathlib import Path
from types import SimpleNamespace

from stepscope.analysis.findings import kinds
from stepscope.analysis.findings.kinds import communication, compute_work, data, host, stalls
from stepscope.analysis.job.pace import Loader
from stepscope.analysis.rank.job_setup import Setup


def _written():
    """The literal text of every `Fix(...)` in the source."""
    for path in Path(kinds.__file__).parent.glob("*.py"):
        for call in ast.walk(ast.parse(path.read_text())):
            if isinstance(call, ast.Call) and getattr(call.func, "id", "") == "Fix":
                text = call.args[1]
                parts = text.values if isinstance(text, ast.JoinedStr) else [text]
                yield " ".join(part.value for part in parts if isinstance(part, ast.Constant))


def _composed():
    """The fixes whose text is put together for the job."""
    yield from compute_work._FIXES.values()
    for setup in (Setup(), Setup(conv3d=True), Setup(conv2d=True, conv3d=True)):
        yield compute_work._for_layout("cudnn", setup)
    for name in ("AdamW", "Adam", "SGD", "RMSprop"):
        yield compute_work._for_optimizer("per_tensor", name)
    for setup in (Setup(fsdp1=True), Setup(fsdp2=True), Setup()):
        yield from (communication._for_sharding(setup, reduces) for reduces in (True, False))
    yield host._for_launches(Setup(trains=True, has_model=True, accumulates=True))
    yield host._for_python(Setup())
    yield stalls._for_allocator("cudaFree", 1)
    for workers in (None, 0, 2):
        loader = Loader(workers, bool(workers), 90, 10, 0, 0)
        yield data.for_loader(SimpleNamespace(loader=loader, setup=Setup(), has_device=True))


ADVICE = "\n".join([*_written(), *(fix.text for fix in _composed())])
CODE = re.compile(r"[\w.]*\w(?=\()|\w+(?= ?=)|\b[A-Za-z]\w*_\w+|\btorch\.[\w.]*\w")

OPENING = """
import gc
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader
import stepscope

device = "{device}"
dataset, x = torch.randn(8, 8), torch.randn(4, 8, device=device)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).to(device)
params = list(model.parameters())
optimizer = torch.optim.SGD(params, 0.1)

def train(batch=None):
    for _ in range(3):
        model(x if batch is None else batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""
_IN_AUTOCAST = "with {0}:\n    loss = model(x).sum()\nloss.backward()"
_SCHEDULED = """
lr = 0.01
optimizer = torch.optim.RMSprop(params, {2}, {0})
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
{1}
for count in range(5):
    model(x).sum().backward()
    with torch._dynamo.config.patch(error_on_recompile=count > 2):
        step()
    scheduler.step()
"""
_CONVOLVE = """
model = torch.nn.Conv{0}d(2, 2, 1).to(device)
{{0}}
model(torch.randn(1, 2, *[3] * {0}, device=device)).sum().backward()
"""
_DDP = "model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)\n"
_FSDP1 = """
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
model = FullyShardedDataParallel(model, use_orig_params=True, mixed_precision={1}, {2})
with {0}:
    model(x).sum().backward()
train()
"""
_FSDP2 = """
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
for layer in model:
    {2}
fully_shard(model, mp_policy={1})
{0}
model(x).sum().backward()
model.set_requires_gradient_sync(True)
model(x).sum().backward()
"""
_ACCUMULATE = """
{0}
for p in params:
    {1}
for _ in range(4):
    for _ in range(2):
        model(x).square().mean().backward()
    optimizer.step()
    {2}
"""
_SAVE = """
import torch.distributed.checkpoint
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
state, path = model.state_dict(), "saved"
"""
_GENERATE = """
import transformers
sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
config = transformers.LlamaConfig(vocab_size=16, **sizes)
model = transformers.AutoModelForCausalLM.from_config(config, {0})
model.generate(torch.ones(1, 2, dtype=torch.long), max_new_tokens=2, {1})
"""
_JAX = """
import jax
import jax.numpy as jnp
sharding = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])
x = jnp.ones(4, {0})
x = {1}
step = lambda x: x * 2
x = {2}(x)
jax.jit(step, {3}=0)(x).block_until_ready()
"""

# A job, and the words of advice that go into its places.
ON_THE_CPU = {
    "workers": ("list({0})", "DataLoader(dataset, num_workers=4)"),
    "persistent": ("list(DataLoader(dataset, num_workers=1, {0}))", "persistent_workers=True"),
    "compile": ("{0}\ntrain()", "model = torch.compile(model)"),
    "decorator": ("{0}\ndef f(x):\n    return x + 1\nf(x)", "@torch.compile"),
    "dynamic": (
        "dim = 0\n{0}\n{2}\nmodel = torch.compile(model, {1})\ntrain()",
        "torch._dynamo.mark_dynamic(x, dim)",
        "dynamic=True",
        "torch._dynamo.config.recompile_limit = 64",
    ),
    "eager evaluation": (
        "model.compile(backend='eager')\ntrain()\n"
        "with torch._dynamo.config.patch(error_on_recompile=True), torch.no_grad(), {0}:\n"
        "    model(x)",
        'torch.compiler.set_stance("force_eager")',
    ),
    "scheduled optimizer": (
        _SCHEDULED,
        *("foreach=True", "step = torch.compile(optimizer.step)", "lr=torch.tensor(lr)"),
    ),
    "attention": (
        "q = k = v = x[None, None]\n{0}\n"
        "F.scaled_dot_product_attention(q, k, v, attn_mask=None, is_causal=True)\n"
        "from torch.nn.attention import SDPBackend, sdpa_kernel\nwith {1}:\n    {0}",
        "F.scaled_dot_product_attention(q, k, v)",
        "sdpa_kernel(SDPBackend.FLASH_ATTENTION)",
    ),
    "attention without dropout": (
        "q = x[None, None]\nfrom torch.nn.attention import SDPBackend, sdpa_kernel\n"
        "with sdpa_kernel(SDPBackend.FLASH_ATTENTION):\n"
        "    F.scaled_dot_product_attention(q, q, q, {0})",
        "dropout_p=0.0",
    ),
    "transformers": (_GENERATE, 'attn_implementation="sdpa"', 'cache_implementation="static"'),
    "2-D": (_CONVOLVE.format(2), "model.to(memory_format=torch.channels_last)"),
    "3-D": (_CONVOLVE.format(3), "model.to(memory_format=torch.channels_last_3d)"),
    "2-D and 3-D": (
        "model = torch.nn.ModuleList([torch.nn.Conv2d(2, 2, 1), torch.nn.Conv3d(2, 2, 1)])\n{0}\n"
        "model[1](torch.randn(1, 2, 3, 3, 3))",
        "torch.nn.utils.convert_conv3d_weight_memory_format(model, torch.channels_last_3d)",
    ),
    "collector": ("{0}\n{1}\n{2}", "gc.freeze()", "gc.disable()", "gc.collect()"),
    "reading": (
        "tensor, loss, total, mask = x, x.sum(), 0, x > 0\n{0}\n{1}\n{2}\nloss{3}",
        *("values = tensor.tolist()", "total += loss.detach()", "torch.where(mask, x, 0)"),
        ".item()",
    ),
    "logging": ("for step in range(3):\n    {0}\n        train()", "if step % 100 == 0:"),
    "pauses": (
        'name = "eval"\nwith {0}, {1}, {2}:\n    train()',
        *('stepscope.paused("checkpoint")', "stepscope.paused(name)", "stepscope.region(name)"),
    ),
    "save": (
        _SAVE + "{0}.result()",
        "torch.distributed.checkpoint.async_save(state, checkpoint_id=path)",
    ),
    "save in a process": (
        _SAVE + "torch.distributed.checkpoint.async_save(state, checkpoint_id=path, {0}).result()",
        "async_checkpointer_type=AsyncCheckpointerType.PROCESS",
    ),
    "messages": (
        "grads, metrics = [x, x], [x.sum(), x.mean()]\ndist.all_reduce({0})\n"
        "dist.all_gather([torch.empty(2)], {1})\ndist.all_reduce(x, {2}){3}",
        "torch.cat([g.flatten() for g in grads])",
        *("torch.stack(metrics)", "async_op=True", ".wait()"),
    ),
    "FSDP2": (
        _FSDP2,
        "model.set_requires_gradient_sync(False)",
        "MixedPrecisionPolicy(reduce_dtype=torch.bfloat16)",
        "fully_shard(layer, reshard_after_forward=False)",
    ),
    "JAX": (
        _JAX,
        *("dtype=jnp.bfloat16", "jax.device_put(x, sharding)", "jax.jit(step)", "donate_argnums"),
    ),
}
ON_A_GPU = {
    "tf32": (
        "{0}\n{1}\ntrain()",
        'torch.set_float32_matmul_precision("high")',
        "torch.backends.cudnn.allow_tf32 = True",
    ),
    "bf16": (_IN_AUTOCAST, 'torch.autocast("cuda", dtype=torch.bfloat16)'),
    "fp16": (
        "scaler = {1}\nwith {0}:\n    loss = model(x).sum()\nscaler.scale(loss).backward()\n"
        "scaler.step(optimizer)",
        *('torch.autocast("cuda", dtype=torch.float16)', "torch.amp.GradScaler()"),
    ),
    "fused optimizers": (
        "for optimizer in ({0}, {1}, {2}):\n    train()",
        *(f"torch.optim.{name}(params, fused=True)" for name in ("AdamW", "Adam", "SGD")),
    ),
    "graphs with accumulation": (
        "{3}" + _ACCUMULATE,
        'model = torch.compile(model, mode="reduce-overhead")',
        "p.grad = torch.zeros_like(p)",
        "optimizer.zero_grad(set_to_none=False)",
        "torch._dynamo.mark_static_address(x)",
    ),
    "pinned batches": (
        "for batch in {0}:\n    train({1})\nx = dataset\n{2}",
        "DataLoader(dataset, num_workers=4, pin_memory=True)",
        "batch.to(device, non_blocking=True)",
        "x.pin_memory().to(device, non_blocking=True)",
    ),
    "side stream": (
        "shape, result, side = x.shape, x, torch.cuda.Stream()\npinned = {0}\nwith {1}:\n    {2}",
        "torch.empty(shape, pin_memory=True)",
        *("torch.cuda.stream(side)", "pinned.copy_(result, non_blocking=True)"),
    ),
    "DDP": (
        _DDP + "from torch.distributed.algorithms.ddp_comm_hooks import default_hooks\n"
        "model.register_comm_hook(None, default_hooks.{1})\n"
        "with {0}:\n    model(x).sum().backward()\ntrain()",
        *("model.no_sync()", "bf16_compress_hook"),
    ),
    "FSDP1": (
        _FSDP1,
        "model.no_sync()",
        "MixedPrecision(reduce_dtype=torch.bfloat16)",
        "sharding_strategy=ShardingStrategy.SHARD_GRAD_OP",
    ),
    "save beside NCCL": (
        _SAVE + "torch.distributed.checkpoint.async_save(state, checkpoint_id=path, "
        "process_group={0}).result()",
        'dist.new_group(backend="gloo")',
    ),
}


def paste(recipe, device):
    """Runs the job with the advice in it. The words must be the product's own."""
    job, *words = recipe
    assert [each for each in words if each not in ADVICE] == []
    exec(OPENING.format(device=device) + job.format(*words), {})
