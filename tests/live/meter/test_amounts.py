from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support.fake_clocks import Host

from stepscope import Meter
from stepscope.live.meter import step_record

IDS = torch.ones(4, 16, dtype=torch.int64)
IMAGES, LABELS = torch.ones(4, 3, 8, 8), torch.ones(4, dtype=torch.int64)
MASK = torch.arange(16) < torch.tensor([16, 4, 4, 4])[:, None]
ROLLOUT = {
    "prompt_ids": IDS[:, :4],
    "prompt_mask": MASK[:, :4],
    "completion_ids": IDS,
    "completion_mask": MASK,
}
PACKED_POSITIONS = torch.tensor([[*range(5), *range(4), *range(4), 0, 0, 0]])
Pair = namedtuple("Pair", "images labels")


@dataclass(slots=True)
class Example:
    pixels: torch.Tensor
    input_ids: torch.Tensor


@pytest.fixture
def amounts_of(monkeypatch):
    host = Host(monkeypatch)

    def one_second(batch, during=lambda: None, **counts):
        meter = Meter(warmup=0)
        with meter.step(batch, **counts):
            during()
            host.spend(1000)
        rates = [meter.summary()[f"{name}_per_s"] for name in ("samples", "tokens", "bytes")]
        return tuple(rate and round(rate) for rate in rates)

    return one_second


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        (IDS, (4, 64, 512)),
        ((IDS, IDS), (4, 64, 1024)),
        ({"labels": IDS[:, :2], "input_ids": IDS, "name": "a"}, (4, 64, 576)),
        (UserDict(inputs={"input_ids": IDS}), (4, 64, 512)),
        ([{"input_ids": IDS}, {"input_ids": IDS[:2, :8]}], (6, 80, 640)),
        ({"input_ids": IDS.flatten()}, (None, 64, 512)),
        ((IDS, IDS.numpy()), (4, 64, 1024)),
        ({"input_ids": IDS, "attention_mask": MASK}, (4, 28, 576)),
        ({"input_ids": IDS.numpy(), "attention_mask": 2 * MASK.numpy()}, (4, 28, 1024)),
        ({"input_ids": IDS, "attention_mask": MASK.float()}, (4, 64, 768)),
        ([{"input_ids": IDS, "attention_mask": mask} for mask in (MASK, ~MASK)], (8, 64, 1152)),
        ({"chosen_input_ids": IDS, "rejected_input_ids": IDS[:, :8]}, (8, 96, 768)),
        (ROLLOUT, (4, 28 + 16, 720)),
        ({"input_ids": IDS[:1], "cu_seq_lens_q": torch.tensor([0, 5, 9, 16])}, (3, 16, 160)),
        ({"input_ids": IDS[:1], "position_ids": PACKED_POSITIONS}, (3, 16, 256)),
        (Pair(IMAGES, LABELS), (4, None, 3104)),
        ((IMAGES, IDS), (4, None, 3584)),
        (Example(IMAGES, IDS), (4, 64, 3584)),
        (np.ones((4, 16), np.int32), (4, 64, 256)),
        ((torch.ones(3, 2), torch.ones(5, 2)), (None, None, 64)),
        (torch.nested.nested_tensor([IDS[0], IDS[0, :5]], layout=torch.jagged), (2, 21, 168)),
        (torch.ones(()), (None, None, 4)),
        (torch.ones(0, 4), (0, None, 0)),
        (["some", "text"], (None, None, None)),
    ],
)
def test_amounts_come_from_shapes(amounts_of, batch, expected):
    assert amounts_of(batch) == expected


def test_given_counts_replace_the_batch_s_own(amounts_of):
    assert amounts_of(IDS, tokens=np.int64(50), samples=7, amounts={"bytes": 9}) == (7, 50, 9)


def test_a_count_keeps_the_value_that_it_had(amounts_of):
    count = torch.tensor(5)
    assert amounts_of(None, count.zero_, tokens=count) == (None, 5, None)


def test_a_batch_that_holds_itself_is_walked_once(amounts_of):
    batch = {"input_ids": IDS}
    batch["self"] = batch["again"] = batch
    assert amounts_of(batch) == (4, 64, 512)


def test_the_share_of_padding_is_that_of_all_tokens_together():
    meter = Meter(warmup=0, flops=False)
    for rows in (1, 4, 4):
        with meter.step({"input_ids": IDS[:rows], "attention_mask": MASK[:rows]}):
            pass
        if rows == 1:
            assert meter.summary()["padding_fraction"] == 0
    summary = meter.summary()
    assert summary["padding_fraction"] == {2: 36 / 80, 3: 72 / 144}[summary["timed_steps"]]


def test_values_that_are_read_late_as_on_a_gpu_give_the_same_amounts(amounts_of, monkeypatch):
    monkeypatch.setattr(step_record, "_readable", lambda tensor: tensor)
    assert amounts_of({"input_ids": IDS, "attention_mask": MASK})[:2] == (4, 28)
    assert amounts_of({"input_ids": IDS[:1], "position_ids": PACKED_POSITIONS})[:2] == (3, 16)
