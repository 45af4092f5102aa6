"""Sets `stepscope run` beside a job's own counts, and then applies the report's first fix.

This Python needs trl, peft and ray. NANOGPT is a checkout of 3adf61e, with the character data
prepared. Ray asks cloud providers' addresses as it starts, so every job gets a network with only
loopback. Prints a Markdown table.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import stepscope

JOBS = str(Path(__file__).with_name("jobs.py").resolve())
APART = [
    *("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *(sys.executable, "-c"),
    "import os, sys, stepscope.launch.guard.network as network; network.bring_up_loopback()\n"
    "sys.exit(os.spawnv(os.P_WAIT, sys.executable, [sys.executable, *sys.argv[1:]]))",
]
NANOGPT = (
    "train.py config/train_shakespeare_char.py --device=cpu --compile=False --eval_iters=1 "
    "--block_size=96 --batch_size=8 --n_layer=4 --n_head=4 --n_embd=128 --max_iters=60"
)
STAMP = "\n    own.append({'end_ns': time.time_ns(), 'tokens': X.numel(), 'generated': 0})"
WITHOUT_DROPOUT = "dropout_p=self.dropout if self.training else 0", "dropout_p=0.0"


def command(name, fix, nanogpt):
    if name != "nanoGPT":
        return [JOBS, name, *filter(None, [fix])]
    shutil.copytree(nanogpt, ".", dirs_exist_ok=True)
    train, model, update = Path("train.py"), Path("model.py"), "scaler.step(optimizer)"
    stamped = train.read_text().replace(update, update + STAMP)
    train.write_text(f"import json; own = []\n{stamped}\njson.dump(own, open('own.json', 'w'))")
    if {None: False, "sdpa_without_dropout": True}[fix]:
        model.write_text(model.read_text().replace(*WITHOUT_DROPOUT))
    return NANOGPT.split()


def run(*arguments):
    """Returns the job's own steps, by number."""
    home = dict.fromkeys(["HOME", "RAY_TMPDIR"], str(Path.cwd())) | {"RAY_USAGE_STATS_ENABLED": "0"}
    Path("ray_bootstrap_config.yaml").touch()
    subprocess.run([*APART, *arguments], env=os.environ | home, stdout=sys.stderr, check=True)
    pairs = enumerate(pairwise(json.loads(Path("own.json").read_text())), 1)
    return {n: step | {"ns": step["end_ns"] - last["end_ns"]} for n, (last, step) in pairs}


def rate(steps, amount):
    return 1e9 * sum(each[amount] for each in steps) / sum(each["ns"] for each in steps)


def row(name, nanogpt, pairs):
    own = run("-m", "stepscope", "run", "--out=out", "--", *command(name, None, nanogpt))
    loaded = stepscope.load("out")
    report, excluded = loaded.report(), dict(loaded.sql("SELECT step, excluded FROM meter").rows())
    # The profiler starts as a step ends, and so before the job's own clock has ended it.
    numbers = [n for n in own if not excluded.get(n, True) and excluded.get(n + 1) != "overhead"]
    timed, meter = [own[n] for n in numbers], report["meter"]
    step_ms = meter["step_time_ms"]["mean"]
    first = next(each for each in report["findings"] if each["saving_range_ms"])
    errors = [step_ms * 1e6 * len(timed) / sum(each["ns"] for each in timed)]
    errors.append(meter["tokens_per_s"] / rate(timed, "tokens"))
    if generated := rate(timed, "generated"):
        errors.append(report["iteration"]["generated_tokens_per_s"] / generated)
    gains = []
    for number in range(pairs):
        fixes = [None, first["fix_id"]][:: -1 if number % 2 else 1]
        runs = {fix: list(run(*command(name, fix, nanogpt)).values())[3:] for fix in fixes}
        before, after = (rate(runs[fix], "tokens") for fix in (None, first["fix_id"]))
        gains.append(step_ms * (1 - before / after))
    return [
        name,
        f"{step_ms:.0f}",
        ", ".join(f"{ratio - 1:+.1%}" for ratio in errors),
        first["fix_id"],
        "{:.0f} to {:.0f}".format(*first["saving_range_ms"]),
        f"{median(gains):.0f} ({min(gains):.0f} to {max(gains):.0f})" if gains else "–",
    ]


def main():
    names = ["nanoGPT", "sft", "grpo", "ray_actors"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nanogpt", type=lambda path: Path(path).resolve())
    parser.add_argument("--jobs", nargs="+", choices=names, default=names)
    parser.add_argument("--pairs", type=int, default=3)
    options = parser.parse_args()
    print("| Job | Step, ms | Errors of step, tokens, generated | Fix | Range, ms | Gain, ms |")
    print("| --- | ---: | --- | --- | --- | --- |")
    for name in options.jobs:
        with TemporaryDirectory() as folder:
            os.chdir(folder)
            print("|", " | ".join(row(name, options.nanogpt, options.pairs)), "|", flush=True)


if __name__ == "__main__":
    main()
