"""What the names in a trace mean."""

import re

import numpy as np
import polars as pl

from stepscope.common import markers
from stepscope.trace.columns import once_a_name, search
from stepscope.trace.intervals import Mask
from stepscope.trace.kernels.names import function_name, of_each

INPUT = re.compile(rf"^(enumerate\(DataLoader\)|{re.escape(markers.INPUT)}$|(?i:data[ _]?load))")
INPUT_STAGE = re.compile(r"^\[DALI\]\[Executor\] RunCPU")  # on a thread beside the loop
GC = re.compile(rf"^({re.escape(markers.GC)}|Python GC)$")
PAUSED = re.compile(f"^{re.escape(markers.PAUSED)}")
# vLLM's and SGLang's range round a forward pass, and those in which prompts are processed.
SERVER_STEP = re.compile(
    r"^execute_((\d+_)?context_\d+\(|new_\d+_cached_)"
    r"|^step\[(DECODE|EXTEND|MIXED|IDLE|(TARGET_)?VERIFY)\b"
)
PREFILL = re.compile(r"^execute_((\d+_)?context|new)_[1-9]|^step\[(EXTEND|MIXED)")
STEP_RANGE = re.compile(
    rf"{SERVER_STEP.pattern}|^(ProfilerStep#|{re.escape(markers.STEP)}|{re.escape(markers.CALL)}"
    rf"|{re.escape(markers.CAPTURE)}$|(?i:(step|batch|iter|iteration)[ _#]*\d*$))"
)
NUMBERED_STEP = re.compile(rf"^(ProfilerStep#|{re.escape(markers.STEP)})\d+$")
BACKWARD_NODE = re.compile(r"^autograd::engine::evaluate_function: ")

# Operators that have no version for the CPU.
DEVICE_OPERATOR = re.compile(
    r"^aten::((\w*_)?mps(_|$)|linear_backward$|_?(cudnn|miopen)_(conv|batch_norm|rnn$)"
    r"|_scaled_dot_product_(flash|efficient|cudnn)_attention$)"
)
GRAPH_LAUNCH = re.compile("GraphLaunch")
KERNEL_LAUNCH = re.compile(r"Launch\w*Kernel|KernelLaunch|GraphLaunch|^cudaLaunch$")
# Calls that always leave a device event. A memset need not, nor a small copy on ROCm.
GIVES_WORK = re.compile(r"(?i:launch(?!HostFunc)|EnqueueNDRange)|^(cuda|cu)Memcpy")
MAY_DO_NOTHING = re.compile(r"(?i)mem(cpy|set)")
BEGIN_CAPTURE, END_CAPTURE = re.compile("StreamBeginCapture"), re.compile("StreamEndCapture")
# Calls that return only once the device has caught up.
SYNCHRONIZE = re.compile(
    r"(Device|Stream|Event|Ctx|Thread|Host|Queue)Synchronize|^(ur|pi)Events?Wait$"
    r"|^(ur|pi)QueueFinish$"
)
DEVICE_SYNCHRONIZE = re.compile(r"(Device|Ctx|Thread)Synchronize")
STREAM_SYNCHRONIZE = re.compile("StreamSynchronize")
UPLOAD = re.compile("HtoD")
DOWNLOAD = re.compile("^Memcpy DtoH")
BLOCKING_COPY = re.compile(r"^(cuda|hip|cu)Memcpy(?!\w*Async)")
PAGEABLE_COPY = re.compile(r"^Memcpy .*Pageable")
STREAM_WAIT = re.compile(r"StreamWaitEvent")

# A collective that a backend runs on a host thread, and the operators that hand it over.
HOST_COLLECTIVE = re.compile(r"^(gloo|mpi|ucc):(?!:)")
# A send or a receive. On the host it lasts from its call until the thread has waited for it.
MESSAGE_CALL = re.compile(r"^c10d::(send|recv_|recv_any_source_)$")
MESSAGE_RANGE = re.compile(r"^(gloo|mpi|ucc|[nrx]ccl):(send|recv)(AnySource)?( |$)")
HOST_MESSAGE = re.compile(r"^(gloo|mpi|ucc):(send|recv)")
BACKEND_CALL = re.compile(r"^c10d::")
COLLECTIVE_CALL = re.compile(r"^(c10d::|_?c10d_functional::|record_param_comms$)")
# The backend's own operator. A kernel that it launches itself, and is not torch's, communicates.
BACKEND_OPERATOR = re.compile(r"^(c10d::|record_param_comms$)")
TORCH_KERNEL = re.compile(r"at::(native|cuda)|at6native|^triton_")

# A stack frame outside torch, the standard library's plumbing and stepscope.
USER_FRAME = re.compile(
    r"^(?!(.*[/\\])?(torch|multiprocessing|concurrent|importlib|asyncio)[/\\]"
    r"|(.*[/\\])?stepscope[/\\](?!recipes)"
    r"|(.*[/\\])?(threading|contextlib|runpy|queue|selectors|functools|typing|enum|abc)\.py)"
    r".*\.py(\(\d+\)|: )"
)

_COMMUNICATION = re.compile(
    r"^(nccl|rccl|msccl|one_?ccl|[xhcm]ccl|ccl::|hcom_)|nccl(Dev|Sym\w*)?Kernel|(nv|roc|i)shmem"
    r"|userbuffers_|cross_device_reduce|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all",
    re.IGNORECASE,
)
_EXPERTS_EXCHANGE = re.compile(
    r"(deep_ep|dpsk::ep)::(?!layout).*(dispatch|combine|notify|barrier)(?!_layout)", re.IGNORECASE
)


@once_a_name
def communicates(kernels: pl.Series) -> Mask:
    """Inductor names a kernel after the operators that it fused, collectives among them."""
    names = of_each(function_name, kernels)
    found = search(names, _COMMUNICATION) | search(names, _EXPERTS_EXCHANGE)
    return np.asarray(found & ~names.str.starts_with("triton_").to_numpy())
