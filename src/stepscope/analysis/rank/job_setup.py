"""What a trace shows of how the job is set up, so that advice can fit it."""

import re
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field, fields
from typing import Self

import numpy as np
import polars as pl

from stepscope.trace.columns import ints, names_of, search
from stepscope.trace.kernels.classes import multiplies
from stepscope.trace.schema import RUNTIME_WORK, Trace

COMPILED_REGION = re.compile(
    r"^(Torch-Compiled Region|CompiledFunction|## Call CompiledFxGraph"
    r"|triton_((poi|red|per|tem)_|_\d|$))"
)
# Of a row of device work.
IS_XLA = pl.col("framework_name").is_not_null() | ~pl.col("category").is_in(RUNTIME_WORK)
_XLA_NAME = re.compile(r"^(PjitFunction|XlaModule|Thunk|TfrtTpu)|^(loop|input|gemm)_\w*fusion")
_ACCUMULATE = "torch::autograd::AccumulateGrad"


def _sign(pattern: str | re.Pattern[str]) -> bool:
    """Declares a field that is true if the pattern is found in the name of any event."""
    return field(default=False, metadata={"sign": re.compile(pattern)})


@dataclass(frozen=True)
class Setup:
    compiled: bool = _sign(COMPILED_REGION)  # by torch.compile, at least in part
    graphs: bool = _sign(r"GraphLaunch")  # it replays CUDA graphs
    ddp: bool = _sign(r"^DistributedDataParallel|^torch(\.|::)distributed.*reducer|DDP")
    sharded: bool = _sign(r"FSDP|^FullyShardedDataParallel|[/\\](fsdp|zero)[/\\]")
    fsdp2: bool = _sign(r"^FSDP::|[/\\]_fully_shard[/\\]")
    fsdp1: bool = _sign(r"^FullyShardedDataParallel|fsdp[/\\](_runtime_utils|_flat_param)")
    conv2d: bool = _sign(r"^aten::conv(_transpose)?2d$")
    conv3d: bool = _sign(r"^aten::conv(_transpose)?3d$|convolveNd|conv_depthwise3d|vol2col")
    fused_optimizer: bool = _sign(r"^aten::_fused_(adam|sgd|adagrad)|Fused(Adam|Sgd)")
    dali: bool = _sign(r"^\[DALI\]")
    operators: bool = _sign(r"^aten::")  # torch's were recorded, so a missing sign means something
    serving: bool = _sign(r"^(vllm|sglang|sgl_kernel)::|^execute_\w*(context|cached)_|^step\[[A-Z]")
    generating: bool = _sign(r"transformers/generation/utils\.py")
    stacks: bool = _sign(r"^<built-in |^nn\.Module: ")  # every Python call was recorded
    loads_in_process: bool = _sign(r"^enumerate\(DataLoader\)#_SingleProcess")
    loads_in_workers: bool = _sign(r"^enumerate\(DataLoader\)#_MultiProcessing")
    trains: bool = _sign(r"(?i:backward|optimizer)|multi_tensor_apply|[dw]grad")
    xla: bool = False
    accumulates: bool = False  # gradients, over several backward passes
    has_model: bool = False  # it trains, or some kernel is a matmul, a convolution or attention

    @classmethod
    def of(cls, trace: Trace) -> Self:
        names = _names(trace)
        signs = {each.name: each.metadata["sign"] for each in fields(cls) if each.metadata}
        telling = search(names, re.compile("|".join(sign.pattern for sign in signs.values())))
        seen = {name: bool(search(names.filter(telling), s).any()) for name, s in signs.items()}
        return cls(
            **seen,
            xla=is_xla(trace),
            accumulates=_ACCUMULATE in names and _accumulates(trace),
            has_model=seen["trains"] or bool(multiplies(trace.device["name"]).any()),
        )

    @classmethod
    def of_all(cls, setups: Iterable[Self]) -> Self:
        return cls(*map(any, zip(*map(astuple, setups), strict=True)))


def is_xla(trace: Trace) -> bool:
    return bool(trace.device.select(IS_XLA.any()).item() or search(_names(trace), _XLA_NAME).any())


def _names(trace: Trace) -> pl.Series:
    return pl.concat([names_of(trace.host).texts, names_of(trace.device).texts])


def _accumulates(trace: Trace) -> bool:
    """A first pass gives a parameter its gradient, and a later one adds to it."""
    names, parents = trace.host["name"], ints(trace.host, "parent")
    inside = names.filter(np.append((names == _ACCUMULATE).to_numpy(), False)[parents])
    return {"aten::detach", "aten::add_"} <= set(inside.unique())
