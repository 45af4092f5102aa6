"""The training loop. The lines that name `meter` or `stepscope` are all the metering it needs."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import stepscope
from stepscope.recipes.llama import faults
from stepscope.recipes.llama.data import StepBatches
from stepscope.recipes.llama.model import joined
from stepscope.recipes.llama.options import TrainOptions
from stepscope.recipes.llama.passes import Accumulation, PipelinePasses
from stepscope.recipes.llama.sharding import build_mesh, build_model, place

LR_WARMUP_STEPS = 10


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
