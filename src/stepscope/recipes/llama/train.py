"""The training loop. The lines that name `meter` or `stepscope` are all the metering it needs."""

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn import functional, utils
from torch.utils.data import DataLoader

import stepscope
from stepscope.recipes.llama import faults
from stepscope.recipes.llama.data import StepBatches
from stepscope.recipes.llama.model import Llama, joined
from stepscope.recipes.llama.options import TrainOptions
from stepscope.recipes.llama.sharding import build_mesh, build_model, place

LR_WARMUP_STEPS = 10


@stepscope.region("loss")
def _mean_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


class Accumulation:
    def __init__(self, parts: list[Llama], options: TrainOptions, mesh: DeviceMesh) -> None:
        (self.model,), self.count = parts, options.accumulate

    def run(self, batch: Tensor) -> Tensor:
        """Returns this rank's mean loss."""
        total = torch.zeros((), device=batch.device)
        for number, part in enumerate(batch.chunk(self.count), start=1):
            # Replicas need only the sum. Shards reduce each pass, or gradients would stay whole.
            cast(FSDPModule, self.model).set_requires_all_reduce(number == self.count)
            loss = _mean_loss(self.model(part[:, :-1]), part[:, 1:]) / self.count
            loss.backward()
            total += loss.detach()
        return total

    def clip_gradients(self, max_norm: float) -> None:
        utils.clip_grad_norm_(self.model.parameters(), max_norm, foreach=True)


class PipelinePasses:
    def __init__(self, parts: list[Llama], options: TrainOptions, mesh: DeviceMesh) -> None:
        from torch.distributed import pipelining  # slow to import

        self.parts, self.group = parts, mesh.get_group("pp")
        size, device = self.group.size(), next(parts[0].parameters()).device
        stages = [
            pipelining.PipelineStage(
                part, chunk * size + self.group.rank(), len(parts) * size, device, group=self.group
            )
            for chunk, part in enumerate(parts)
        ]
        schedules: dict[str, Any] = {
            "gpipe": pipelining.ScheduleGPipe,
            "1f1b": pipelining.Schedule1F1B,
            "interleaved": pipelining.ScheduleInterleaved1F1B,
        }
        own = stages if len(stages) > 1 else stages[0]
        self.schedule = schedules[options.schedule](own, options.accumulate, loss_fn=_mean_loss)

    def run(self, batch: Tensor) -> Tensor:
        """Returns the mean loss on the last stage, and zero on the others."""
        inputs = [batch[:, :-1].contiguous()] if self.parts[0].is_first else []
        losses: list[Tensor] = []
        self.schedule.step(*inputs, target=batch[:, 1:], losses=losses)
        return torch.stack(losses).detach().mean() if losses else torch.zeros(())

    def clip_gradients(self, max_norm: float) -> None:
        """By the norm of the whole model's gradient."""
        parameters = [each for part in self.parts for each in part.parameters()]
        own = utils.get_total_norm([cast(Tensor, each.grad) for each in parameters], foreach=True)
        squared = cast(DTensor, own).full_tensor().square()
        dist.all_reduce(squared, group=self.group)
        utils.clip_grads_with_norm_(parameters, max_norm, squared.sqrt(), foreach=True)


def train(options: TrainOptions, device: torch.device) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    mesh = build_mesh(options, device)
    parts = [build_model(options, mesh, chunk) for chunk in range(options.chunks)]
    model = joined(parts)
    passes = (PipelinePasses if options.pipeline_parallel > 1 else Accumulation)(
        parts, options, mesh
    )
    optimizer = torch.optim.AdamW(
        model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    checkpoints, first_step = None, 0
    if options.checkpoint:
        from stepscope.recipes.llama.checkpoints import Checkpoints  # slow to import

        checkpoints = Checkpoints(options.checkpoint, model, optimizer, options.pipeline_parallel)
        first_step = checkpoints.start(options.resume)
    fault = faults.plant(options, rank, world_size, device)
    loader = DataLoader(
        StepBatches(options, *place(mesh, "replica", "shard"), fault.input_ms),
        batch_size=None,
        sampler=range(first_step, options.steps),
        pin_memory=device.type == "cuda",
    )

    prints = parts[-1].is_last and place(mesh, "replica", "shard", "tp")[0] == 0
    meter = stepscope.Meter(options.out, log_every=options.log_every, first_step=first_step)
    for done, batch in enumerate(meter.batches(loader), start=first_step + 1):
        with meter.step(batch, tokens=len(batch) * options.seq_len):
            fault.each_step()
            loss = passes.run(batch.to(device, non_blocking=True))
            _update(passes, optimizer, options.lr * min(1, done / LR_WARMUP_STEPS))
        last = done == options.steps
        if prints and (last or done == 1 or done % options.log_every == 0):
            print(f"step {done}  loss {loss.item():.4f}", flush=True)
        if checkpoints and (last or done % (options.checkpoint_every or options.steps) == 0):
            with meter.paused("checkpoint"):
                checkpoints.save(done)
    meter.close()


@stepscope.region("optimizer")
def _update(
    passes: Accumulation | PipelinePasses, optimizer: torch.optim.Optimizer, lr: float
) -> None:
    passes.clip_gradients(max_norm=1.0)
    for group in optimizer.param_groups:
        group["lr"] = lr
    optimizer.step()
    optimizer.zero_grad()
