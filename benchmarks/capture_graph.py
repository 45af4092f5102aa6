"""How long `graph` takes. The target for a 32-layer Llama is 5 s.

Run: python benchmarks/capture_graph.py [FOLDER], where FOLDER keeps the pictures.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import stepscope


def timed(label, tensor, path, **options):
    began = time.perf_counter()
    stepscope.graph(tensor, path, **options)
    print(f"{label:44}{time.perf_counter() - began:6.2f} s")


def main(folder):
    config = LlamaConfig(
        num_hidden_layers=32,
        hidden_size=64,
        intermediate_size=128,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=128,
        use_cache=False,
    )
    model, tokens = LlamaForCausalLM(config), torch.randint(128, (2, 32))
    loss = model(tokens, labels=tokens).loss
    for form in ("dot", "svg", "png"):
        timed(f"32-layer Llama, {form}", loss, folder / f"llama.{form}", model=model)
    timed("32-layer Llama, svg, unfolded (for scale)", loss, folder / "all.svg", max_nodes=None)
    with stepscope.tag_modules(model):
        loss = model(tokens, labels=tokens).loss
    timed("32-layer Llama, tagged, svg", loss, folder / "tagged.svg", model=model)
    chain = torch.ones(2, requires_grad=True)
    for _ in range(100_000):
        chain = chain.sin()
    timed("chain of 100,000 nodes, svg", chain, folder / "chain.svg")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
