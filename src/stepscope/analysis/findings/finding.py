"""A finding as data: a cause, its evidence and its fix."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from stepscope.analysis.findings.evidence import Where
from stepscope.analysis.replay.changes import Change

CHANGES_NUMERICS, CHANGES_ROUNDING = "Changes numerics.", "Changes numerics slightly."


class Shares(NamedTuple):
    """What real fixes gain, as shares of the modelled gain. docs/report.md has the evidence."""

    low: float
    likely: float
    high: float


USUAL_SHARES = Shares(0.6, 1, 1)


class Fix(Struct, frozen=True):
    """What to do about a finding. Code tells fixes apart by their fields, never by their text."""

    id: str
    text: str
    title: str = "Fixing that"  # opens the verdict's "... would save"
    is_next_step: bool = False  # it records more, and saves nothing by itself
    once_compiled: "Fix | None" = None  # if it compiles the model: what is left of it after that

    def __add__(self, other: "Fix") -> "Fix":
        """Joins two fixes under the first one's id."""
        return self if other == self else replace(self, text=f"{self.text} {other.text}")


class Finding(Struct, frozen=True, kw_only=True):
    kind: str
    ranks: list[int]
    # A step; None for a risk or a next step. A finder gives what the fix gains if it does all
    # that it is assumed to, and the pipeline makes that the likely gain.
    saving_ms: float | None
    saving_range_ms: list[float] | None = None  # low and high
    message: str
    evidence: Sequence[str | Where]  # the most telling clause comes first
    fix: Fix
    details: Struct  # the evidence as data; each kind declares its own
    saving_from: str = "estimate"  # "estimate" or "replay"
    assumption: str | None = None  # what the saving takes the fix to do

    # The rest is not in the JSON.
    problem: str = ""  # completes the verdict's "... of it goes to"
    shares: Shares = USUAL_SHARES
    spares_the_host: bool = True  # else its fix leaves the host as much to do as before
    lost_ms: float = 0  # what the cause costs a step, where that differs from the saving
    floor_ms: float = 0  # the shortest step that this fix allows, as what it leaves takes so long
    headline: str = ""  # opens the verdict
    priority: int = 0  # a higher one is listed first, whatever it saves
    cause: str | None = None  # a key of `CAUSES`, or a part of the breakdown
    topic: object = None  # tells findings of one kind apart
    change: Change | None = None  # the fix, for the replay to price
    names: tuple[str, ...] = ()  # of the events that are its evidence
    metered: bool = False  # meter logs show it, as a trace could have
    since_step: int | None = None  # if it began in mid-run, so that no replay can price it
    latent: bool = False  # it is only planned, as it may set the pace after another fix

    def public(self) -> dict[str, Any]:
        """Returns its entry in the report's JSON."""
        fields = self.__struct_fields__
        entry = {name: getattr(self, name) for name in fields[: fields.index("problem")]}
        evidence = "; ".join(map(str, self.evidence))
        return entry | {"evidence": evidence, "fix": self.fix.text, "fix_id": self.fix.id}
