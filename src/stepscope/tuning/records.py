"""What the probes inside a trial tell the tuner, through files in the trial's folder."""

from typing import Any

from msgspec import Struct, field

PROBES = "STEPSCOPE_PROBES"  # the variable that holds a `Request`
SURVEY = "survey.json"


class Request(Struct):
    folder: str
    root: str  # the files below it are the user's
    check: bool  # survey the script and record its first updates, with chance taken out


class Position(Struct, frozen=True):
    """Where a call ends, which no other call shares. The column counts bytes."""

    path: str  # from the root
    line: int
    column: int


Stack = list[Position]  # the user's frames, innermost first


class CallSite(Struct):
    """A call that the user's code made itself, such as that of `DataLoader`."""

    stack: Stack
    values: dict[str, Any]  # each parameter's; None unless it is a number, a flag or text
    positional: list[str]
    keywords: list[str]


class Model(Struct):
    """A trained module that is no part of another that was called."""

    made: Stack
    calls: list[Stack]
    has_convolutions: bool
    attention: str | None


class Survey(Struct):
    device: str = "cpu"
    ranks: int = 1
    threads: int = 1
    has_bf16: bool = False  # whether the device has it
    has_tf32: bool = False
    uses_tf32: bool = False
    uses_16_bits: bool = False
    is_compiled: bool = False
    benchmarks_cudnn: bool = False
    accumulates: bool = False  # several backward passes for each update
    loaders: int = 0  # that feed the training, wherever they were made
    batches_ahead: int = 0  # the most that a loader's workers hold ready
    calls: dict[str, list[CallSite]] = field(default_factory=dict)  # by kind, such as "loader"
    models: list[Model] = field(default_factory=list)
    backwards: list[Stack] = field(default_factory=list)
    copies: list[Position] = field(default_factory=list)  # of batches to the device


class Parameter(Struct):
    """A fixed sample of one parameter's elements, as float32, around one update."""

    name: str
    shape: list[int]
    epsilon: float  # of its own dtype
    settings: dict[str, list[float]]  # its group's learning rate and the like
    before: bytes
    gradient: bytes | None = None
    after: bytes = b""


class Update(Struct):
    optimizer: int  # in the order of their first updates
    parameters: list[Parameter]
    batches: list[int]  # the checksums of the training batches since the last update
    is_low_precision: bool
