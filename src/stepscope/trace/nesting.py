"""The tree of host events, as an array of each row's parent. -1 stands for no row."""

from collections.abc import Callable

import numpy as np

from stepscope.trace.columns import follow, in_blocks
from stepscope.trace.intervals import Ints, Mask

_ROWS_LIKE_A_CALL = 256  # NumPy takes as long to start as to work through these


def nesting_order(threads: Ints, starts: Ints, tie_break: Callable[[Ints], Ints]) -> Ints:
    """Sorts by all three. The first two come nearly sorted, so only ties pay for the third."""
    order = np.lexsort((starts, threads))
    ordered = starts[order]
    repeats = ordered[1:] == ordered[:-1]
    tied = np.flatnonzero(np.r_[False, repeats] | np.r_[repeats, False])
    rows = order[tied]
    order[tied] = rows[np.lexsort((tie_break(rows), starts[rows], threads[rows]))]
    return order


def find_parents(threads: Ints, starts: Ints, ends: Ints) -> Ints:
    """Returns each row's nearest container. Rows are sorted by thread, start and longest first."""
    # The first guess is the last row that was still open as the one after it began.
    parents = np.arange(-1, len(ends) - 1)
    is_first = threads[1:] != threads[:-1]
    parents[1:][(ends[:-1] <= starts[1:]) & ~is_first] = -1
    np.maximum.accumulate(parents, out=parents)
    parents[threads[parents] != threads] = -1
    for block in in_blocks(len(parents)):
        rows = np.arange(block.start, block.stop)
        while len(rows := rows[parents[rows] >= 0]):
            # A guess that ends too early rules out all that its own guess has ruled out.
            guess_ends = ends[parents[rows]]
            rows = rows[(guess_ends < ends[rows]) | (guess_ends <= starts[rows])]
            parents[rows] = parents[parents[rows]]
    return parents


def innermost(parents: Ints, chosen: Mask) -> Ints:
    """Returns each row's nearest chosen one, among itself and those that enclose it."""
    found = np.arange(len(parents), dtype=parents.dtype)
    np.copyto(found, parents, where=~chosen)
    for block in in_blocks(len(parents)):
        rows = np.arange(block.start, block.stop)
        while len(rows := rows[found[rows] >= 0]):
            rows = rows[~chosen[found[rows]]]
            found[rows] = found[found[rows]]
    return found


def innermost_of(rows: Ints, parents: Ints, chosen: Mask) -> Ints:
    """`innermost` for these rows alone. They climb a level at a time, while that is cheaper."""
    found, budget = rows.copy(), len(parents)
    places = np.flatnonzero(found >= 0)
    while len(places := places[~chosen[found[places]]]):
        if (budget := budget - len(places) - _ROWS_LIKE_A_CALL) < 0:
            return follow(innermost(parents, chosen), found)
        found[places] = parents[found[places]]
        places = places[found[places] >= 0]
    return found


def outermost(parents: Ints, chosen: Mask) -> Ints:
    """Returns each row's farthest chosen one, among itself and those that enclose it."""
    return innermost(parents, chosen & ~enclosed_by(parents, chosen))


def enclosed_by(parents: Ints, chosen: Mask) -> Mask:
    """The rows that a chosen one encloses."""
    return np.append(innermost(parents, chosen) >= 0, False)[parents]


def sum_into(rows: Ints, amounts: Ints, size: int) -> Ints:
    """Adds up the amounts by row, exactly."""
    totals = np.zeros(size + 1, np.int64)
    np.add.at(totals, rows, amounts)
    return totals[:-1]  # the last entry took those with no row


def own_share(parents: Ints, amounts: Ints) -> Ints:
    """Returns each row's amount less that of its children."""
    shares = sum_into(parents, amounts, len(parents))
    np.subtract(amounts, shares, out=shares)
    return shares.clip(0, out=shares)


def with_descendants(parents: Ints, amounts: Ints) -> Ints:
    """Returns each row's amount plus that of everything inside it."""
    totals = amounts.copy()
    rows = np.flatnonzero(amounts)
    carried = amounts[rows]
    while len(rows):
        rows = parents[rows]
        rows, carried = rows[rows >= 0], carried[rows >= 0]
        np.add.at(totals, rows, carried)
    return totals
