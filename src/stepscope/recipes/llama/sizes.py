"""The model's sizes, and the batch that each trains on by default."""

from dataclasses import dataclass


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
