"""The model's sizes, and the recipe's command line."""

import argparse
import math
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Size:
    layers: int
    width: int
    heads: int
    kv_heads: int
    mlp_width: int
    vocabulary: int = 32_000
    seq_len: int = 4096
    batch_size: int = 1
    lr: float = 3e-4


SIZES = {
    "tiny": Size(
        layers=2,
        width=128,
        heads=4,
        kv_heads=2,
        mlp_width=384,
        vocabulary=512,
        seq_len=128,
        batch_size=3,
        lr=3e-3,
    ),
    "1b": Size(layers=22, width=2048, heads=32, kv_heads=4, mlp_width=5632, seq_len=2048),
    # Llama 2
    "7b": Size(layers=32, width=4096, heads=32, kv_heads=32, mlp_width=11_008),
    "13b": Size(layers=40, width=5120, heads=40, kv_heads=40, mlp_width=13_824),
    "70b": Size(layers=80, width=8192, heads=64, kv_heads=8, mlp_width=28_672, lr=1.5e-4),
}


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """Each field is explained by its flag below."""

    size: str
    layers: int | None
    steps: int
    batch_size: int
    seq_len: int
    accumulate: int
    lr: float
    seed: int
    tokens: Path | None
    token_dtype: str
    device: str | None
    dtype: str | None
    activation_checkpointing: bool
    compile: bool
    shard_size: int | None
    tensor_parallel: int
    pipeline_parallel: int
    schedule: str
    checkpoint: Path | None
    checkpoint_every: int | None
    resume: bool
    out: Path | None
    log_every: int
    fault: str | None
    fault_rank: int | None
    fault_ms: float

    @property
    def model_size(self) -> Size:
        return replace(SIZES[self.size], layers=self.layers or SIZES[self.size].layers)

    @property
    def chunks(self) -> int:
        """The parts of the model on each stage."""
        return 2 if self.schedule == "interleaved" else 1


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def index(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError("must be 0 or more")
    return int(text)


def amount(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def _rank_or_all(text: str) -> int | None:
    return None if text == "all" else index(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m stepscope.recipes.llama",
        description="Pretrains a Llama on FSDP2, with NCCL on GPUs and gloo on CPUs.",
        allow_abbrev=False,
    )
    add = parser.add_argument_group("training").add_argument
    add("--size", choices=SIZES, type=str.lower, default="tiny", help="default: tiny")
    add("--layers", type=count, help="default: those of the size")
    add("--steps", type=count, default=20, help="the step to stop at (default: 20)")
    add("--batch-size", type=count, help="sequences a rank in one forward pass")
    add("--seq-len", type=count, help="tokens a sequence")
    add(
        "--accumulate",
        "--microbatches",
        type=count,
        help="forward passes a step (default: 1, or 2 a stage)",
    )
    add("--lr", type=amount, help="the learning rate after warm-up")
    add("--seed", type=index, default=0)
    add("--tokens", type=Path, help="token ids, as .npy or raw integers (default: synthetic)")
    add("--token-dtype", choices=["uint16", "uint32"], default="uint16", help="of a raw file")

    add = parser.add_argument_group("speed and memory").add_argument
    add("--device", choices=["cuda", "cpu"], help="default: cuda where there is one")
    add("--dtype", choices=["bf16", "fp32"], help="default: bf16 on GPUs, fp32 on CPUs")
    add("--activation-checkpointing", action="store_true", help="recompute each block")
    add("--compile", action="store_true", help="torch.compile each block")
    add("--shard-size", type=count, help="hybrid sharding: ranks a replica (default: all)")
    add("--tensor-parallel", type=count, default=1, help="ranks that split each layer")
    add("--pipeline-parallel", type=count, default=1, help="stages of a pipeline")
    add("--schedule", choices=["gpipe", "1f1b", "interleaved"], help="default: 1f1b")

    add = parser.add_argument_group("files").add_argument
    add("--checkpoint", type=Path, help="a folder for checkpoints; the last step is always saved")
    add("--checkpoint-every", type=count, help="steps between checkpoints")
    add("--resume", action="store_true", help="continue from the latest checkpoint")
    add("--out", type=Path, help="a folder for meter logs; `stepscope run` sets its own")
    add("--log-every", type=count, default=10, help="steps between printed lines")

    add = parser.add_argument_group("planted faults").add_argument
    add("--fault", choices=["input", "compute", "gc", "block"], help="what to slow down")
    add("--fault-rank", type=_rank_or_all, help="a rank, or all (the default)")
    add("--fault-ms", type=amount, help="milliseconds a step (default: 50)")
    return parser


def parse_options(arguments: list[str]) -> TrainOptions:
    parser = _parser()
    given = parser.parse_args(arguments)
    if (given.resume or given.checkpoint_every) and not given.checkpoint:
        parser.error("--resume and --checkpoint-every need --checkpoint")
    if (given.fault_rank is not None or given.fault_ms) and not given.fault:
        parser.error("--fault-rank and --fault-ms need --fault")
    if given.schedule and given.pipeline_parallel == 1:
        parser.error("--schedule needs --pipeline-parallel")
    size, stages = SIZES[given.size], given.pipeline_parallel
    given.schedule = given.schedule or "1f1b"
    given.accumulate = given.accumulate or (2 * stages if stages > 1 else 1)
    given.batch_size = given.batch_size or size.batch_size
    given.seq_len = given.seq_len or size.seq_len
    given.lr = given.lr or size.lr
    given.fault_ms = given.fault_ms or 50.0
    options = TrainOptions(**vars(given))
    if problem := _misfit(options):
        parser.error(problem)
    return options


def _misfit(options: TrainOptions) -> str | None:
    size, stages = options.model_size, options.pipeline_parallel
    if size.kv_heads % options.tensor_parallel:
        return f"--tensor-parallel must divide the number of key heads, {size.kv_heads}"
    if (least := stages * options.chunks - 2) > size.layers:
        return f"so many stages need --layers {least} or more"
    if options.schedule == "1f1b" and options.accumulate < stages:
        return f"1F1B needs --microbatches {stages} or more"
    if options.schedule == "interleaved" and options.accumulate % stages:
        return f"interleaving needs --microbatches to be a multiple of {stages}"
    return None
