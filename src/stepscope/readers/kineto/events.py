"""The fields of a Chrome trace event that stepscope reads.

Most are typed `Any`: users can put anything in `args`, and that must not cost the event.
"""

from typing import Any

from msgspec import DecodeError, Raw, Struct, field

NO_NUMBER = -(1 << 63)  # unlike None, it can be packed with the numbers
UNDECODABLE = (DecodeError, UnicodeDecodeError)
_ABSENT = Raw(b"")


class Args(Struct, frozen=True, gc=False):
    correlation: Any = NO_NUMBER
    sequence: Any = field(default=NO_NUMBER, name="Sequence number")
    forward_thread: Any = field(default=NO_NUMBER, name="Fwd thread id")
    shapes: Raw = field(default=_ABSENT, name="Input Dims")
    dtypes: Raw = field(default=_ABSENT, name="Input type")
    arguments: Raw = field(default=_ABSENT, name="Concrete Inputs")
    shapes_2021: Raw = field(default=_ABSENT, name="Input dims")
    bytes: Any = NO_NUMBER
    collective: Any = field(default=None, name="Collective name")
    elements_in: Any = field(default=NO_NUMBER, name="In msg nelems")
    elements_out: Any = field(default=NO_NUMBER, name="Out msg nelems")
    dtype: Any = None
    group: Any = field(default=None, name="Process Group Name")
    group_size: Any = field(default=NO_NUMBER, name="Group size")
    group_ranks: Any = field(default=None, name="Process Group Ranks")
    # In an export: what only the source's format could say of work.
    labels: Raw = field(default=_ABSENT, name="stepscope")
    stream: Any = NO_NUMBER
    on_stream: Any = field(default=NO_NUMBER, name="wait_on_stream")
    on_correlation: Any = field(default=NO_NUMBER, name="wait_on_cuda_event_record_corr_id")
    change: Any = field(default=NO_NUMBER, name="Bytes")
    device_type: Any = field(default=NO_NUMBER, name="Device Type")
    device_id: Any = field(default=NO_NUMBER, name="Device Id")
    address: Any = field(default=NO_NUMBER, name="Addr")
    allocated: Any = field(default=NO_NUMBER, name="Total Allocated")
    reserved: Any = field(default=NO_NUMBER, name="Total Reserved")
    task: Any = field(default=None, name="Task Type")


class Event(Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | float | str = 0
    tid: int | float | str = 0
    ts: Raw = _ABSENT  # as text: a float64 cannot hold an epoch time to the nanosecond
    dur: Any = NO_NUMBER
    id: Raw = _ABSENT  # of a flow
    args: Args = Args()
