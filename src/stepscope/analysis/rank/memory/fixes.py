"""The usual ways to need less memory, each with what it would free.

A fix shrinks some blocks. The history is then added up again, since another moment may become
the peak.
"""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from stepscope.analysis.rank.memory.history import (
    ACTIVATIONS,
    GRADIENTS,
    PARAMETERS,
    STATE,
    TEMPORARIES,
    History,
    batch_blocks,
)
from stepscope.analysis.rank.memory.usage import MemoryFix
from stepscope.trace.intervals import Ints, Mask

_WORTHWHILE_SHARE = 0.03  # of the memory in use
_LOSS_CHUNKS = 8
_MOST_LOGIT_COPIES = 3  # the head's output, a cast, and a scaled or shifted copy
_SLIGHT_SHARE = 0.05
_NUMBER = re.compile(r"(?<![A-Za-z\d])\d+")


class _Saving(NamedTuple):
    kind: str
    fix: str
    level: Ints  # the bytes that it saves after each event


class _Layer(NamedTuple):
    name: str
    calls: int
    origins: list[bool]  # which are inside it


def find_fixes(
    history: History, kinds: Ints, event: int, *, replicas: int | None = None, trains: bool = True
) -> list[MemoryFix]:
    """`event` is the peak or the failure. The easiest come first."""
    if trains:
        savings = list(_in_training(history, kinds, event, replicas))
    else:
        batch = _shrunk(history, batch_blocks(history, kinds), 0.5)
        savings = [_Saving("smaller_batch", "halve the batch", batch)]
    model = _shrunk(history, np.isin(kinds, [PARAMETERS, GRADIENTS, STATE]), 0.5)
    savings += [_Saving("sharded_model", "shard the model over twice as many GPUs (FSDP)", model)]
    level = history.allocated
    failed_here = history.failed is not None and history.born[history.failed] == event
    fixes = []
    for kind, fix, saved in savings:
        frees = int(saved[event] if failed_here else level[event] - (level - saved).max())
        if frees >= max(_WORTHWHILE_SHARE * level[event], 1):
            fixes.append(MemoryFix(kind, fix, frees))
    return fixes


def _shrunk(history: History, blocks: Mask, share: float) -> Ints:
    return history.level_of((history.sizes * blocks * share).astype(np.int64))


def _in_training(
    history: History, kinds: Ints, event: int, replicas: int | None
) -> Iterator[_Saving]:
    if history.dropped is not None:
        fix = (
            "release the blocks that await another stream: in place of record_stream, keep each "
            "tensor until current_stream().wait_stream(side), as FSDP2 does"
        )
        waiting = dataclasses.replace(history, born=history.dropped)
        yield _Saving("prompt_releases", fix, waiting.level_of(history.sizes))

    copies = (kinds == TEMPORARIES) & history.of_origins("in_foreach")
    fix = "pass fused=True to the optimizer, which then needs no copy of all parameters"
    yield _Saving("fused_optimizer", fix, _shrunk(history, copies, 1))
    yield from _chunked_loss(history, kinds)
    yield from _checkpointing(history, kinds, event)

    fix = "keep the optimizer's state in 8 bits, or shard it over twice as many GPUs"
    if replicas and replicas > 1:
        fix = f"shard the optimizer's state over the {replicas} ranks (ZeroRedundancyOptimizer)"
    level = _shrunk(history, kinds == STATE, 1 - 1 / max(replicas or 0, 2))
    yield _Saving("sharded_optimizer", fix, level)

    # Accumulating keeps the gradients alive through the forward pass too.
    gradients = _shrunk(history, kinds == GRADIENTS, 1)
    most = gradients.max() or history.sizes[kinds == PARAMETERS].sum()
    level = _shrunk(history, batch_blocks(history, kinds), 0.5) - (most - gradients)
    yield _Saving("smaller_batch", "halve the batch and accumulate gradients over two", level)


def _chunked_loss(history: History, kinds: Ints) -> Iterator[_Saving]:
    of_batch, sizes = batch_blocks(history, kinds), history.sizes
    in_loss = of_batch & history.of_origins("in_loss")
    if not in_loss.any():
        return
    largest = np.flatnonzero(in_loss)[sizes[in_loss].argmax()]
    logits = of_batch & np.isin(sizes, [sizes[largest], sizes[largest] // 2])  # or in 16 bits
    alive = history.alive_at(int(history.born[largest]))
    if np.count_nonzero(logits & alive & ~in_loss) > _MOST_LOGIT_COPIES:
        logits &= in_loss  # the layers' own activations have that size too
    origin = history.origins[history.origin[largest]]
    where = f" at {place}" if (place := origin.region or origin.line) else ""
    fix = (
        f"compute the last layer and the loss{where} in {_LOSS_CHUNKS} checkpointed chunks, "
        "or with a fused linear cross-entropy"
    )
    yield _Saving("chunked_loss", fix, _shrunk(history, logits, 1 - 1 / _LOSS_CHUNKS))


def _checkpointing(history: History, kinds: Ints, event: int) -> Iterator[_Saving]:
    saved = (kinds == ACTIVATIONS) & ~history.of_origins("in_loss")
    if history.failed is None:  # by the peak, the backward pass may have freed the last layer's
        event = int(_shrunk(history, saved, 1).argmax())
    alive = saved & history.alive_at(event)
    if not (layer := _repeated_module(history, alive) or _numbered_region(history, alive)):
        return
    blocks, calls = saved & np.array(layer.origins)[history.origin], layer.calls
    sizes = history.sizes[blocks & history.alive_at(event)]
    one_call = sizes.sum() / calls
    # Each call keeps its input, taken to be of the commonest size that matters.
    common = Counter(sizes[sizes >= min(_SLIGHT_SHARE * one_call, sizes.max()) / 4].tolist())
    kept = max(common, key=lambda size: (common[size], -size)) / one_call
    # The call that is running, forward or backward, holds as much as before.
    others = np.ceil(_shrunk(history, blocks, 1) / one_call - _SLIGHT_SHARE) - 1
    level = (others.clip(0) * one_call * max(1 - kept, 0)).astype(np.int64)
    # A failure may have come before the last of them.
    repeats = f"each of the {calls} repeats" if history.failed is None else "every repeat"
    yield _Saving("checkpointing", f"checkpoint {repeats} of {layer.name}", level)


def _numbered_region(history: History, blocks: Mask) -> _Layer | None:
    """The regions that differ only in a number, as in "layers.3", and hold most of these blocks."""
    totals: Counter[str] = Counter()
    regions = defaultdict(set)
    for origin, total in enumerate(np.bincount(history.origin[blocks], history.sizes[blocks])):
        for path in accumulate(history.origins[origin].path.split("/"), "{}/{}".format):
            if total and _NUMBER.search(path.rpartition("/")[2]):
                totals[_NUMBER.sub("*", path)] += int(total)
                regions[_NUMBER.sub("*", path)].add(path)
    repeated = [name for name in totals if len(regions[name]) > 1]
    if not (name := max(repeated, key=lambda name: (totals[name], -len(name)), default=None)):
        return None
    inside = [f"{_NUMBER.sub('*', o.path)}/".startswith(f"{name}/") for o in history.origins]
    return _Layer(name.rpartition("/")[2], len(regions[name]), inside)


def _repeated_module(history: History, blocks: Mask) -> _Layer | None:
    """The layer that holds most of these blocks, and how many of its calls do.

    Every call of a layer leaves a block at each of its stacks. The modules around it have stacks
    that left one block, as an embedding does, or else nothing beside that layer.
    """
    counts = np.bincount(history.origin[blocks])
    totals = np.bincount(history.origin[blocks], history.sizes[blocks])
    inside = np.flatnonzero(counts)
    path: tuple[str, ...] = ()
    while (repeated := inside[counts[inside] > 1]).size:
        by_count = repeated[np.argsort(counts[repeated])]
        reached = totals[by_count].cumsum() > _SLIGHT_SHARE * totals[repeated].sum()
        calls = int(counts[by_count[reached.argmax()]])
        children: Counter[tuple[str, ...]] = Counter()
        for origin in repeated:
            if len(modules := history.origins[origin].modules) > len(path):
                children[modules[: len(path) + 1]] += int(totals[origin])
        child, held = max(children.items(), key=lambda item: item[1], default=((), 0))
        once = totals[inside].sum() - totals[repeated].sum()
        is_wrapper = held >= (1 - _SLIGHT_SHARE) * totals[repeated].sum()
        if path and not is_wrapper and once <= _SLIGHT_SHARE * totals[repeated].sum() / calls:
            is_inside = [origin.modules[: len(path)] == path for origin in history.origins]
            return _Layer(path[-1], calls, is_inside)
        if not child:
            break
        path = child
        inside = np.array([o for o in inside if history.origins[o].modules[: len(path)] == path])
    return None
