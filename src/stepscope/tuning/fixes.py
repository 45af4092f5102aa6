"""The fixes that `tune` can write. Each gives its edits, or none if it does not suit the job."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Any

from stepscope.tuning import sites
from stepscope.tuning.edits import Argument, Edit, NoEditError
from stepscope.tuning.records import CallSite, Survey

WORKER_COUNTS = (2, 4, 8, 16)
_WORTHWHILE = 0.03  # of a step
_HANDING_OVER = 0.1  # of a step; a wait below it is mostly the cost of taking a worker's batch
_DEEP_PREFETCH = 4
_BF16_EDITS = ("autocast", "bf16", "precision")
_LAUNCHES = ("compile_with_graphs",)
_COMPILING = ("fusion", "compile", *_LAUNCHES)


@dataclass(frozen=True)
class Script:
    """The script as the survey saw it, and its steps with the edits that were kept so far."""

    survey: Survey
    kept: list[Edit]
    input_share: float
    cores: int  # of one rank

    @property
    def on_gpu(self) -> bool:
        return self.survey.device == "cuda"

    def calls(self, kind: str) -> list[CallSite]:
        return self.survey.calls.get(kind, [])

    def set(self, kind: str, name: str, value: object) -> list[Edit]:
        """Sets an argument in all the calls of a kind that have another value."""
        calls = [call for call in self.calls(kind) if call.values.get(name, value) != value]
        return [sites.set_argument(call, name, value) for call in calls]

    def set_in_loaders(self, name: str, value: object) -> list[Edit]:
        if self.calls("loader") or not self.survey.loaders:
            return self.set("loader", name, value)
        if not self.calls("transformers"):
            raise NoEditError(f"the loader {sites.ELSEWHERE}")
        return self.set("transformers", f"dataloader_{name}", value)

    @property
    def workers(self) -> int:
        given = [call.values["num_workers"] for call in self.calls("loader")]
        given += [call.values["dataloader_num_workers"] for call in self.calls("transformers")]
        given += [int(edit.code) for edit in self.kept if edit.name.endswith("num_workers")]
        return max(filter(None, given), default=0)


@dataclass(frozen=True)
class Candidate:
    name: str
    change: str
    edits: Callable[[Script], list[Edit]]
    findings: tuple[str, ...] = ()  # the `kind` or `fix_id` of those that predict its gain
    always: bool = True  # worth a trial with no such finding, after the fixes that have one
    repeats: bool = False  # once kept, it may ask for more
    compiles: bool = False

    def answers(self, finding: dict[str, Any]) -> bool:
        return finding["kind"] in self.findings or finding["fix_id"] in self.findings


def _workers(job: Script) -> list[Edit]:
    """Enough to keep up with the step. More than the cores are tried only after fewer helped."""
    if job.input_share < (_HANDING_OVER if job.workers else _WORTHWHILE):
        return []
    needed = ceil(max(job.workers, 1) / max(1 - job.input_share, 0.01))
    most = max(job.cores, 4, 2 * job.workers)
    counts = [count for count in WORKER_COUNTS if job.workers < count <= most]
    if not counts:
        return []
    return job.set_in_loaders("num_workers", next((n for n in counts if n >= needed), counts[-1]))


def _prefetch(job: Script) -> list[Edit]:
    is_shallow = job.survey.batches_ahead < _DEEP_PREFETCH * job.workers
    suits = is_shallow and job.input_share >= _HANDING_OVER
    return job.set_in_loaders("prefetch_factor", _DEEP_PREFETCH) if suits else []


def _pinned_copies(job: Script) -> list[Edit]:
    if not job.on_gpu:
        return []
    found = job.set_in_loaders("pin_memory", True)
    for source, call in map(sites.call_at, job.survey.copies):
        if not any(arg.keyword and arg.keyword.value == "non_blocking" for arg in call.args):
            found.append(Argument(source, call, "non_blocking", "True"))
    return found


def _tf32(job: Script) -> list[Edit]:
    survey = job.survey
    has_16_bits = survey.uses_16_bits or any(edit.name in _BF16_EDITS for edit in job.kept)
    if not survey.has_tf32 or survey.uses_tf32 or has_16_bits:
        return []
    line = 'torch.set_float32_matmul_precision("high")'
    return job.set("transformers", "tf32", True) or [sites.setting(survey, "tf32", line)]


def _bf16(job: Script) -> list[Edit]:
    if not job.survey.has_bf16 or job.survey.uses_16_bits:
        return []
    return (
        job.set("transformers", "bf16", True)
        or job.set("lightning", "precision", "bf16-mixed")
        or sites.around_forward(
            job.survey, f'torch.autocast("{job.survey.device}", dtype=torch.bfloat16)'
        )
    )


def _fused_optimizer(job: Script) -> list[Edit]:
    unfused = [call for call in job.calls("optimizer") if not call.values.get("fused")]
    found = [sites.set_argument(call, "fused", True) for call in unfused]
    found += [sites.set_argument(c, "foreach", None) for c in unfused if c.values.get("foreach")]
    trainers = [c for c in job.calls("transformers") if c.values["optim"] == "adamw_torch"]
    return found or [sites.set_argument(call, "optim", "adamw_torch_fused") for call in trainers]


def _fused_attention(job: Script) -> list[Edit]:
    eager = [model for model in job.survey.models if model.attention == "eager"]
    weighing = [call for call in job.calls("attention") if call.values["need_weights"]]
    return [
        *(sites.call_on_model(m, job.survey, "set_attn_implementation", '"sdpa"') for m in eager),
        *(
            sites.set_argument(c, "need_weights", False)
            for c in weighing
            if sites.ignores_second_result(c)
        ),
    ]


def _compile(job: Script, mode: str = "") -> list[Edit]:
    """`model.compile()` leaves the keys of a checkpoint as they are; `torch.compile` would not."""
    if job.survey.is_compiled:
        return []
    if job.calls("transformers"):
        modes = job.set("transformers", "torch_compile_mode", mode) if mode else []
        return job.set("transformers", "torch_compile", True) + modes
    arguments = f'mode="{mode}"' if mode else ""
    return [sites.call_on_model(m, job.survey, "compile", arguments) for m in job.survey.models]


def _cuda_graphs(job: Script) -> list[Edit]:
    if job.on_gpu and job.survey.accumulates:
        raise NoEditError("a graph's replay would overwrite the gradients that are accumulated")
    return _compile(job, "reduce-overhead") if job.on_gpu else []


def _channels_last(job: Script) -> list[Edit]:
    models = [model for model in job.survey.models if model.has_convolutions]
    layout = "memory_format=torch.channels_last"
    return [sites.call_on_model(model, job.survey, "to", layout) for model in models]


def _cudnn_benchmark(job: Script) -> list[Edit]:
    has_convolutions = any(model.has_convolutions for model in job.survey.models)
    if not job.on_gpu or not has_convolutions or job.survey.benchmarks_cudnn:
        return []
    return [sites.setting(job.survey, "cudnn", "torch.backends.cudnn.benchmark = True")]


def _ddp_views(job: Script) -> list[Edit]:
    return job.set("ddp", "gradient_as_bucket_view", True)


def _ddp_no_search(job: Script) -> list[Edit]:
    """If a later step does leave a parameter unused, DDP raises and names this option."""
    if job.survey.ranks == 1:
        return []
    searching = "ddp_find_unused_parameters_true"
    trainers = [call for call in job.calls("lightning") if call.values["strategy"] == searching]
    return (
        job.set("ddp", "find_unused_parameters", False)
        or job.set("transformers", "ddp_find_unused_parameters", False)
        or [sites.set_argument(call, "strategy", "ddp") for call in trainers]
    )


def _threads(job: Script) -> list[Edit]:
    """As many as the rank has cores; if it has that many, half, which suits small operators."""
    count = job.cores if job.survey.threads != job.cores else job.cores // 2
    if job.survey.device != "cpu" or not count:
        return []
    return [sites.setting(job.survey, "threads", f"torch.set_num_threads({count})")]


# Of fixes with the same predicted gain or none, the earlier is tried first.
FIXES = (
    Candidate("workers", "Load batches in worker processes", _workers, ("input",), repeats=True),
    Candidate("pinned-copies", "Copy batches from pinned memory", _pinned_copies, ("pin_memory",)),
    Candidate("tf32", "Run matmuls in TF32", _tf32, ("tf32",)),
    Candidate("bf16", "Run the forward pass in bf16", _bf16, ("bf16",)),
    Candidate("fused-optimizer", "Fuse the update", _fused_optimizer, ("optimizer",), always=False),
    Candidate("fused-attention", "Use fused attention", _fused_attention, ("attention",)),
    Candidate("channels-last", "Keep images channels last", _channels_last, ("layout",)),
    Candidate("cudnn-benchmark", "Let cuDNN time its algorithms", _cudnn_benchmark),
    Candidate("threads", "Change the number of threads", _threads),
    Candidate("ddp-no-search", "Skip DDP's search for unused parameters", _ddp_no_search),
    Candidate("ddp-views", "Keep gradients in DDP's buckets", _ddp_views),
    Candidate("prefetch", "Let workers read further ahead", _prefetch),
    Candidate("compile", "Compile the model", _compile, _COMPILING, always=False, compiles=True),
    Candidate(
        "cuda-graphs", "Use CUDA graphs", _cuda_graphs, _LAUNCHES, always=False, compiles=True
    ),
)
