"""What a Python stack tells of an allocation: the user's line, and the part of the step."""

import re
from collections import defaultdict
from collections.abc import Sequence

from stepscope.analysis.rank.memory.history import Origin, Phase
from stepscope.common.records.snapshot_notes import ModelPart
from stepscope.common.records.watchdog_log import Frame
from stepscope.trace.snapshot_schema import Stack

LOSS = re.compile(r"cross_?entropy|log_?softmax|nll_loss|_loss$|Loss$|^loss_", re.IGNORECASE)
_TORCH = re.compile(
    r"(^|/)torch/(_\w+|nn|optim|autograd|utils|distributed|cuda|amp|functional\.py)"
)
_INSTALLED = re.compile(
    r"(site|dist)-packages/|/[Ll]ib(64)?/python\d|/torchinductor_|/stepscope/(live|launch|sizing)/"
    r"|^<(frozen|eval_with_key)"
)
# These match "file:function".
_MODULE_CALL = re.compile(r"torch/nn/modules/module\.py:(_call_impl|_wrapped_call_impl|inner)$")
_BACKWARD = re.compile(r":(backward|_engine_run_backward|_backward_impl|unpack_hook|recompute_fn)$")
# The first frame of a hook that autograd's own thread calls.
_AUTOGRAD_THREAD = re.compile(
    r"torch/(autograd|_functorch|distributed/(fsdp|algorithms)|utils/(hooks|_contextlib))"
)
_SAVES_NOTHING = re.compile(r"(/checkpoint(ing|_wrapper)?\.py:\w+|:checkpoint\w*|:generate)$")
_PHASES = (
    # Lightning and LBFGS run the whole step inside the optimizer's.
    (re.compile(r":\w*(closure|training_step)$"), Phase.OTHER),
    (re.compile(r":(forward|_call_impl)$"), Phase.FORWARD),
    (
        re.compile(
            r"torch/optim/(?!lr_scheduler|swa_utils)\w+\.py:"
            r"|(optim|adam|muon|/zero/)[^/]*(/[^/]*)?:step$"
        ),
        Phase.OPTIMIZER,
    ),
)
_PARTS: dict[ModelPart, re.Pattern[str]] = {
    "optimizer state": re.compile(r"torch/optim/\w+\.py:(_init_group|load_state_dict)$"),
    "gradients": re.compile(r"parallel/distributed\.py:(_ddp_init_helper|_pre_forward)$"),
    "parameters": re.compile(r"distributed/fsdp/.*:\w*(all_gather|unshard|init_\w*param)\w*$"),
}
_BUILDS_MODEL = re.compile(
    r"torch/nn/modules/\w+\.py:(__init__|_apply|convert)$|torch/nn/parameter\.py:"
    r"|:(from_pretrained|init_weights?)$"
)


def origins_of(stacks: Sequence[Stack]) -> list[Origin]:
    # Autograd's own thread runs no Python, so beside stacks with frames, one without is its own.
    has_python = any(stack.frames for stack in stacks)
    names = _short_names({frame.file for stack in stacks for frame in stack.frames})
    return [_origin(stack, names, has_python) for stack in stacks]


def _short_names(files: set[str]) -> dict[str, str]:
    """A file's name, with its folder where two of the user's files share the name."""
    sharing = defaultdict(list)
    for file in files:
        sharing[file.rpartition("/")[2], _is_own(file)].append(file)
    return {
        file: "/".join(file.split("/")[-2:]) if len(alike) > 1 else name
        for (name, _), alike in sharing.items()
        for file in alike
    }


def _is_own(file: str) -> bool:
    return not _INSTALLED.search(file) and not _TORCH.search(file)


def _origin(stack: Stack, names: dict[str, str], has_python: bool) -> Origin:
    def place(frame: Frame) -> str:
        return f"{names[frame.file]}:{frame.line} ({frame.function})"

    frames = stack.frames
    if not frames:
        phase = Phase.BACKWARD if stack.in_backward or has_python else Phase.UNKNOWN
        return Origin(phase, operator=stack.operator)
    calls = [f"{frame.file}:{frame.function}" for frame in frames]
    phase = Phase.BACKWARD if stack.in_backward else _phase(calls)
    own = next((n for n, frame in enumerate(frames) if _is_own(frame.file)), len(frames))
    # A library's model, such as one of Transformers', tells more than the line that trains it.
    models = (f for f in frames[:own] if f.function == "forward" and not _TORCH.search(f.file))
    part = next((part for part, code in _PARTS.items() if any(map(code.search, calls))), None)
    if phase == Phase.OTHER and any(map(_BUILDS_MODEL.search, calls)):
        part = part or "parameters"
    innermost = next((n for n, f in enumerate(frames) if f.function == "forward"), len(frames))
    saves = not any(map(_SAVES_NOTHING.search, calls))
    return Origin(
        phase,
        line=next(map(place, frames[own:]), None),
        operator=stack.operator,
        region=next(map(place, models), None),
        part=part,
        modules=_modules(frames, calls, names) if saves else (),
        in_loss=saves and any(LOSS.search(frame.function) for frame in frames[:innermost]),
        in_foreach=any(frame.function.startswith("_multi_tensor_") for frame in frames),
    )


def _phase(calls: list[str]) -> Phase:
    if any(map(_BACKWARD.search, calls)) or _AUTOGRAD_THREAD.search(calls[-1]):
        return Phase.BACKWARD
    found = (phase for call in calls for code, phase in _PHASES if code.search(call))
    return next(found, Phase.OTHER)


def _modules(frames: Sequence[Frame], calls: list[str], names: dict[str, str]) -> tuple[str, ...]:
    """A stack has no class names, so a module is known by its file and the line that calls it."""
    modules, caller = [], None
    for frame, call in zip(reversed(frames), reversed(calls), strict=True):
        if frame.function == "forward" and caller:
            where = f"{names[caller.file]}:{caller.line}"
            modules.append(f"the module in {names[frame.file]} that {where} calls")
        if not _MODULE_CALL.search(call) and frame.function != "__call__":
            caller = caller if _TORCH.search(frame.file) else frame
    return tuple(modules)
