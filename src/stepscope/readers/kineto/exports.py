"""Splits a file that `stepscope export` wrote into the traces that it was made from."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec
import polars as pl

from stepscope.common.errors import InputError
from stepscope.readers.limits import check_traces
from stepscope.trace import export_schema
from stepscope.trace.export_schema import ExportedWindow, WorkLabels
from stepscope.trace.schema import DEVICE, HOST, MARKS, MEMORY, WAITS, Trace, conform

_CAPTURES = Annotated[list[ExportedWindow], msgspec.Meta(min_length=1)]
_STEPS = dict.fromkeys(export_schema.ExportedStep.__struct_fields__, pl.Int64()) | {
    "excluded": pl.Boolean()
}


def split(whole: Trace, properties: dict[str, object]) -> list[Trace]:
    """`whole` has the tables of all captures, each with a `process` column."""
    source = whole.identity.source
    version = properties.get(export_schema.VERSION_KEY, export_schema.VERSION)
    if version != export_schema.VERSION:
        raise InputError(f"{source}: an export in format {version!r}; upgrade stepscope to read it")
    try:
        captures = msgspec.convert(properties[export_schema.CAPTURES_KEY], _CAPTURES, str_keys=True)
    except msgspec.ValidationError as error:
        raise _damaged(source, error) from None
    check_traces(source, len(captures) // 8, len(whole.host))  # a rank may have several
    return [_trace_of(capture, whole) for capture in captures]


def with_labels(source: str, work: pl.DataFrame) -> pl.DataFrame:
    """Gives work the kind, category, scope and FLOPs that its `labels` column spells out."""
    texts = [text for text in work["labels"].unique().cast(pl.String) if text]
    try:
        labels = [msgspec.json.decode(text, type=WorkLabels) for text in texts]
    except msgspec.DecodeError as error:
        raise _damaged(source, error) from None
    schema = {name: DEVICE[name] for name in WorkLabels.__struct_fields__}
    known = _frame(labels, schema).with_columns(labels=pl.Series(texts, dtype=pl.Categorical))
    work = work.join(known, on="labels", how="left", suffix="_source", maintain_order="left")
    return work.with_columns(
        pl.coalesce(f"{name}_source", pl.col(name).cast(dtype)).alias(name)
        for name, dtype in schema.items()
        if f"{name}_source" in work.columns
    )


def _trace_of(capture: ExportedWindow, whole: Trace) -> Trace:
    host, memory = (t.filter(process=capture.host_pid) for t in (whole.host, whole.memory))
    on_device = pl.col("process").eq_missing(capture.device_pid)

    def restored(column: str) -> pl.Expr:
        return pl.col(column).replace(capture.lanes)

    identity = {name: getattr(capture, name) for name in export_schema.IDENTITY}
    return Trace(
        identity=replace(whole.identity, rank=capture.rank, **identity),
        host=conform(host.with_columns(restored("thread")), HOST),
        device=conform(whole.device.filter(on_device).with_columns(restored("stream")), DEVICE),
        marks=_frame(capture.marks, dict(MARKS)),
        waits=conform(whole.waits.filter(on_device), WAITS),
        memory=conform(memory.with_columns(restored("thread")), MEMORY),
        device_lost=capture.device_lost,
        recorded_steps=_step_fields(capture.steps) if capture.steps else None,
        recorded_marker=capture.steps.pattern if capture.steps else None,
    )


def _step_fields(steps: export_schema.ExportedSteps) -> dict[str, Any]:
    fields = msgspec.structs.asdict(steps)
    del fields["pattern"]
    table = _frame(fields.pop("rows"), _STEPS)
    return {"table": table.with_columns(lost=pl.repeat(False, pl.len())), **fields}


def _frame(rows: list[Any], schema: dict[str, Any]) -> pl.DataFrame:
    return pl.DataFrame({name: [getattr(row, name) for row in rows] for name in schema}, schema)


def _damaged(source: str, error: Exception) -> InputError:
    return InputError(f"{source}: a damaged stepscope export ({error}); export it again")
