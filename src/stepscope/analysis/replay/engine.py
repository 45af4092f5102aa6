"""Joins the ranks' graphs at their collectives, and replays them."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import polars as pl

from stepscope.analysis.graph import Edge, Floats, Graph, NotReplayableError
from stepscope.analysis.job.job import Job
from stepscope.analysis.model import transfers
from stepscope.analysis.model.matching import Excerpt
from stepscope.analysis.replay.changes import Change, gain_ms
from stepscope.analysis.replay.costs import Costs, Factors, balancing_factors
from stepscope.analysis.replay.rank import RankModel
from stepscope.trace.columns import ints
from stepscope.trace.derived.collectives import collective_rows
from stepscope.trace.rank_trace import RankTrace

TRUSTED_ERROR = 0.05
_SLIGHT_BACKLOG = 0.005  # of the steps' time
_NO_INPUT = Change(("input",))


class Replay:
    """The same steps of several ranks, ready to be replayed under any change."""

    def __init__(self, traces: Mapping[int, RankTrace], job: Job) -> None:
        if not traces:
            raise NotReplayableError("there is no complete step in a trace")
        self._job = job
        matching = job.matching.within({rank: own.collectives for rank, own in traces.items()})
        clocks = {
            rank: own.identity.origin_ns + matching.offsets.get(rank, 0)
            for rank, own in traces.items()
        }
        openings = {r: clocks[r] + own.steps.table["opens"][0] for r, own in traces.items()}
        # Ranks that share no collective may be far apart in time, and do not affect each other.
        first = min((openings[rank] for rank in matching.offsets), default=0)
        graph = Graph()
        self.models = [
            RankModel(graph, rank, own, openings[rank] - first if rank in matching.offsets else 0)
            for rank, own in traces.items()
        ]
        self.joined_ranks = _add_durations(graph, self.models, matching, clocks)
        self.schedule = graph.finish()
        self._solved: dict[int, Floats] = {}
        self._taken_out: dict[Change, float] = {}
        self._keys: dict[tuple[Change, bool], int] = {}
        self.ranks = [Costs(model, self.schedule.edges) for model in self.models]
        self.step_count = sum(len(rank.measured_ns) for rank in self.ranks)
        # A pipeline's step begins and ends on its first stage, against which the others shift.
        stages = np.array([job.mesh.stage(rank) for rank in traces])
        self._pacing = np.flatnonzero(stages == stages.min())
        measured = np.concatenate([self.ranks[index].measured_ns for index in self._pacing])
        self._paced_steps, self.measured_ms = len(measured), float(measured.mean()) / 1e6

    @property
    def step_numbers(self) -> list[int]:
        return self.models[0].trace.steps.table["step"].to_list()

    @property
    def rank_numbers(self) -> list[int]:
        return [model.rank for model in self.models]

    @property
    def follows_host(self) -> bool:
        return all(model.follows_host for model in self.models)

    @property
    def unexplained_ms(self) -> float:
        return sum(model.unexplained_ns for model in self.models) / self.step_count / 1e6

    @cached_property
    def replayed_ms(self) -> float:
        return self.predict(Change())

    @property
    def error(self) -> float:
        """The unchanged replay's error, as a signed share of the measured step.

        Where the host sets the pace, a step keeps its length though delays with no cause are
        skipped. They are an error all the same.
        """
        errors = (self.replayed_ms - self.measured_ms, -self.unexplained_ms)
        return max(errors, key=abs) / self.measured_ms if self.measured_ms else 0.0

    @property
    def trusted(self) -> bool:
        return abs(self.error) <= TRUSTED_ERROR

    def predict(self, change: Change) -> float:
        """The mean step time in ms."""
        if (rest := change.within_ranks) != change:
            factors = {rank.model.rank: rank.pass_factor(rest) for rank in self.ranks if rest}
            return max(self.predict(rest) - gain_ms(self._job, change, factors), 0)
        if "host" not in change.remove or "input" in change.remove:
            return self._step_ms(change)
        # A host that takes no time runs ahead and so hides the loader, which is input's gain.
        evened = Change(("straggler",) * ("straggler" in change.remove))
        if (waiting := self._step_ms(evened) - self._step_ms(evened + _NO_INPUT)) <= 0:
            return self._step_ms(change)
        others = Change(tuple(cause for cause in change.remove if cause != "host"), change.scale)
        with_wait = max(self._step_ms(change), self._step_ms(change + _NO_INPUT) + waiting)
        return min(with_wait, self._step_ms(others))

    def saving_ms(self, change: Change) -> float:
        """Returns what the change gains on a real step, if it does all that it is assumed to."""
        step = self._job.step_time
        if step.real_ms == step.traced_ms:
            return step.saving("", self.replayed_ms - self.predict(change))
        now, done = step, Change()
        parts = {cause: Change((cause,)) for cause in change.remove}
        parts |= {"bubble": Change(microbatches=change.microbatches), "": change}
        for kind, part in parts.items():
            now, done = now.after(kind, self.predict(done) - self.predict(done + part)), done + part
        return step.real_ms - now.real_ms

    def retimed_ms(self, work_ns: Floats, host_factor: float) -> float:
        """The first rank's last step, if each row of its `device` took this long instead."""
        edges, model = self.schedule.edges, self.models[0]
        weights = self._recorded.copy()
        is_work = edges.kind == Edge.WORK
        weights[is_work] = work_ns[model.work.row[edges.row[is_work]]]
        weights[edges.kind == Edge.HOST] *= host_factor
        weights[np.isin(edges.kind, (Edge.DISPATCH, Edge.SYNC, Edge.GAP))] = 0
        return float(np.diff(self.schedule.solve(weights)[model.boundaries[-2:]])[0]) / 1e6

    def most_gain_ms(self, change: Change) -> float:
        """Returns all the time that a change takes out, a quick bound on its gain."""
        if change.within_ranks != change:
            return self.replayed_ms
        if change not in self._taken_out:
            ns = np.maximum(self._recorded - self.weights(change), 0).sum()
            self._taken_out[change] = float(ns) * len(self.ranks) / self.step_count / 1e6
        return self._taken_out[change]

    @cached_property
    def _recorded(self) -> Floats:
        return self.weights(Change())

    def _step_ms(self, change: Change) -> float:
        """No point from which a span is measured depends on the work, so faster is never slower.

        The first step begins when the backlog is done, so that keeps its length. It would give a
        host that sets the pace a head start, so the host's own span counts too.
        """
        opening = Change(("straggler",) * ("straggler" in change.remove))
        begins, ends, entered, left = self._bounds(opening, keep_backlog=True)
        lead_lost = np.maximum((left - entered) - (ends - begins), 0)
        on_device = self._bounds(change, keep_backlog=True)[1] - begins
        on_host = self._bounds(change, keep_backlog=not self._has_backlog)[3] - entered
        spans = np.maximum(on_device, on_host - lead_lost)[self._pacing]
        return float(spans.sum()) / self._paced_steps / 1e6

    @cached_property
    def _has_backlog(self) -> bool:
        firsts = (model.trace.steps.table.row(0, named=True) for model in self.models)
        ms = sum(first["start"] - first["opens"] for first in firsts) / self.step_count / 1e6
        return bool(ms > _SLIGHT_BACKLOG * self.measured_ms)

    def _bounds(self, change: Change, keep_backlog: bool) -> Floats:
        """When each rank's steps begin and end, and when its host enters and leaves them."""
        if (change, keep_backlog) not in self._keys:
            weights = self.weights(change, keep_backlog)
            # Many changes, such as removing what a trace does not have, come to the same weights.
            key = self._keys[change, keep_backlog] = hash(weights.tobytes())
            if key not in self._solved:
                nodes = np.array([[*m.boundaries[[0, -1]], *m.host_bounds] for m in self.models])
                self._solved[key] = self.schedule.solve(weights)[nodes.T]
        return self._solved[self._keys[change, keep_backlog]]

    def weights(self, change: Change, keep_backlog: bool = False) -> Floats:
        balance = self._balance if "straggler" in change.remove else {}
        weights = np.zeros(len(self.schedule.edges.rank))
        for rank in self.ranks:
            weights[rank.places] = rank.weights(change, balance.get(rank.model.rank), keep_backlog)
        return weights

    @cached_property
    def _balance(self) -> dict[int, list[Factors]]:
        costs = {rank.model.rank: rank for rank in self.ranks}
        balance: dict[int, list[Factors]] = {}
        for peers in self._job.mesh.peers(costs):
            balance |= zip(peers, balancing_factors([costs[rank] for rank in peers]), strict=True)
        return balance


def _add_durations(
    graph: Graph, models: list[RankModel], matching: Excerpt, clocks: dict[int, int]
) -> set[int]:
    """Work takes its recorded time; a collective its transfer time, after the last arrival."""
    collectives = matching.rows.with_row_index("number").with_columns(
        alone=transfers.under_way(), carries=pl.col("messages").is_not_null()
    )
    members = []
    for model in models:
        own = collectives.filter(pl.col("rank") == model.rank).drop("start", "end")
        own = own.with_columns(row=collective_rows(model.trace))
        if len(model.trace.device):
            own = own.filter("on_device")  # else they are part of the host's time
        work, clock = model.work, clocks[model.rank]
        nodes = {"row": work.row, "arrival": model.starts, "finish": model.ends}
        times = {"start": work.start + clock, "end": work.end + clock}
        pieces = pl.DataFrame({**nodes, **times}).with_row_index("index")
        members.append(own.join(pieces, on="row"))
    everything = pl.concat(members)
    messages = everything.filter("carries")
    peers = _peers(messages, matching.pairs)
    joint = everything.drop_nulls("instance").filter(pl.len().over("instance") > 1)
    after_all = pl.col("end") - pl.col("start").max().over("instance")
    joint = joint.with_columns(transfer=after_all, for_absent=after_all - pl.col("transfer"))
    numbers, meeting = np.unique(ints(joint, "instance"), return_inverse=True)
    joint = joint.with_columns(meeting=graph.nodes(len(numbers))[meeting])
    for model in models:
        own = joint.filter(pl.col("rank") == model.rank)
        graph.connect(model.rank, Edge.FIXED, ints(own, "arrival"), ints(own, "meeting"))
        own = own.filter(pl.col("transfer") >= 0)  # else it left before the last rank came
        carriers, awaiting = messages.filter(rank=model.rank), peers.filter(rank=model.rank)
        work = model.work
        lengths = work.end - work.start
        lengths[ints(carriers, "index")] = carriers["transfer"].fill_null(carriers["alone"])
        lengths[ints(own, "index")] = ints(own, "transfer")
        since = work.end - lengths
        rows = np.r_[ints(own, "index"), ints(awaiting, "index")]
        sources = np.r_[ints(own, "meeting"), ints(awaiting, "peer")]
        graph.connect(
            model.rank, Edge.WORK, sources, model.ends[rows], lengths[rows], since[rows], rows
        )
        graph.connect(
            model.rank, Edge.WORK, model.starts, model.ends, lengths, since, np.arange(len(lengths))
        )
        # The wait for a rank that is not replayed stays as it was. With no trace of a message's
        # peer, all of its time is taken for a wait, as most of it is.
        late = own.filter(pl.col("for_absent") > 0)
        waits = (ints(late, column) for column in ("meeting", "finish", "for_absent"))
        graph.connect(model.rank, Edge.FIXED, *waits)
        apart = everything.filter(pl.col("carries") | (pl.col("wait") > 0), rank=model.rank)
        apart = apart.filter(~pl.col("index").is_in(pl.Series(rows, dtype=pl.UInt32).implode()))
        apart = apart.with_columns(pl.col("wait").fill_null(pl.col("alone")))
        waits = (ints(apart, column) for column in ("arrival", "finish", "wait"))
        graph.connect(model.rank, Edge.FIXED, *waits)
    return {*joint["rank"], *peers["rank"]}


def _peers(messages: pl.DataFrame, pairs: pl.DataFrame) -> pl.DataFrame:
    """Returns the node at which a message's other end arrives, for each end that awaits it."""
    own, other = transfers.both_ways(pairs)
    ends = pl.DataFrame({"number": own, "other": other}).cast(pl.UInt32)
    peers = messages.select(other="number", peer="arrival", arrived="start")
    ends = ends.join(messages, on="number").join(peers, on="other")
    return ends.filter(pl.col("arrived") < pl.col("end")).select("rank", "index", "peer")
