"""Forward and backward over the micro-batches of a step: in turn, or through a pipeline."""

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn import functional, utils

import stepscope
from stepscope.recipes.llama.model import Llama
from stepscope.recipes.llama.options import TrainOptions


@stepscope.region("loss")
def mean_loss(logits: Tensor, targets: Tensor) -> Tensor:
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
            loss = mean_loss(self.model(part[:, :-1]), part[:, 1:]) / self.count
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
        self.schedule = schedules[options.schedule](own, options.accumulate, loss_fn=mean_loss)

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
