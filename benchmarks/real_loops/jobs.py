"""Jobs in TRL and Ray that keep their own counts: `jobs.py NAME [FIX_ID]` writes own.json."""

import json
import random
import sys
import time
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainerCallback

WORDS = ["<pad>", "<eos>", "<unk>", *(f"w{number}" for number in range(509))]
STEPS = 48
QUIETLY = {
    "output_dir": "trainer",
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "max_steps": STEPS,
    "report_to": "none",
    "save_strategy": "no",
    "logging_strategy": "no",
    "disable_tqdm": True,
}
steps = [{"tokens": 0, "generated": 0}]


def end_step():
    steps[-1]["end_ns"] = time.time_ns()
    steps.append({"tokens": 0, "generated": 0})


class Clock(TrainerCallback):
    def on_optimizer_step(self, *_, **__):
        end_step()


def llama(width, layers):
    torch.manual_seed(0)
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    return LlamaForCausalLM(LlamaConfig(vocab_size=512, num_attention_heads=4, **sizes, **ids))


def shared(column, lengths):
    """What both of TRL's trainers take."""
    from datasets import Dataset

    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "eos_token": "<eos>"}
    texts = [" ".join(random.choices(WORDS[3:], k=length)) for length in lengths]
    return {
        "train_dataset": Dataset.from_dict({column: texts}),
        "processing_class": PreTrainedTokenizerFast(tokenizer_object=words, **special),
        "callbacks": [Clock()],
    }


def sft(fix):
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    class Counting(SFTTrainer):
        def training_step(self, model, inputs, *rest):
            steps[-1]["tokens"] += int(inputs["attention_mask"].sum())
            return super().training_step(model, inputs, *rest)

    order = {None: "random", "group_by_length": "group_by_length"}[fix]
    options = SFTConfig(per_device_train_batch_size=6, train_sampling_strategy=order, **QUIETLY)
    data = shared(
        "text", [min(200, int(random.lognormvariate(3.7, 0.6))) for _ in range(6 * STEPS)]
    )
    lora = LoraConfig(target_modules="all-linear")
    Counting(llama(160, 2), args=options, peft_config=lora, **data).train()


def grpo(fix):
    from trl import GRPOConfig, GRPOTrainer

    class Counting(GRPOTrainer):
        def compute_loss(self, model, inputs, *rest, **named):
            steps[-1]["tokens"] += int(
                inputs["prompt_mask"].sum() + inputs["completion_mask"].sum()
            )
            return super().compute_loss(model, inputs, *rest, **named)

    def reward(completion_ids, **_):
        steps[-1]["generated"] += sum(map(len, completion_ids))
        return [float(sum(ids) % 7) for ids in completion_ids]

    uses = {None: 1, "reuse_rollouts": 2}[fix]
    options = GRPOConfig(
        num_generations=4, max_completion_length=40, num_iterations=uses, **QUIETLY
    )
    Counting(llama(96, 2), reward, options, **shared("prompt", [12] * 4 * STEPS)).train()


def ray_actors(fix):
    import ray

    @ray.remote
    class Generator:
        def __init__(self):
            self.model = llama(96, 2)

        def generate(self):
            return self.model.generate(torch.randint(3, 512, (8, 8)), max_new_tokens=64)

        def load_weights(self, weights):
            self.model.load_state_dict(weights)

    @ray.remote
    class Learner:
        def __init__(self):
            self.model = llama(96, 2)
            self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-6)

        def train(self, ids, uses):
            for rows in ids[:, :24].split(4) * uses:
                self.model(input_ids=rows, labels=rows).loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
            return self.model.state_dict()

    ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    generator, learner = Generator.remote(), Learner.remote()
    uses = {None: 1, "reuse_rollouts": 2}[fix]
    for _ in range(STEPS):
        ids = ray.get(generator.generate.remote())
        weights = ray.get(learner.train.remote(ids, uses))
        steps[-1].update(tokens=8 * 24 * uses, generated=int((ids[:, 8:] > 0).sum()))
        end_step()
        ray.get(generator.load_weights.remote(weights))
    time.sleep(1)  # Ray kills its actors without notice
    ray.shutdown()


if __name__ == "__main__":
    random.seed(0)
    globals()[sys.argv[1]](sys.argv[2] if sys.argv[2:] else None)
    Path("own.json").write_text(json.dumps(steps[:-1]))
