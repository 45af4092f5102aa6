"""Each fix's edit, from a real survey: how it reads, that it runs, and that it trains the same."""

import os

import pytest
from support.trials import TRANSFORMER, Checker, changed, edited, job_of

from stepscope.tuning import edits
from stepscope.tuning.edits import NoEditError
from stepscope.tuning.numerics import judge

GAN = """\
from torch import nn, optim, randn, zeros
from torch.utils.data import DataLoader


class Endless:
    def __init__(self, data, **options):
        self.loader = DataLoader(data, shuffle=True, **options)


def make_critic():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 1))


def initialize(module):
    for weights in module.parameters(recurse=False):
        nn.init.normal_(weights, std=0.3)


señal = "é"; artist = nn.ConvTranspose2d(3, 2, 4).to("cpu")
artist.apply(initialize)
critic, losses = make_critic(), []
settings = {"lr": 0.01, "fused": False}
first = optim.Adam(critic.parameters(), **settings)
second = optim.SGD((p for p in artist.parameters()),
                   lr=0.01, foreach=True)
unused = DataLoader(zeros(3))
for real in Endless(randn(16, 2, 4, 4), batch_size=4, num_workers=0).loader:
    fake = artist(randn(4, 3, 1, 1))
    loss = (critic(fake.detach()) - critic(real)).mean()
    critic.zero_grad()
    loss.backward()
    first.step()

    # The artist's turn
    (-critic(fake)).mean().backward()  # at once
    second.step()
    artist.zero_grad()
"""
TUNED_GAN = changed(
    GAN,
    *("from torch import", "import torch\nfrom torch import"),
    *("(initialize)\n", "(initialize)\nartist.to(memory_format=torch.channels_last)\n"),
    *("(), []\n", "(), []\ncritic.to(memory_format=torch.channels_last)\n"),
    *("**settings", '**{**settings, "fused": True}'),
    *("foreach=True", "foreach=None, fused=True"),
    *("num_workers=0", "num_workers=2"),
)
TRAINERS = """\
import torch, transformers

config = transformers.LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
)
model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (32, 8))]
arguments = transformers.TrainingArguments("out", max_steps=3, optim="adamw_torch", use_cpu=True)
transformers.Trainer(model, arguments, train_dataset=rows).train()
"""
LIGHTNING = """\
import lightning, torch


class Learner(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.attend = torch.nn.MultiheadAttention(8, 2)

    def training_step(self, x):
        y, _ = self.attend(x, x, x)
        return y.square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(32, 4, 8), 4, False, None, None, 0)


lightning.Trainer(max_steps=3, logger=False, accelerator="cpu").fit(Learner())
"""


@pytest.fixture(scope="module")
def check_trainer(tmp_path_factory):
    checker = Checker(
        tmp_path_factory, "from transformers import Trainer, LlamaModel; import lightning"
    )
    yield checker
    checker.close()


def tuned(check, script, *names):
    """The script with these fixes, which must leave its training the same."""
    base, survey, folder = check(script)
    os.chdir(folder)
    text = edited(job_of(survey), *names)
    numerics, found = judge(base, check(text)[0], lambda: base)
    assert numerics in ("identical", "close"), found
    return text.decode()


def test_a_plain_loop_keeps_its_line_endings(check):
    script = TRANSFORMER.replace("\n", "\r\n")

    text = tuned(check, script, "workers", "prefetch", "bf16", "fused-optimizer", "threads")

    assert text == changed(
        TRANSFORMER,
        *("model = ", "torch.set_num_threads(2)\nmodel = "),
        *("1e-3", "1e-3, fused=True"),
        *("shuffle=True", "shuffle=True, num_workers=2, prefetch_factor=4"),
        *(
            "    logits =",
            '    with torch.autocast("cpu", dtype=torch.bfloat16):\n        logits =',
        ),
        *("    loss =", "        loss ="),
    ).replace("\n", "\r\n")


def test_autocast_ends_with_the_loss(check):
    script = changed(TRANSFORMER, "    loss.backward()", "    upcoming = 1\n    loss.backward()")

    assert "\n    upcoming = 1\n" in tuned(check, script, "bf16")


def test_two_models_with_arguments_that_are_handed_on(check):
    assert tuned(check, GAN, "workers", "fused-optimizer", "channels-last") == TUNED_GAN


def test_each_backward_pass_stays_outside_autocast(check, monkeypatch):
    _, survey, folder = check(GAN)
    monkeypatch.chdir(folder)

    text = edited(job_of(survey), "bf16", "compile").decode()

    assert "artist.apply(initialize)\nartist.compile()\n" in text
    assert text.endswith("""
    with torch.autocast("cpu", dtype=torch.bfloat16):
        fake = artist(randn(4, 3, 1, 1))
        loss = (critic(fake.detach()) - critic(real)).mean()
    critic.zero_grad()
    loss.backward()
    first.step()

    # The artist's turn
    with torch.autocast("cpu", dtype=torch.bfloat16):
        step_loss = (-critic(fake)).mean()
    step_loss.backward()  # at once
    second.step()
    artist.zero_grad()
""")


def test_the_trainer_of_transformers_gets_arguments(check_trainer):
    text = tuned(check_trainer, TRAINERS, "workers", "bf16", "fused-optimizer", "fused-attention")

    assert text == changed(
        TRAINERS,
        *('"eager")\n', '"eager")\nmodel.set_attn_implementation("sdpa")\n'),
        *('"adamw_torch"', '"adamw_torch_fused"'),
        *("use_cpu=True", "use_cpu=True, dataloader_num_workers=2, bf16=True"),
    )


def test_lightning_is_edited_in_its_hooks(check_trainer):
    text = tuned(check_trainer, LIGHTNING, "workers", "bf16", "fused-optimizer", "fused-attention")

    assert text == changed(
        LIGHTNING,
        *("None, 0)", "None, 2)"),
        *("x, x, x", "x, x, x, need_weights=False"),
        *("self.parameters()", "self.parameters(), fused=True"),
        *('"cpu"', '"cpu", precision="bf16-mixed"'),
    )


def test_a_mapping_that_may_hold_the_argument_elsewhere_and_a_scaler(check):
    script = changed(
        TRANSFORMER,
        *(
            "optimizer = ",
            'extra, scaler = {}, torch.GradScaler("cpu", enabled=False)\noptimizer = ',
        ),
        *("lr=1e-3", "**extra"),
        *("loss.backward()", "scaler.scale(loss).backward()"),
    )

    text = tuned(check, script, "fused-optimizer", "bf16")

    assert '**{**extra, "fused": True})' in text
    assert "\n    scaler.scale(loss).backward()" in text


def test_a_model_with_no_name_gets_no_edit(check, monkeypatch):
    script = changed(TRANSFORMER, "model = nn.", "model = [nn.", "32, 50))", "32, 50))][0]")
    _, survey, folder = check(script)
    monkeypatch.chdir(folder)

    with pytest.raises(NoEditError, match="no name of its own"):
        edited(job_of(survey), "compile")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("f()", "f(n=1)"),
        ("f(a,)", "f(a, n=1,)"),
        ("f(x for x in y)", "f((x for x in y), n=1)"),
        ("f(a, n = 0)  # why", "f(a, n = 1)  # why"),
        ("f(a,\n  b)", "f(a,\n  b,\n  n=1)"),
        ("f(\n\ta, b\n)", "f(\n\ta, b, n=1\n)"),
        ("f(\n  a,\n  b  # why\n)", "f(\n  a,\n  b,  # why\n  n=1\n)"),
        ("f(\n  a,\n  b,  # why\n  # c,\n)", "f(\n  a,\n  b,  # why\n  n=1,\n  # c,\n)"),
    ],
)
def test_a_new_argument_follows_the_layout_of_the_others(tmp_path, before, after):
    (tmp_path / "a.py").write_text(before)
    source = edits.read("a.py")
    call = source.module.body[0].body[0].value

    assert edits.apply([edits.Argument(source, call, "n", "1")]) == {"a.py": after.encode()}
