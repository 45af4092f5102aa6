"""What the calls of a script's models tell: amounts with no loader, evaluation and rollouts."""

import weakref
from typing import Any

import torch

from stepscope.common.markers import ROLLOUT
from stepscope.launch.hooks.auto_meter import meter
from stepscope.launch.hooks.torch_loop import captured_calls
from stepscope.live.devices import cuda
from stepscope.live.meter import running, timers
from stepscope.live.regions import module_tags
from stepscope.live.torch_private import autograd, compiler
from stepscope.live.torch_private.modules import GuestHook

_HOOK_KEY = -(2**31)  # torch's own count up from 0, and those of tags down
_LEAST_ROLLOUT_CALLS = 4  # fewer are a teacher's or a target's forward pass
_WATCHED_STEPS = 16
_MOST_STEPS_APART = 4  # what comes as often is part of training, and no evaluation


class Models:
    """Watches the outermost modules. Those inside them get no hook, and so cost nothing."""

    def __init__(self) -> None:
        self._hook = GuestHook(_HOOK_KEY)
        self._trained = weakref.WeakValueDictionary[int, torch.nn.Module]()
        self._leader = -1, 0  # a step, and the id of the model whose inputs are its amounts
        self._evaluation = -_MOST_STEPS_APART - 1, True  # the last one's step, and if it was rare
        self._rollout_at: int | None = None
        self.calls = 0  # without gradients, in a row
        self._timer: timers.RegionTimer | None = None  # while it times a rollout

    def watch(self) -> None:
        for model in module_tags.models():
            self._hook.add_before(model, self._before_call)

    def remove(self) -> None:
        self._hook.remove()

    def is_trained(self, module: object) -> bool:
        return id(module) in self._trained

    def evaluates_rarely(self) -> bool:
        """Call when a trained model leaves training mode."""
        step, (last, _) = meter.steps, self._evaluation
        if step != last:
            self._evaluation = step, step - last > _MOST_STEPS_APART
        return self._evaluation[1]

    def end_rollout(self) -> None:
        if self.calls >= _LEAST_ROLLOUT_CALLS:
            self._rollout_at = meter.steps
        if self._timer:
            self._timer.leave(ROLLOUT)
        self.calls, self._timer = 0, None

    def _before_call(self, model: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            return
        if not (meter.is_free() and meter.recorder) or autograd.is_in_backward():
            return
        if torch.is_grad_enabled():
            self._note_training(model, args, kwargs)
        elif self.is_trained(model) and not meter.recorder.is_paused:
            self.calls += 1
            last, timer = self._rollout_at, running.regions
            is_due = last is not None and meter.steps - last <= _MOST_STEPS_APART
            if self.calls == 1 and is_due and timer and not timer.is_open:
                self._timer = timer
                timer.enter(ROLLOUT)

    def _note_training(self, model: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if not self.is_trained(model):
            inner: Any = model  # a script may switch the mode of the module inside a wrapper
            while isinstance(inner, torch.nn.Module):
                self._trained[id(inner)] = inner
                parts = dict(inner.named_children())
                inner = parts.get("module", parts.get("_orig_mod"))
        meter.note_training_mode(model)  # some models are trained in eval mode
        if self.calls:
            self.end_rollout()
        if meter.knows_amounts:
            if self._rollout_at is None and meter.steps > _WATCHED_STEPS:
                self.remove()  # the loader tells all that the calls would
        elif cuda.is_capturing_graph():  # which computes nothing until it is replayed
            captured_calls.append((id(model), (args, kwargs)))
        else:
            self.count_inputs(id(model), (args, kwargs))

    def count_inputs(self, model_id: int, inputs: object) -> None:
        if meter.knows_amounts or not meter.recorder or meter.recorder.is_paused:
            return
        if self._leader[0] != meter.steps:
            self._leader = meter.steps, model_id
        if self._leader[1] == model_id:
            meter.recorder.add(inputs)


compiler.run_uncompiled(Models._before_call, with_callees=True)
