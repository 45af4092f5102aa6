"""Tunes public scripts, beside train-doctor, and checks each patch by the script's own output.

FOLDER holds the repositories, with their data prepared: makemore 988aa59, minGPT 37baab7, nanoGPT
3adf61e, pytorch's examples 77f55b9 and cleanrl fe8d8a0. Only copies of them are run. This Python
needs their packages, and train-doctor. Prints a Markdown table.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory

# The folder, the command, and how the lines begin that it prints at a fixed interval of steps.
SCRIPTS = {
    "makemore": ("makemore", "makemore.py -i names.txt -o out --num-workers 0", "step "),
    "minGPT": ("minGPT", "projects/adder/adder.py --trainer.num_workers=0", "iter_dt"),
    "word_language_model": (
        "examples/word_language_model",
        "main.py --model Transformer --use-optimizer --lr 1e-3 --batch_size 4 --log-interval 2",
        "| epoch",
    ),
    "dcgan": ("examples/dcgan", "main.py --dataset fake --batchSize 8 --ngf 32 --ndf 32", "[0/"),
    "nanoGPT": (
        "nanoGPT",
        "train.py config/train_shakespeare_char.py --device=cpu --compile=False --eval_iters=1 "
        "--block_size=64 --batch_size=12 --n_layer=4 --n_head=4 --n_embd=128 --log_interval=2",
        "iter ",
    ),
    "ppo": ("cleanrl", "cleanrl/ppo.py --no-cuda", "SPS"),
    "regression": ("examples/regression", "main.py", None),
}
ENVIRONMENT = {**os.environ, "PYTHONPATH": ".", "PYTHONUNBUFFERED": "1"}
LAUNCHES, TURNS, TURN_S = 3, 12, 0.4


def own_paces(folder, command, prefix):
    """Yields the seconds between the script's progress lines in each turn, and stops it between."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "start_new_session": True}
    with subprocess.Popen(
        [sys.executable, *command], cwd=folder, env=ENVIRONMENT, **options
    ) as job:
        progress = (line for line in job.stdout if line.startswith(prefix.encode()))
        try:
            list(islice(progress, 4))
            while True:
                os.killpg(job.pid, signal.SIGCONT)
                next(progress)
                start, count = time.monotonic(), 0
                while (seconds := time.monotonic() - start) < TURN_S:
                    next(progress)
                    count += 1
                os.killpg(job.pid, signal.SIGSTOP)
                yield seconds / count
        finally:
            os.killpg(job.pid, signal.SIGKILL)


def own_gain(folder, patch, command, prefix):
    """The two versions take short turns, since a shared machine's speed drifts within seconds."""
    patched = shutil.copytree(folder, folder.with_name("patched"))
    subprocess.run(["patch", "-sp1", "-i", patch], cwd=patched, check=True)
    ratios = []
    for _ in range(LAUNCHES):
        old, new = (own_paces(each, command, prefix) for each in (folder, patched))
        with closing(old), closing(new):
            ratios.append(median(next(old) / next(new) for _ in range(TURNS)))
    return f"{geometric_mean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def timed(folder, *command):
    start = time.monotonic()
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True)
    print(done.stdout, file=sys.stderr)
    return done, f"{time.monotonic() - start:.0f} s"


def row(name, folder, budget):
    command, prefix = SCRIPTS[name][1].split(), SCRIPTS[name][2]
    tune = ["-m", "stepscope", "tune", "--json", f"--budget={budget}", "--out=../tuning", "--"]
    done, took = timed(folder, sys.executable, *tune, *command)
    result = json.loads(done.stdout or "{}")
    kept = ", ".join(trial["name"] for trial in result.get("trials", []) if trial["kept"])
    stated = own = "–"
    if kept:
        print(Path(result["patch"]).read_text(), file=sys.stderr)
        low, high = result["speedup"]
        stated = f"{result['baseline_ms'] / result['tuned_ms']:.2f} ({low:.2f} to {high:.2f})"
        own = own_gain(folder, result["patch"], command, prefix)
    doctor = [str(Path(sys.executable).with_name("train-doctor")), "fix", "--no-card", "--quiet"]
    theirs, their_time = timed(folder, *doctor, "--steps=20", "--", sys.executable, *command)
    verdict = next(iter(theirs.stdout.strip().splitlines()), f"status {theirs.returncode}")
    return [
        name,
        kept or ("nothing" if result else "refused"),
        stated,
        own,
        took,
        verdict,
        their_time,
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scripts", nargs="+", choices=SCRIPTS, default=SCRIPTS)
    parser.add_argument("--budget", type=int, default=900)
    options = parser.parse_args()
    print("| Script | Kept | Stated | By its own clock | Took | train-doctor | Took |")
    print("| --- | --- | --- | --- | ---: | --- | ---: |")
    for name in options.scripts:
        with TemporaryDirectory() as scratch:
            folder = shutil.copytree(options.folder / SCRIPTS[name][0], Path(scratch, "script"))
            print("|", " | ".join(row(name, folder, options.budget)), "|", flush=True)


if __name__ == "__main__":
    main()
