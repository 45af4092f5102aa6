"""The public edge, where a typed document becomes plain dicts and lists."""

from typing import Any

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from stepscope.analysis.documents.report import Report


def as_plain(document: Struct) -> dict[str, Any]:
    if isinstance(document, Report):
        document = replace(document, findings=[each.public() for each in document.findings])
    plain: dict[str, Any] = to_builtins(document)
    plain.pop("lead", None)
    if meter := plain.get("meter"):
        for entry in (meter, *meter["ranks"]):
            entry |= {f"{name}_per_s": rate for name, rate in entry.pop("rates").items()}
            entry |= entry.pop("metrics")
    plain.update(plain.pop("metrics", {}))
    return plain
