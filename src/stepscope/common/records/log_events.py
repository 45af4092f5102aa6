"""What the `event` lines of a meter log can say."""

from typing import ClassVar, Literal

import msgspec

CaptureReason = Literal["window", "request", "slowdown"]
CaptureState = Literal["accepted", "written", "missed", "failed"]


class EventDetails(msgspec.Struct):
    event: ClassVar[str]  # the line's `name`. Stored logs hold it: never rename


class Compile(EventDetails):
    """One compilation by torch.compile. The line's time is its cost."""

    event = "compile"
    function: str | None = None
    file: str | None = None
    line: int | None = None
    compile_id: str | None = None  # "frame/version"
    recompile: bool = False
    guard: str | None = None  # the one that failed, for a recompile
    backward: bool = False
    hit_limit: bool = False  # torch gave up on the function, and runs new cases of it eagerly


class CaptureStatus(EventDetails):
    """What became of a capture on this rank. If it began, the line's time is its stall."""

    event = "capture"
    reason: CaptureReason
    first_step: int
    stop_step: int
    state: CaptureState  # missed: the rank heard of it too late, or had another for those steps
    request: str | None = None
    stacks: bool = False
    file: str | None = None  # in the folder that was asked
    problem: str | None = None
    memory_bytes: int | None = None  # that it added to the process


class Groups(EventDetails):
    """The ranks with which this one shares its batch."""

    event = "groups"
    ranks: dict[str, list[int]]  # by axis: "tensor", "context", and "pipeline" in order of stage
    unexplained: bool = False  # there are further process groups, whose purpose is not known


class Slowdown(EventDetails):
    """Steps became slower and stayed so. The times are medians."""

    event = "slowdown"
    from_step: int
    before_ms: float
    after_ms: float


class LoaderStart(EventDetails):
    """The training loop began a pass over a DataLoader."""

    event = "loader"
    workers: int
    persistent: bool = False


class Launch(EventDetails):
    """`stepscope run` started, some seconds before the rank's own process."""

    event = "launch"


class Save(EventDetails):
    """A checkpoint's file or folder was written. The line's time is the call's."""

    event = "save"
    path: str
    on_training_thread: bool = True
    asynchronous: bool = False  # the writing goes on after the call


class Load(EventDetails):
    """A file was loaded before the first step, perhaps a checkpoint."""

    event = "load"
    path: str
    modified_ns: int | None = None


class SavedInBackground(EventDetails):
    """An asynchronous save has been written. The line's time is from its call until then."""

    event = "saved_in_background"
    first_step: int | None = None


class WorkersMemory(EventDetails):
    """What the loader's workers hold of their own. It is logged when it has changed."""

    event = "workers_memory"
    pid: int  # of the first worker
    bytes: int


class StackSamples(EventDetails):
    """Where the training thread was, every few milliseconds of a capture without stacks."""

    event = "stack_samples"
    at_ns: dict[str, list[int]]  # by line, as in "train.py(4): reward"; from the line's start


class RolloutSetup(EventDetails):
    """How TRL's trainer makes and uses its rollouts."""

    event = "rollout_setup"
    uses_vllm: bool
    num_iterations: int


class ActorWork(EventDetails):
    """For the line's time, other Ray actors worked on this part of an iteration."""

    event = "actor_work"
    part: str
    generated_tokens: int = 0  # by transformers' generate()


class LoaderUse(EventDetails):
    """What the training loader's workers used over the line's time, in sums over them."""

    event = "loader_use"
    worker_ns: int = 0  # how long they were watched
    cpu_ns: int = 0
    core_wait_ns: int = 0
    disk_wait_ns: int = 0  # 0 unless the kernel accounts for delays
