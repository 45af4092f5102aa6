"""Judges edits whose answer is known: a rewrite of attention, right and wrong, and no change."""

import argparse
import json
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from stepscope.tuning import patches

BY_HAND = "(q @ k.mT / 4).masked_fill(future, -torch.inf).softmax(-1) @ v"
FUSED = "nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)"
ATTENTION = f"""\
import torch
from torch import nn

model = nn.Sequential(nn.Embedding(99, 64), nn.Linear(64, 192), nn.Linear(64, 99))
embed, qkv, head = model
optimizer = torch.optim.AdamW(model.parameters())
future = torch.ones(768, 768, dtype=torch.bool).triu(1)
while True:
    tokens = torch.randint(99, (2, 769))
    q, k, v = qkv(embed(tokens[:, :-1])).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
    mixed = {BY_HAND}
    logits = head(mixed.transpose(1, 2).flatten(2))
    nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def judge(attention):
    Path("train.py").write_text(ATTENTION)
    edited = ATTENTION.replace(BY_HAND, attention).encode()
    Path("own.patch").write_bytes(patches.diff({"train.py": edited}))
    command = [sys.executable, "-m", "stepscope", "tune", "--json", "--patch=own.patch", "train.py"]
    (trial,) = json.loads(subprocess.check_output(command))["trials"]
    return [trial[key] for key in ("kept", "numerics", "speedup", "reason")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=20)
    tries = parser.parse_args().tries
    with TemporaryDirectory() as scratch, chdir(scratch):
        print("Fused attention:", *judge(FUSED), flush=True)
        print("Without its mask:", *judge(FUSED.replace("True", "False")), flush=True)
        for _ in range(tries):
            print("No change:", *judge(f"({BY_HAND})"), flush=True)
