"""Sees at which lines of the user's files the loaders, models and optimizers are made and used."""

import inspect
import os
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import Any
from weakref import WeakValueDictionary

import msgspec
import torch
from torch import nn
from torch.utils.data import DataLoader
from wrapt import register_post_import_hook

from stepscope.live import ranks
from stepscope.live.torch_private import compiler, devices, modules
from stepscope.tuning import records
from stepscope.tuning.records import CallSite, Model, Position, Request, Stack, Survey

_OURS = Path(records.__file__).resolve().parents[1]
_BACKWARDS_WITHOUT_OPTIMIZER = 10  # after which the script is taken to have none
# The kind of each call that may be edited, with its module and its class.
_CONSTRUCTORS = [
    ("loader", "torch.utils.data", "DataLoader"),
    *(("optimizer", "torch.optim", name) for name in ("Adam", "AdamW", "SGD", "Adagrad")),
    ("ddp", "torch.nn.parallel", "DistributedDataParallel"),
    ("transformers", "transformers.training_args", "TrainingArguments"),
    ("transformers", "transformers.training_args_seq2seq", "Seq2SeqTrainingArguments"),
    ("lightning", "lightning.pytorch.trainer.trainer", "Trainer"),
    ("lightning", "pytorch_lightning.trainer.trainer", "Trainer"),
]


class Surveyor:
    """It keeps what it has seen alive, so that no id is used twice in the few steps of a check."""

    def __init__(self, request: Request) -> None:
        self._folder, self._root = Path(request.folder), Path(request.root)
        self._calls: dict[tuple[str, int], tuple[Any, CallSite]] = {}
        self._made: dict[int, Stack] = {}
        self._modules = WeakValueDictionary[int, nn.Module]()  # those in `_made`
        self._called: dict[int, tuple[nn.Module, list[Stack]]] = {}
        self._loaders: dict[int, Any] = {}  # those that were read with gradients on
        self._batches = WeakValueDictionary[int, torch.Tensor]()
        self._trained: set[int] = set()
        self._has_optimizer = False
        self._backwards = self._updates = 0
        self._survey = Survey()
        for kind, module, name in _CONSTRUCTORS:
            register_post_import_hook(partial(self._watch, kind, name), module)
        _after(nn.MultiheadAttention, "forward", partial(self._note_call, "attention"))
        _after(nn.Module, "__init__", self._note_module)
        _after(torch.optim.Optimizer, "__init__", self._note_optimizer)
        _after(DataLoader, "__iter__", self._note_loader)
        _after(torch.Tensor, "backward", self._note_backward)
        for name in ("to", "cuda"):
            _after(torch.Tensor, name, self._note_copy)
        nn.modules.module.register_module_forward_pre_hook(self._note_forward)
        compiler.run_uncompiled(self._note_forward, with_callees=True)

    def note_batch(self, tensors: list[torch.Tensor]) -> None:
        self._batches.update({id(tensor): tensor for tensor in tensors})

    def write(self, parameters: list[torch.Tensor], has_16_bits: bool) -> None:
        """Call after each update."""
        self._updates += 1
        self._trained |= set(map(id, parameters))
        if ranks.current_rank():
            return
        survey, device = self._survey, parameters[0].device
        survey.device, survey.ranks = device.type, ranks.world_size() or 1
        survey.threads = torch.get_num_threads()
        survey.has_tf32 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        survey.has_bf16 = survey.has_tf32 or (device.type == "cpu" and devices.cpu_has_bf16())
        survey.uses_tf32, survey.uses_16_bits = matmuls_use_tf32(), has_16_bits
        survey.is_compiled = compiler.COMPILER in sys.modules
        survey.benchmarks_cudnn = torch.backends.cudnn.benchmark
        survey.accumulates = self._backwards > self._updates
        loaders = self._loaders.values()
        survey.loaders = len(loaders)
        ahead = (each.num_workers * (each.prefetch_factor or 0) for each in loaders)
        survey.batches_ahead = max(ahead, default=0)
        survey.calls = {}
        for (kind, _), (made, call) in self._calls.items():
            calls = survey.calls.setdefault(kind, [])
            if call not in calls and (kind != "loader" or self._feeds_training(made)):
                calls.append(call)
        survey.models = self._models()
        (self._folder / records.SURVEY).write_bytes(msgspec.json.encode(survey))

    def _feeds_training(self, loader: Any) -> bool:
        """Accelerate and Lightning read a copy of the user's loader."""
        copies = (
            each for each in self._loaders.values() if ("loader", id(each)) not in self._calls
        )
        return id(loader) in self._loaders or any(loader.dataset is each.dataset for each in copies)

    def _models(self) -> list[Model]:
        parts = {id(part) for each, _ in self._called.values() for part in list(each.modules())[1:]}
        return [
            Model(
                self._made[key] if self._modules.get(key) is module else [],
                stacks,
                any(isinstance(part, nn.Conv2d | nn.ConvTranspose2d) for part in module.modules()),
                modules.attention_of(module),
            )
            for key, (module, stacks) in self._called.items()
            if key not in parts and self._trained & set(map(id, module.parameters()))
        ]

    def _watch(self, kind: str, name: str, module: object) -> None:
        _after(getattr(module, name), "__init__", partial(self._note_call, kind))

    def _note_call(self, kind: str, method: Any, made: object, args: Any, kwargs: Any) -> None:
        caller = _caller()
        while caller and not self._path(caller.f_code) and _is_machinery(caller, made):
            caller = caller.f_back
        if caller and self._path(caller.f_code):
            bound = inspect.signature(method).bind(made, *args, **kwargs)
            names = list(bound.signature.parameters)[1 : 1 + len(args)]
            bound.apply_defaults()
            values = {
                name: value if type(value) in (bool, int, float, str) else None
                for name, value in bound.arguments.items()
            }
            self._calls[kind, id(made)] = made, CallSite(self._stack(), values, names, list(kwargs))

    def _note_module(self, _: object, module: nn.Module, *__: object) -> None:
        self._made[id(module)], self._modules[id(module)] = self._stack(outside=module), module

    def _note_forward(self, module: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or _is_wrapper(module):
            return
        stacks = self._called.setdefault(id(module), (module, []))[1]
        if (stack := self._stack()) not in stacks:
            stacks.append(stack)

    def _note_optimizer(self, *_: object) -> None:
        self._has_optimizer = True

    def _note_loader(self, _: object, loader: object, *__: object) -> None:
        if torch.is_grad_enabled():
            self._loaders[id(loader)] = loader

    def _note_backward(self, *_: object) -> None:
        self._backwards += 1
        if (stack := self._stack()) not in self._survey.backwards:
            self._survey.backwards.append(stack)
        if self._backwards >= _BACKWARDS_WITHOUT_OPTIMIZER and not self._has_optimizer:
            os._exit(0)

    def _note_copy(self, method: Any, tensor: torch.Tensor, args: Any, kwargs: Any) -> None:
        """Only a loader's batch is safe to copy without waiting: nothing writes to it again."""
        caller = _caller()
        if self._batches.get(id(tensor)) is tensor and caller and self._path(caller.f_code):
            to_gpu = method(tensor, *args, **kwargs).is_cuda and not tensor.is_cuda
            if to_gpu and (position := self._stack()[0]) not in self._survey.copies:
                self._survey.copies.append(position)

    def _stack(self, outside: object = None) -> Stack:
        """Without the frames of the methods of `outside`."""
        stack, frame = [], _caller()
        while frame:
            path = self._path(frame.f_code)
            if path and not (outside is not None and _first_argument(frame) is outside):
                _, line, _, column = _position(frame.f_code, frame.f_lasti)
                stack.append(Position(path, line or 0, column or 0))
            frame = frame.f_back
        return stack

    def _path(self, code: CodeType) -> str | None:
        return _user_file(code.co_filename, self._root)


def matmuls_use_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _after(owner: type, name: str, note: Callable[..., None]) -> None:
    """Has `note(method, instance, args, kwargs)` called after each call of a method."""
    method = getattr(owner, name)

    @wraps(method)
    def noted(self: object, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            note(method, self, args, kwargs)
        return result

    setattr(owner, name, noted)


def _is_wrapper(module: nn.Module) -> bool:
    """Under DDP, Lightning replaces its module's `forward` by the whole training step."""
    is_redirected = hasattr(module, "training_step") and "forward" in vars(module)
    return is_redirected or isinstance(module, nn.parallel.DistributedDataParallel)


def _caller() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return frame


def _is_machinery(frame: FrameType, made: object) -> bool:
    """Whether the frame only passes the call on, as a subclass or a decorator does."""
    return _first_argument(frame) is made or frame.f_locals.get("self") is made


def _first_argument(frame: FrameType) -> object:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


@cache
def _position(code: CodeType, offset: int) -> tuple[int | None, ...]:
    return next(islice(code.co_positions(), offset // 2, None))


@cache
def _user_file(name: str, root: Path) -> str | None:
    path = Path(name).resolve()
    is_installed = {"site-packages", "dist-packages"} & set(path.parts) or _OURS in path.parents
    is_users = path.suffix == ".py" and root in path.parents and not is_installed and path.is_file()
    return path.relative_to(root).as_posix() if is_users else None
