"""The form of a finding."""

from dataclasses import dataclass, field
from typing import Any

WORTHWHILE_SHARE = 0.03  # of a step


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: str
    ranks: list[int]
    saving_ms: float | None  # a step; None where the finding is a risk, not a cost
    message: str
    evidence: str
    fix: str
    details: dict[str, Any] = field(default_factory=dict)  # the evidence as data
    saving_from: str = "estimate"  # or "replay"


def largest_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: -(finding.saving_ms or 0))
