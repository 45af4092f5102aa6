import pytest
import torch

from stepscope.recipes.llama.model import NORM_EPSILON, Llama
from stepscope.recipes.llama.options import SIZES


def count_parameters(size):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in Llama(size).parameters())


@pytest.mark.parametrize(
    ("size", "published"),
    [("7b", 6_738_415_616), ("13b", 13_015_864_320), ("70b", 68_976_648_192)],
)
def test_big_sizes_have_llama_2s_parameter_counts(size, published):
    assert count_parameters(SIZES[size]) == published


def test_small_sizes_keep_their_parameter_counts():
    assert [count_parameters(SIZES[size]) for size in ("tiny", "1b")] == [524_928, 1_100_048_384]


def test_logits_match_transformers_given_the_same_weights():
    transformers = pytest.importorskip("transformers")
    size = SIZES["tiny"]
    assert size.kv_heads < size.heads
    torch.manual_seed(0)
    theirs = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=size.vocabulary,
            hidden_size=size.width,
            intermediate_size=size.mlp_width,
            num_hidden_layers=size.layers,
            num_attention_heads=size.heads,
            num_key_value_heads=size.kv_heads,
            rms_norm_eps=NORM_EPSILON,
        )
    )
    for parameter in theirs.parameters():  # large enough for positions and norms to matter
        torch.nn.init.normal_(parameter, mean=parameter.ndim == 1, std=0.1)
    ours = Llama(size)
    weights = {name.removeprefix("model."): value for name, value in theirs.state_dict().items()}
    ours.load_state_dict(weights)
    tokens = torch.randint(size.vocabulary, (2, 48))

    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=1e-4)
