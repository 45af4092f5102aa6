"""A small Llama, its FLOPs by formula, and a loop that trains it with or without a meter."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, HEADS, KV_HEADS, HIDDEN, VOCABULARY, LAYERS = 32, 4, 2, 80, 96, 2
HEAD = WIDTH // HEADS
LAYER_WEIGHTS = 2 * WIDTH * WIDTH + 2 * WIDTH * KV_HEADS * HEAD + 3 * WIDTH * HIDDEN


def layers_forward(rows, length):
    return LAYERS * rows * length * (2 * LAYER_WEIGHTS + 4 * length * WIDTH)


def head_forward(rows, length):
    return 2 * rows * length * WIDTH * VOCABULARY


def analytic_flops(rows, length):
    return 3 * (layers_forward(rows, length) + head_forward(rows, length))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(WIDTH, KV_HEADS * HEAD, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        h = self.norm1(x)
        q, k, v = (f(h).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(self, checkpointing=None, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.checkpointing, self.dropout = checkpointing, dropout
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = F.dropout(self.embedding(tokens), self.dropout)
        for block in self.blocks:
            x = checkpoint(block, x, **self.checkpointing) if self.checkpointing else block(x)
        return self.head(x)


@dataclass
class Trained:
    batches: list
    losses: list
    weights: list
    random_state: torch.Tensor

    def is_identical_to(self, other):
        mine, theirs = (
            [*each.batches, *each.losses, *each.weights, each.random_state]
            for each in (self, other)
        )
        return all(torch.equal(a, b) for a, b in zip(mine, theirs, strict=True))


def train(model, meter, shapes=((2, 24),) * 20, autocast=False, seed=1):
    """Batches come from the global generator, so a stolen random number changes them."""
    torch.manual_seed(seed)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    loader = (torch.randint(VOCABULARY, shape) for shape in shapes)
    batches, losses = [], []
    for batch in meter.batches(loader) if meter else loader:
        with meter.step(batch) if meter else torch.enable_grad():
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                output = model(batch)
            logits = getattr(output, "logits", output)
            loss = F.cross_entropy(logits.flatten(0, 1).float(), batch.roll(-1).flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        batches.append(batch)
        losses.append(loss.detach())
    weights = [each.detach() for each in model.parameters()]
    weights = [each.to_local() if hasattr(each, "to_local") else each for each in weights]
    return Trained(batches, losses, weights, torch.get_rng_state())
