"""A small training script with no stepscope code in it. docs/guide.md plants its problems."""

import argparse
import os
import time

import torch
from torch import distributed, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

PROBLEMS = ["loader", "attention", "slowdown", "hang", "leak", "uneven"]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--problem", choices=PROBLEMS)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--workers", type=int, default=0)
options = parser.parse_args()
rank, length = int(os.environ.get("RANK", "0")), 512 if options.problem == "attention" else 128


def fetch(index):
    seconds = {"loader": 0.03, "slowdown": 0.1 if index >= 60 else 0}
    time.sleep(seconds.get(options.problem, 0))  # as a remote store would take
    return torch.randint(1000, (4, length))


def upload_metrics(step):
    if options.problem == "hang" and (rank, step) == (1, 20):
        time.sleep(3600)  # as a server that never answers would


class Batches(Dataset):
    def __len__(self):
        return options.steps

    def __getitem__(self, index):
        return fetch(index)


class Model(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.embedding = nn.Embedding(1000, width)
        self.qkv = nn.Linear(width, 3 * width)
        self.head = nn.Linear(width, 1000)

    def forward(self, tokens):
        q, k, v = self.qkv(self.embedding(tokens)).unflatten(2, (3, 8, -1)).permute(2, 0, 3, 1, 4)
        if options.problem == "attention":
            mixed = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v)
        return self.head(mixed.transpose(1, 2).flatten(2))


def train():
    torch.set_num_threads(1)
    model, history = Model(), []
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step, tokens in enumerate(DataLoader(Batches(), None, num_workers=options.workers)):
        if options.problem == "uneven" and rank == 1:
            tokens = tokens.repeat(3, 1)
        logits = model(tokens)
        functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if options.problem == "leak":
            history.append(logits.detach())
        upload_metrics(step)
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    train()
