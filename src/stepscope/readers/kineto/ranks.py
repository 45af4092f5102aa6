"""Tells whose a trace's events are: by its top-level keys, and by their processes and devices.

Any of the keys may be absent, or hold anything.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import polars as pl

from stepscope.common.errors import InputError
from stepscope.readers.kineto.mending import clip_overruns
from stepscope.trace import vocabulary
from stepscope.trace.columns import named, of_kind
from stepscope.trace.schema import MEMORY, WAITS, Identity, ProcessGroup, Trace, conform

Keys = dict[str, object]
_LABELLED = re.compile(r"(.*?)(\d{1,18})")  # a tool's label before the id, as in "[TP03] 4242"
_PROFILER_STEP = re.compile(r"^ProfilerStep#\d+$")


def identity_of(source: str, keys: Keys) -> Identity:
    """With no process and no device."""
    distributed = next(iter(_objects([keys.get("distributedInfo")])), {})
    rank, groups = _integer(distributed.get("rank")), _objects(distributed.get("pg_config"))
    sizes = {_integer(group.get("pg_size")) for group in groups}
    return Identity(
        source=source,
        rank=rank if rank is None or rank >= 0 else None,
        world_size=_integer(distributed.get("world_size")),
        group_size=sizes.pop() if len(sizes) == 1 else None,
        groups=tuple(filter(None, map(_group, groups))),
        host_name=_text(keys.get("host_name")),
        origin_ns=_integer(keys.get("baseTimeNanoseconds")) or 0,
    )


def listed_devices(keys: Keys) -> list[Keys]:
    return _objects(keys.get("deviceProperties") or keys.get("computeProperties"))


def _group(entry: Keys) -> ProcessGroup | None:
    listed, description = entry.get("ranks"), _text(entry.get("pg_desc")) or ""
    if description == "default_pg" or not isinstance(listed, list):
        return None
    ranks = [rank for rank in map(_integer, listed) if rank is not None and rank >= 0]
    is_whole = 1 < len(set(ranks)) == len(listed)
    return ProcessGroup(str(entry.get("pg_name")), description, tuple(ranks)) if is_whole else None


def _objects(value: object) -> list[Keys]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


def _integer(value: object) -> int | None:
    if isinstance(value, str) and re.fullmatch(r"-?\d{1,19}", value):
        value = int(value)
    return value if isinstance(value, int) and abs(value) < 1 << 62 else None


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and value else None


def split_devices(process: Trace, listed: list[Keys], counts: Counter[str]) -> Iterator[Trace]:
    """A trace a device. They share the host events."""
    host, memory = process.host, process.memory
    pids = host["process"]
    pid = pids.min() if pids.min() == pids.max() else pids.mode().min()
    identity = replace(process.identity, process=pid if isinstance(pid, int) else None)
    device = clip_overruns(process.device, host, counts)
    if device.is_empty():
        yield Trace(identity=identity, host=host.drop("process"), memory=conform(memory, MEMORY))
        return
    busy = device.group_by("process").agg(ns=(pl.col("end") - pl.col("start")).sum())
    busiest = busy.sort("ns", "process", descending=[True, False])["process"][0]
    for index in busy["process"].sort():
        own_host, own_memory = host, memory
        if len(busy) > 1:
            others = device.filter(pl.col("process") != index)["correlation"].implode()
            own_host = host.filter(~pl.col("correlation").is_in(others).fill_null(False))
            own_memory = memory.filter(pl.col("device_id").eq_missing(index) | ~pl.col("on_device"))
        ranked = identity if index == busiest else replace(identity, rank=None)
        yield Trace(
            identity=_on_device(ranked, index, listed),
            host=own_host.drop("process"),
            device=(device if len(busy) == 1 else device.filter(process=index)).drop("process"),
            waits=conform(process.waits.filter(process=index), WAITS),
            memory=conform(own_memory, MEMORY),
            shares_host=len(busy) > 1,
        )


def _on_device(identity: Identity, index: int, listed: list[Keys]) -> Identity:
    # ROCm's device ids need not index the list, but a node's devices are nearly always alike.
    alike = listed[0] if len({_text(each.get("name")) for each in listed}) == 1 else {}
    device = next((each for each in listed if _integer(each.get("id")) == index), alike)
    name, memory = _text(device.get("name")), _integer(device.get("totalGlobalMem"))
    return replace(identity, device_index=index, device=name, device_memory_bytes=memory)


def split_processes(whole: Trace, labels: Mapping[int, str], counts: Counter[str]) -> list[Trace]:
    """A trace a process, if a tool has merged several into the file.

    Every table has a `process` column; `labels` has the text of ids that are no numbers.
    """
    processes = _host_processes(whole.host)
    if len(processes) < 2:
        if _repeats_itself(whole.host):
            raise _inseparable(whole)
        return [whole]
    parts = {pid: _LABELLED.fullmatch(text) for pid, text in labels.items()}
    tags = {pid: found[1] for pid, found in parts.items() if found}
    ids = {pid: int(found[2]) for pid, found in parts.items() if found}
    device = whole.device.with_columns(owner=_owners(whole, processes, tags))
    counts["merged"] += len(processes)
    counts["ownerless"] += int((~whole.host["process"].is_in(processes)).sum())
    ranks = _ranks([tags.get(process, "") for process in processes])
    own_id = pl.col("process").replace(ids)
    traces = []
    for process, rank in zip(processes, ranks, strict=True):
        work = device.filter(owner=process).drop("owner")
        waits = whole.waits.filter(pl.col("process").is_in(work["process"].unique().implode()))
        traces.append(
            Trace(
                identity=replace(whole.identity, rank=rank),
                host=whole.host.filter(process=process).with_columns(own_id),
                device=work.with_columns(own_id),
                waits=waits.with_columns(own_id),
                memory=whole.memory.filter(process=process),
            )
        )
    return traces


def _host_processes(host: pl.DataFrame) -> list[int]:
    """By one kind of event, as some writers give another kind another process id."""
    if host["process"].min() != host["process"].max():
        for kind in ("operator", "api", "range"):
            if len(found := host["process"].filter(of_kind(host, kind)).unique()):
                return sorted(found)
    return []


def _repeats_itself(host: pl.DataFrame) -> bool:
    """Ranks in containers have the same ids, so merged they look like one that does all twice."""
    calls = host.select("name", "thread", "correlation")
    steps = calls.filter(of_kind(host, "range") & named(host, _PROFILER_STEP))
    if len(steps):
        return 2 * steps.select("name", "thread").n_unique() <= len(steps)
    launches = calls.filter(named(host, vocabulary.KERNEL_LAUNCH)).drop_nulls()
    return len(launches) > 0 and 2 * launches.n_unique(["name", "correlation"]) <= len(launches)


def _owners(whole: Trace, processes: list[int], tags: Mapping[int, str]) -> pl.Series:
    """The host process of each piece of device work."""
    work = whole.device.select("process", "correlation", "category")
    by_tag = {tags.get(process): process for process in processes}
    devices = work["process"].unique()
    if len(by_tag) == len(processes) and all(tags.get(d, d) in by_tag for d in devices):
        owners = {device: by_tag[tags[device]] for device in devices}
        return work["process"].replace_strict(owners, return_dtype=pl.Int64)
    calls = whole.host.select("process", "correlation", "name").filter(of_kind(whole.host, "api"))
    callers = calls.select("correlation", owner="process").drop_nulls().unique()
    if callers["correlation"].is_unique().all():
        owner = pl.col("owner")
        work = work.join(callers, on="correlation", how="left", maintain_order="left")
        found = work.select(owner.fill_null(owner.drop_nulls().mode().min().over("process")))
        if not found["owner"].null_count():
            return found["owner"]
    # Each process counts its launches alike. If the file has one after the other, that tells.
    launchers = _in_turn(calls.filter(pl.col("name") == pl.col("name").mode().first()))
    workers = _in_turn(work.filter(category="kernel"))
    if (sorted(launchers), sorted(workers)) == (processes, sorted(devices)) and (
        len(launchers) == len(workers)
    ):
        return work["process"].replace_strict(workers, launchers)
    raise _inseparable(whole)


def _in_turn(events: pl.DataFrame) -> list[int]:
    return events["process"].rle().struct["value"].to_list()


def _ranks(tags: list[str]) -> list[int | None]:
    """The number in which the labels differ; where several do, the place among the labels."""
    numbers = [tuple(map(int, re.findall(r"\d{1,7}", tag))) for tag in tags]
    if len(set(numbers)) < len(tags) or len(set(map(len, numbers))) > 1:
        return [None] * len(tags)
    varying = [column for column in zip(*numbers, strict=True) if len(set(column)) > 1]
    return list(varying[0] if len(varying) == 1 else map(sorted(numbers).index, numbers))


def _inseparable(whole: Trace) -> InputError:
    return InputError(
        f"{whole.identity.source}: several processes were merged into it, and it does not say "
        "whose each event is; pass the folder with the ranks' own traces"
    )
