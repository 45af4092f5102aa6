"""Traces of a simulated Megatron job on NCCL, whose sends and receives block. Times are in ms."""

import json
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from support.written import ALL_REDUCE, PROCESS, Written

import stepscope

SEND_RECV = "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)"
BACKWARD = "autograd::engine::evaluate_function: MmBackward0"
CALL = 0.004  # the host's time for each call


@dataclass
class Simulated:
    stages: int = 2
    microbatches: int = 4
    replicas: int = 1
    tensor: int = 1
    schedule: str = "1f1b"
    steps: int = 3
    # Of a step, replica, stage and micro-batch. Backward takes twice as long.
    forward_ms: Callable = lambda step, replica, stage, microbatch: 100
    transfer_ms: float = 0.1
    tensor_ms: float = 1  # of the all-reduce in each pass
    input_ms: dict = field(default_factory=dict)  # by rank
    peers: str | None = "arguments"  # or "ranges": where the trace names a message's peer
    named: bool = True  # the process groups have descriptions
    grouped: bool = True  # a collective names its process group
    clocks: dict = field(default_factory=dict)
    untraced: tuple = ()

    @property
    def size(self):
        return self.stages * self.replicas * self.tensor

    def groups(self, rank):
        strides = {"pp": self.replicas * self.tensor, "dp": self.tensor, "tp": 1}
        sizes = {"pp": self.stages, "dp": self.replicas, "tp": self.tensor}
        firsts = {axis: rank - rank // n % sizes[axis] * n for axis, n in strides.items()}
        return {
            axis: [firsts[axis] + n * strides[axis] for n in range(sizes[axis])] for axis in sizes
        }

    def program(self, rank, step):
        """(kind, argument) pairs. A batch of messages is a list of (sends, the peer's stage)."""
        groups = self.groups(rank)
        stage, replica, count = (
            groups["pp"].index(rank),
            groups["dp"].index(rank),
            self.microbatches,
        )

        def talk(*messages):
            kept = [(sends, stage + to) for sends, to in messages if 0 <= stage + to < self.stages]
            return [("messages", kept)] * bool(kept)

        def compute(kind, number):
            ms = self.forward_ms(step, replica, stage, number) * (1 + (kind == "backward"))
            return [(kind, ms / 2), *[("tp", kind)] * (self.tensor > 1), (kind, ms / 2)]

        take, give, take_back, give_back = (False, -1), (True, 1), (False, 1), (True, -1)
        warmup = count if self.schedule == "gpipe" else min(self.stages - 1 - stage, count)
        program = [("input", self.input_ms[rank])] if rank in self.input_ms else []
        for number in range(warmup):
            program += talk(take) + compute("forward", number) + talk(give)
        program += talk(take) * (warmup < count)
        for number in range(warmup, count):
            program += compute("forward", number) + talk(give, take_back)
            program += compute("backward", number - warmup)
            program += talk(give_back, *[take] * (number < count - 1))
        for number in range(count - warmup, count):
            program += talk(take_back) + compute("backward", number) + talk(give_back)
        return program + [("dp", None)] * (self.replicas > 1) + [("optimizer", 1)]

    def timed(self):
        """For each rank, (step, kind, argument, start, end). Ranks are not synchronised."""
        todo = {
            rank: deque((n, *each) for n in range(self.steps) for each in self.program(rank, n))
            for rank in range(self.size)
        }
        done, now, arrivals = defaultdict(list), dict.fromkeys(todo, 1.0), defaultdict(dict)
        turns = defaultdict(int)
        while any(todo.values()):
            for rank, queue in todo.items():
                while queue and (end := self._end(rank, *queue[0][1:], now[rank], arrivals, turns)):
                    step = queue[0][0]
                    done[rank].append((*queue.popleft(), now[rank], end))
                    now[rank] = end + (1 if queue and queue[0][0] != step else 0)
        return done

    def _end(self, rank, kind, argument, now, arrivals, turns):
        groups = self.groups(rank)
        if kind == "messages":
            peers = [(sends, groups["pp"][stage]) for sends, stage in argument]
            channels = [(rank, peer) if sends else (peer, rank) for sends, peer in peers]
        elif kind in groups:
            channels = [(*groups[kind], kind)]
        else:
            return now + argument
        meetings = [arrivals[each, turns[rank, each]] for each in channels]
        for meeting in meetings:
            meeting[rank] = now
        if any(len(each) < len(groups.get(kind, "ab")) for each in meetings):
            return None
        for each in channels:
            turns[rank, each] += 1
        ms = {"messages": self.transfer_ms, "tp": self.tensor_ms, "dp": 1}[kind]
        return max(max(each.values()) for each in meetings) + ms

    @property
    def step_ms(self):
        """The truth: that of the first stage, which ends last."""
        return max(work[-1][-1] for work in self.timed().values()) / self.steps

    def write(self, folder):
        for rank, work in self.timed().items():
            if rank not in self.untraced:
                self._trace(rank, work).save(folder / f"rank{rank}.json")
        return folder

    def load(self, folder, **options):
        return stepscope.load(self.write(folder), **options)

    def _trace(self, rank, work):
        trace = Written(rank, self.size, self.clocks.get(rank, 0), process=PROCESS + rank)
        groups, opens = self.groups(rank), 0
        trace.properties["distributedInfo"]["pg_config"] = [
            {
                "pg_name": f"{axis}{ranks[0]}",
                "pg_desc": f"mesh_{axis}" if self.named else "undefined",
                "pg_size": len(ranks),
                "ranks": ranks,
            }
            for axis, ranks in groups.items()
        ]
        for step in range(self.steps):
            own, at = [each[1:] for each in work if each[0] == step], opens
            for kind, argument, start, end in own:
                at = self._add(trace, groups, at + CALL, kind, argument, start, end)
            trace.call("cudaDeviceSynchronize", at, end - at)
            trace.range(f"ProfilerStep#{step}", opens, end - opens)
            opens = end
        return trace

    def _add(self, trace, groups, at, kind, argument, start, end):
        """Returns when the host is done with it."""
        if kind == "input":
            trace.range("data_load", at, end - at - 0.9)
            return end - 0.9
        if kind == "messages":
            for sends, stage in argument:
                given = {"Input Dims": [[]] * 4, "Concrete Inputs": ["", "", str(stage), "0"]}
                name = "c10d::send" if sends else "c10d::recv_"
                trace.operator(name, at, CALL, args=given if self.peers == "arguments" else None)
                if self.peers == "ranges":
                    trace.range(f"nccl:{'send 0->' if sends else 'recv 0<-'}{stage}", at, CALL / 2)
                at += CALL
            trace.kernel(at, start, end - start, SEND_RECV, stream=20)
        elif kind in groups:
            metadata = {
                "Collective name": "allreduce",
                "In msg nelems": 1 << (20 if self.grouped or kind == "tp" else 21),
                "dtype": "Float",
                "Process Group Name": f"{kind}{groups[kind][0]}",
                "Process Group Ranks": json.dumps(groups[kind]),
                "Group size": len(groups[kind]),
            }
            if not self.grouped:
                metadata = {key: metadata[key] for key in list(metadata)[:3]}
            trace.kernel(at, start, end - start, ALL_REDUCE, stream=21, args=metadata)
        else:
            trace.operator({"backward": BACKWARD}.get(kind, "aten::mm"), at, CALL / 2)
            trace.kernel(at + CALL / 4, start, end - start, f"{kind}_gemm")
        return at + CALL
