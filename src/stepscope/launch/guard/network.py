"""Keeps a trial from servers, where it could replace a checkpoint or add to a tracker's run.

Trackers are switched off even in a trial that has a network. Those that log to files need nothing.
"""

import ctypes
import errno
import fcntl
import os
import socket
import struct
from pathlib import Path
from typing import Any

from wrapt import register_post_import_hook, wrap_function_wrapper

_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS, _UP_AND_RUNNING = 0x8914, 0x41
_OUTSIDE = "STEPSCOPE_OUTER_NETWORK"
_NAMESPACE = Path("/proc/self/ns/net")
_MLFLOW = "STEPSCOPE_MLFLOW_STORE"


def switches(scratch: Path, online: bool) -> dict[str, str]:
    """The environment variables by which each library is told to stay off its server."""
    store = f"sqlite:///{scratch}/mlflow.db"
    trackers = {
        "WANDB_MODE": "disabled",
        "MLFLOW_TRACKING_URI": store,
        _MLFLOW: store,
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "COMET_START_ONLINE": "0",
        "COMET_AUTO_LOG_DISABLE": "1",
        "NEPTUNE_MODE": "offline",
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "disabled",
    }
    offline = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    return trackers if online else trackers | offline | {_OUTSIDE: str(_NAMESPACE.readlink())}


def enter() -> None:
    """Gives this process a network of its own, with only loopback, if the system allows it."""
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET) == 0:
        bring_up_loopback()


def bring_up_loopback() -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", _UP_AND_RUNNING))


def install() -> None:
    if os.environ.get(_OUTSIDE) == str(_NAMESPACE.readlink()):  # it got no network of its own
        for name in ("connect", "connect_ex"):  # an audit hook would slow the steps that are timed
            wrap_function_wrapper(socket.socket, name, _refuse)
    # What a script passes to W&B or MLflow would win over the environment.
    register_post_import_hook(_disable_wandb, "wandb")
    register_post_import_hook(_redirect_mlflow, "mlflow.tracking._tracking_service.utils")
    register_post_import_hook(_redirect_mlflow_models, "mlflow.tracking._model_registry.utils")


def _refuse(connect: Any, own: socket.socket, args: Any, kwargs: Any) -> Any:
    if own.family in (socket.AF_INET, socket.AF_INET6):
        raise OSError(errno.ENETUNREACH, "Network is unreachable")
    return connect(*args, **kwargs)


def _disable_wandb(module: Any) -> None:
    def init(wrapped: Any, _: object, args: Any, kwargs: Any) -> Any:
        return wrapped(*args, **{**kwargs, "mode": "disabled"})

    if hasattr(module, "init"):  # W&B's folder of logs can be imported under the same name
        wrap_function_wrapper(module, "init", init)
        wrap_function_wrapper(module, "login", lambda *_: True)


def _redirect_mlflow(module: Any) -> None:
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # the empty store has neither
        os.environ.pop(name, None)
    module.get_tracking_uri = module._resolve_tracking_uri = _mlflow_store


def _redirect_mlflow_models(module: Any) -> None:
    module.get_registry_uri = module._resolve_registry_uri = _mlflow_store


def _mlflow_store(*_: object, **__: object) -> str:
    return os.environ[_MLFLOW]
