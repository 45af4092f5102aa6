"""Checks scripts with the real probes. Importing torch is slow, so one process forks for each."""

import os
import subprocess
import sys
from pathlib import Path

import msgspec

from stepscope.tuning import edits, records
from stepscope.tuning.fixes import FIXES, Script
from stepscope.tuning.runs import read_updates

TRANSFORMER = """\
import math
import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset


class Rows(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return (torch.arange(33) * index + torch.randint(2, (33,)) + random.randrange(9)) % 50


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.drop = nn.Dropout(0.1)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        future = torch.ones(32, 32, dtype=torch.bool).triu(1)
        y = self.drop((q @ k.mT / 4).masked_fill(future, -math.inf).softmax(-1)) @ v
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


model = nn.Sequential(nn.Embedding(50, 32), Block(), Block(), nn.Linear(32, 50))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for tokens in DataLoader(Rows(), batch_size=4, shuffle=True):
    logits = model(tokens[:, :-1])
    loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
_SERVER = """
import gc, os, runpy, sys, traceback
gc.disable()
exec(sys.argv[1])
import torch, torch._dynamo
from stepscope.tuning import probes

for line in sys.stdin:
    if not os.fork():
        os.environ["STEPSCOPE_PROBES"] = line
        os.chdir(__import__("json").loads(line)["root"])
        os.dup2(2, 1)
        try:
            probes.install()
            runpy.run_path("train.py", run_name="__main__")
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    print(os.wait()[1], flush=True)
"""


class Checker:
    def __init__(self, folders, imports=""):
        self._folders = folders
        self._server = subprocess.Popen(
            [sys.executable, "-c", _SERVER, imports],
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def __call__(self, script):
        """The script's updates, its survey and the folder that holds it."""
        folder = Path(self._folders.mktemp("trial"))
        (folder / "train.py").write_bytes(script if isinstance(script, bytes) else script.encode())
        request = records.Request(str(folder), str(folder), check=True)
        self._server.stdin.write(msgspec.json.encode(request) + b"\n")
        self._server.stdin.flush()
        assert self._server.stdout.readline() == b"0\n"
        survey = msgspec.json.decode((folder / records.SURVEY).read_bytes(), type=records.Survey)
        return read_updates(folder), survey, folder

    def close(self):
        self._server.communicate()


def changed(script, *replacements):
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert old in script
        script = script.replace(old, new)
    return script


def job_of(survey):
    survey.has_bf16 = True  # emulated if need be
    return Script(survey, [], input_share=0.4, cores=2)


def edited(job, *names):
    """train.py with these fixes, each of which must have an edit."""
    for name in names:
        (fix,) = (each for each in FIXES if each.name == name)
        new = fix.edits(job)
        assert new, name
        job.kept.extend(new)
    return edits.apply(job.kept)["train.py"]
