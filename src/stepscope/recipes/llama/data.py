"""Each rank's tokens for each step. A batch depends on the step alone, so resuming is exact."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from stepscope.common.errors import InputError
from stepscope.recipes.llama.options import SIZES, TrainOptions


def open_tokens(path: Path, raw_dtype: str, least: int) -> NDArray[Any]:
    try:
        tokens: NDArray[Any] = (
            np.load(path, mmap_mode="r")
            if path.suffix == ".npy"
            else np.memmap(path, dtype=raw_dtype, mode="r")
        )
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path}: cannot read token ids: {error}") from None
    if tokens.dtype.kind not in "iu":
        raise InputError(f"{path}: token ids must be integers, not {tokens.dtype}")
    if tokens.size < least:
        raise InputError(f"{path}: holds {tokens.size} tokens, and one sequence needs {least}")
    return tokens.reshape(-1)


class StepBatches(Dataset[torch.Tensor]):
    """Item `n` is all that a rank trains on in step `n`: rows of `seq_len + 1` token ids."""

    def __init__(
        self, options: TrainOptions, rank: int, world_size: int, delay_ms: float = 0
    ) -> None:
        self.options = options
        self.rank = rank
        self.world_size = world_size
        self.delay_ms = delay_ms
        self.vocabulary = SIZES[options.size].vocabulary
        self.tokens = None
        if options.tokens:
            self.tokens = open_tokens(options.tokens, options.token_dtype, options.seq_len + 1)

    def __getitem__(self, step: int) -> torch.Tensor:
        if self.delay_ms:
            time.sleep(self.delay_ms / 1000)
        rows = self.options.batch_size * self.options.accumulate
        first = (step * self.world_size + self.rank) * rows
        return torch.from_numpy(np.stack([self._row(first + row) for row in range(rows)]))

    def _row(self, number: int) -> NDArray[np.int64]:
        length = self.options.seq_len
        if self.tokens is None:
            # Zipf's law, as in text, leaves the model something to learn.
            generator = np.random.default_rng([self.options.seed, number])
            return generator.zipf(1.3, length + 1) % self.vocabulary
        start = number % ((len(self.tokens) - 1) // length) * length
        row = np.array(self.tokens[start : start + length + 1], dtype=np.int64)
        if row.min() < 0 or row.max() >= self.vocabulary:
            raise InputError(
                f"{self.options.tokens}: has token ids from {row.min()} to {row.max()}, "
                f"but the vocabulary of --size {self.options.size} is {self.vocabulary}"
            )
        return row
