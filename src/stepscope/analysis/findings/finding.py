"""A finding as data: a cause, its evidence and its fix."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from stepscope.analysis.replay.changes import Change
from stepscope.common.text import format_ms
from stepscope.trace.kernels.names import short_name

LEVELS = ("operator", "range", "line", "work")
_PREPOSITIONS = {"operator": "in ", "range": "within ", "line": "at "}
_NOTABLE_SHARE = 0.05  # of a cause's time, for a name to be given as its evidence
_LONGEST_KERNEL = 48  # characters

CHANGES_NUMERICS, CHANGES_ROUNDING = "Changes numerics.", "Changes numerics slightly."


class Place(Struct):
    """An operator, range, line or kernel in which time is lost, with its figures a step."""

    name: str
    ms: float
    count: float


class Where(Struct):
    """A clause of evidence that names the chief places of one level."""

    level: str
    places: list[Place]

    def __str__(self) -> str:
        names = (f"{_shown(place, self.level)} ({format_ms(place.ms)})" for place in self.places)
        return _PREPOSITIONS.get(self.level, "") + " and ".join(names)


def where(places: Mapping[str, list[Place]], levels: Iterable[str], ms: float) -> list[Where]:
    """Returns a clause for each level that has notable places. `ms` is the cause's whole time."""
    found, said = [], set()
    for level in levels:
        notable = [place for place in places[level][:2] if place.ms >= _NOTABLE_SHARE * ms]
        distinct = {_shown(place, level): place for place in notable[::-1]}
        if new := [place for place in distinct.values() if place.name not in said]:
            found.append(Where(level, new[::-1]))
        said |= {place.name for place in notable}
    return found


def times(count: float, noun: str, per_step: str, nouns: str = "") -> str:
    number = f"{count:,.0f}" if count >= 10 else f"{count:.2g}"
    return f"{number} {noun if number == '1' else nouns or noun + 's'} {per_step}"


def _shown(place: Place, level: str) -> str:
    if level != "work":
        return place.name
    short = short_name(place.name)
    return short if len(short) <= _LONGEST_KERNEL else f"{short[: _LONGEST_KERNEL - 1]}…"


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

    def shows(self, part: str | None, ranks: list[int]) -> bool:
        """Whether a slowdown in this part of these ranks' steps would add to its loss."""
        is_late = self.kind == "straggler" and self.ranks == ranks
        return is_late or (self.cause or self.kind) == part

    def public(self) -> dict[str, Any]:
        """Returns its entry in the report's JSON."""
        fields = self.__struct_fields__
        entry = {name: getattr(self, name) for name in fields[: fields.index("problem")]}
        evidence = "; ".join(map(str, self.evidence))
        return entry | {"evidence": evidence, "fix": self.fix.text, "fix_id": self.fix.id}
