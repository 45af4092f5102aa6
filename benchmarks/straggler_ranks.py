"""A rank that trains the tiny Llama many times over, under FSDP2 or DDP, for `stragglers.py`.

Its argument is a JSON file that lists the runs. A fault's size is a share of the step of the last
healthy run of the same kind.
"""

import gc
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import stepscope
from stepscope.recipes.llama import faults
from stepscope.recipes.llama.data import StepBatches
from stepscope.recipes.llama.model import Llama
from stepscope.recipes.llama.options import SIZES, parse_options
from stepscope.recipes.llama.sharding import build_mesh, build_model

STEPS, FIRST_TRACED = 24, 11


def train(run, step_ms):
    """Returns the mean step, in ms."""
    flags = ["--seq-len=64", "--batch-size=2"]
    if run["fault"]:
        flags += [f"--fault={run['fault']}", f"--fault-rank={run['rank']}"]
        flags += [f"--fault-ms={run['share'] * step_ms}"]
    options = parse_options(flags)
    if run["wrapper"] == "fsdp":
        model = build_model(options, build_mesh(options, device))
    else:
        model = DistributedDataParallel(Llama(SIZES["tiny"]))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    gc.collect()
    gc.freeze()  # collections then visit only what this run makes
    fault = faults.plant(options, rank, size, device)
    batches = StepBatches(options, rank, size, fault.input_ms)
    window = range(FIRST_TRACED, FIRST_TRACED + run["traced"])
    meter = stepscope.Meter(run["out"], log=False, flops=False, profile_steps=window)
    for batch in meter.batches(DataLoader(batches, batch_size=None, sampler=range(STEPS))):
        with meter.step(batch):
            fault.each_step()
            logits = model(batch[:, :-1]).flatten(0, 1)
            torch.nn.functional.cross_entropy(logits, batch[:, 1:].flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
    meter.close()
    return meter.summary()["step_time_ms"]


listing, device = Path(sys.argv[1]), torch.device("cpu")
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", listing.with_name("meeting").as_uri(), rank=rank, world_size=size)
healthy_ms = {}
for run in json.loads(listing.read_text()):
    step_ms = train(run, healthy_ms.get(run["wrapper"]))
    if not run["fault"]:
        healthy_ms[run["wrapper"]] = step_ms
dist.destroy_process_group()
