"""Llama 2: RMSNorm, rotary positions, grouped-query attention and SwiGLU.

Parameters are named as in transformers' LlamaForCausalLM, less its "model." prefix.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

import stepscope
from stepscope.recipes.llama.options import Size

NORM_EPSILON = 1e-5
ROPE_BASE = 10_000.0


def rotary_angles(length: int, head_width: int, device: torch.device) -> Tensor:
    frequencies = ROPE_BASE ** (-torch.arange(0, head_width, 2, device=device) / head_width)
    angles = torch.arange(length, device=device)[:, None] * frequencies
    return torch.cat([angles, angles], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


class Attention(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.head_width = size.width // size.heads
        self.grouped = size.kv_heads != size.heads
        self.q_proj = nn.Linear(size.width, size.width, bias=False)
        self.k_proj = nn.Linear(size.width, size.kv_heads * self.head_width, bias=False)
        self.v_proj = nn.Linear(size.width, size.kv_heads * self.head_width, bias=False)
        self.o_proj = nn.Linear(size.width, size.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = (
            project(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = functional.scaled_dot_product_attention(
            rotate(q, cos, sin), rotate(k, cos, sin), v, is_causal=True, enable_gqa=self.grouped
        )
        output: Tensor = self.o_proj(mixed.transpose(1, 2).flatten(2))
        return output


class SwiGLU(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(size.width, size.mlp_width, bias=False)
        self.up_proj = nn.Linear(size.width, size.mlp_width, bias=False)
        self.down_proj = nn.Linear(size.mlp_width, size.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))
        return output


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(size.width, eps=NORM_EPSILON)
        self.self_attn = Attention(size)
        self.post_attention_layernorm = nn.RMSNorm(size.width, eps=NORM_EPSILON)
        self.mlp = SwiGLU(size)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        with stepscope.region("attention"):
            x = x + self.self_attn(self.input_layernorm(x), cos, sin)
        with stepscope.region("mlp"):
            output: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return output


class Llama(nn.Module):
    """The whole model, or the part that is one of several `stages`."""

    def __init__(self, size: Size, stage: int = 0, stages: int = 1) -> None:
        super().__init__()
        self.head_width = size.width // size.heads
        self.is_first, self.is_last = stage == 0, stage == stages - 1
        if self.is_first:
            self.embed_tokens = nn.Embedding(size.vocabulary, size.width)
        # With too few blocks to go round, the embedding and the head are stages by themselves.
        ends = int(size.layers < stages)
        first, stop = ((size.layers + 2 * ends) * n // stages - ends for n in (stage, stage + 1))
        own = range(max(first, 0), min(stop, size.layers))
        self.layers = nn.ModuleDict({str(number): Block(size) for number in own})
        if self.is_last:
            self.norm = nn.RMSNorm(size.width, eps=NORM_EPSILON)
            self.lm_head = nn.Linear(size.width, size.vocabulary, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """From tokens, or the activations of the stage before, to logits or activations."""
        with stepscope.region("embedding"):
            x = self.embed_tokens(x) if self.is_first else x
            angles = rotary_angles(x.shape[1], self.head_width, x.device)
            cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for block in self.layers.values():
            x = block(x, cos, sin)
        if self.is_last:
            with stepscope.region("head"):
                x = self.lm_head(self.norm(x))
        return x


def joined(parts: list[Llama]) -> nn.Module:
    """A rank's parts as one module, in which parameters keep their names."""
    if len(parts) == 1:
        return parts[0]
    layers = nn.ModuleDict({name: block for part in parts for name, block in part.layers.items()})
    children = {name: child for part in parts for name, child in part.named_children()}
    return nn.ModuleDict(children | {"layers": layers})
