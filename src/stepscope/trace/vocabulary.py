"""What the names in a trace mean."""

import re
from functools import lru_cache

from stepscope.common import markers

INPUT = re.compile(rf"^(enumerate\(DataLoader\)|{re.escape(markers.INPUT)}$|(?i:data[ _]?load))")
GC = re.compile(rf"^({re.escape(markers.GC)}|Python GC)$")
PAUSED = re.compile(f"^{re.escape(markers.PAUSED)}")
STEP_RANGE = re.compile(
    rf"^(ProfilerStep#|{re.escape(markers.STEP)}|{re.escape(markers.CALL)}"
    rf"|{re.escape(markers.CAPTURE)}$|(?i:(step|batch|iter|iteration)[ _#]*\d*$))"
)
BACKWARD_NODE = re.compile(r"^autograd::engine::evaluate_function: ")

KERNEL_LAUNCH = re.compile(r"Launch\w*Kernel|GraphLaunch|^cudaLaunch$")
# Calls that return only once the device has caught up.
SYNCHRONIZE = re.compile(r"(Device|Stream|Event|Ctx|Thread)Synchronize")
BLOCKING_COPY = re.compile(r"^(cuda|hip|cu)Memcpy(?!\w*Async)")
PAGEABLE_COPY = re.compile(r"^Memcpy .*Pageable")
STREAM_WAIT = re.compile(r"StreamWaitEvent")

# A collective that a backend runs on a host thread, and the operators that hand it over.
HOST_COLLECTIVE = re.compile(r"^(gloo|mpi|ucc):(?!:)")
BACKEND_CALL = re.compile(r"^c10d::")
COLLECTIVE_CALL = re.compile(r"^(c10d::|_?c10d_functional::|record_param_comms$)")

# A stack frame outside torch, the standard library's plumbing and stepscope.
USER_FRAME = re.compile(
    r"^(?!(.*[/\\])?(torch|stepscope|multiprocessing|concurrent|importlib|asyncio)[/\\]"
    r"|(.*[/\\])?(threading|contextlib|runpy|queue|selectors|functools|typing|enum|abc)\.py)"
    r".*\.py\(\d+\)"
)

_COMMUNICATION = re.compile(
    r"^(nccl|rccl|msccl)|nccl(Dev|Sym\w*)?Kernel|nvshmem|userbuffers_|cross_device_reduce"
    r"|(deep_ep|dpsk::ep)::(?!layout).*(dispatch|combine|notify|barrier)(?!_layout)"
    r"|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all",
    re.IGNORECASE,
)
_BRACKETS = re.compile(r"<[^<>]*>")


@lru_cache(maxsize=16384)
def function_name(kernel: str) -> str:
    """A C++ signature without its return type, template arguments and parameters."""
    name, count = kernel.replace("(anonymous namespace)::", "").replace("<unnamed>::", ""), 1
    for _ in range(64):
        name, count = _BRACKETS.subn("", name)
        if not count:
            break
    return name.partition("(")[0].strip().rpartition(" ")[2]


def is_communication(kernel: str) -> bool:
    # Inductor names a kernel after the operators that it fused, collectives among them.
    name = function_name(kernel)
    return not name.startswith("triton_") and _COMMUNICATION.search(name) is not None


_FUNCTOR = re.compile(r"\w*(?:Functor\w*|_kernel_(?:cuda|impl)|_kernel|Ops?)\b|cutlass_\w+")
_WRAPPER = re.compile(r"gpu_kernel|elementwise_kernel|^(Binary|[AB]?Unary)Functor$|^ReduceOp$")


def short_name(name: str) -> str:
    """A kernel's name for people: the function, and the functor that tells a generic one apart."""
    if not (name.endswith((")", ">")) and ("::" in name or re.match(r"void |\w+[(<]", name))):
        return name
    function = function_name(name).rpartition("::")[2]
    if not function:
        return name
    arguments = name.partition(function)[2]
    functors = (f for f in _FUNCTOR.findall(arguments) if not _WRAPPER.search(f))
    functor = next(functors, None) if arguments.startswith("<") else None
    return f"{function}<{functor}>" if functor else function
