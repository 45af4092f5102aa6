"""What a trace shows of how the job is set up, so that advice can fit it."""

import re
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Self

import numpy as np
import polars as pl

from stepscope.trace.columns import ints, search
from stepscope.trace.kernels.classes import multiplies
from stepscope.trace.schema import RUNTIME_WORK, Trace

COMPILED_REGION = re.compile(
    r"^(Torch-Compiled Region|CompiledFunction|## Call CompiledFxGraph"
    r"|triton_((poi|red|per|tem)_|_\d|$))"
)
_ACCUMULATE = "torch::autograd::AccumulateGrad"
_SIGNS = {
    "compiled": COMPILED_REGION,
    "graphs": re.compile(r"GraphLaunch"),
    "ddp": re.compile(r"^DistributedDataParallel|^torch(\.|::)distributed.*reducer|DDP"),
    "sharded": re.compile(r"FSDP|^FullyShardedDataParallel|[/\\](fsdp|zero)[/\\]"),
    "fsdp2": re.compile(r"^FSDP::|[/\\]_fully_shard[/\\]"),
    "fsdp1": re.compile(r"^FullyShardedDataParallel|fsdp[/\\](_runtime_utils|_flat_param)"),
    "conv2d": re.compile(r"^aten::conv(_transpose)?2d$"),
    "conv3d": re.compile(r"^aten::conv(_transpose)?3d$|convolveNd|conv_depthwise3d|vol2col"),
    "fused_optimizer": re.compile(r"^aten::_fused_(adam|sgd|adagrad)|Fused(Adam|Sgd)"),
    "dali": re.compile(r"^\[DALI\]"),
    "operators": re.compile(r"^aten::"),
    "serving": re.compile(
        r"^(vllm|sglang|sgl_kernel)::|^execute_\w*(context|cached)_|^step\[[A-Z]"
    ),
    "generating": re.compile(r"transformers/generation/utils\.py"),
    "stacks": re.compile(r"^<built-in |^nn\.Module: "),
    "xla": re.compile(r"^(PjitFunction|XlaModule|Thunk|TfrtTpu)|^(loop|input|gemm)_\w*fusion"),
    "loads_in_process": re.compile(r"^enumerate\(DataLoader\)#_SingleProcess"),
    "loads_in_workers": re.compile(r"^enumerate\(DataLoader\)#_MultiProcessing"),
    "trains": re.compile(r"(?i:backward|optimizer)|multi_tensor_apply|[dw]grad"),
}


@dataclass(frozen=True)
class Setup:
    compiled: bool = False  # by torch.compile, at least in part
    graphs: bool = False  # it replays CUDA graphs
    ddp: bool = False
    sharded: bool = False  # by FSDP or ZeRO
    fsdp2: bool = False
    fsdp1: bool = False
    conv2d: bool = False
    conv3d: bool = False
    fused_optimizer: bool = False
    dali: bool = False
    operators: bool = False  # torch's were recorded, so a missing sign means something
    accumulates: bool = False  # gradients, over several backward passes
    serving: bool = False  # an inference server
    generating: bool = False  # with transformers' generate()
    stacks: bool = False  # every Python call was recorded
    xla: bool = False
    loads_in_process: bool = False  # through a DataLoader with no workers
    loads_in_workers: bool = False
    trains: bool = False
    has_model: bool = False  # it trains, or some kernel is a matmul, a convolution or attention

    @classmethod
    def of(cls, trace: Trace) -> Self:
        names = pl.concat([trace.host["name"].unique(), trace.device["name"].unique()])
        texts = names.drop_nulls().cast(pl.String)
        signs = {key: bool(search(texts, sign).any()) for key, sign in _SIGNS.items()}
        of_xla = pl.col("framework_name").is_not_null() | ~pl.col("category").is_in(RUNTIME_WORK)
        signs["xla"] |= bool(trace.device.select(of_xla.any()).item())
        signs["has_model"] = signs["trains"] or bool(multiplies(trace.device["name"]).any())
        return cls(**signs, accumulates=_ACCUMULATE in texts and _accumulates(trace))

    @classmethod
    def of_all(cls, setups: Iterable[Self]) -> Self:
        return cls(*map(any, zip(*map(astuple, setups), strict=True)))


def _accumulates(trace: Trace) -> bool:
    """A first pass gives a parameter its gradient, and a later one adds to it."""
    names, parents = trace.host["name"], ints(trace.host, "parent")
    inside = names.filter(np.append((names == _ACCUMULATE).to_numpy(), False)[parents])
    return {"aten::detach", "aten::add_"} <= set(inside.unique())
