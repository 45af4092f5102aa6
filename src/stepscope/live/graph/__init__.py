"""`stepscope.graph`: a picture of the autograd graph behind a tensor."""

import importlib.util
import os
import shutil
import subprocess
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.autograd.graph import Node, get_gradient_edge

from stepscope.common.errors import StepscopeError, UsageError
from stepscope.live.graph.dot import fold, to_dot
from stepscope.live.graph.nodes import read_graph
from stepscope.live.regions.forward_ranges import resume_noting
from stepscope.live.torch_private import autograd

_FORMATS = ("dot", "svg", "png")


def graph(
    tensor: torch.Tensor,
    path: str | os.PathLike[str],
    *,
    model: nn.Module | None = None,
    max_nodes: int | None = 120,
) -> Path:
    """Draws what backward will run for `tensor`, and returns the path. The graph stays usable.

    Args:
        tensor: A result of the forward pass, such as the loss.
        path: The file to write; it ends in .dot, .svg or .png.
        model: Gives parameters their names and, where there are no regions, groups by module.
        max_nodes: A larger graph is folded by region or module to this many boxes. None draws all.
    """
    file = Path(path)
    form = file.suffix.lower().removeprefix(".")
    if form not in _FORMATS:
        raise UsageError(f"{file}: the name of a graph must end in .dot, .svg or .png")
    if max_nodes is not None and max_nodes < 1:
        raise UsageError(f"max_nodes must be 1 or more, or None, not {max_nodes}")
    if model is not None and not isinstance(model, nn.Module):
        raise UsageError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    root = _node_of(tensor)
    if missed := resume_noting(autograd.sequence_number(root)):
        warnings.warn(
            f"stepscope: the graph may lack the regions {', '.join(map(repr, missed[:5]))}, which "
            "stop noting their nodes after many uses; the next forward pass will have them",
            stacklevel=2,
        )
    nodes = read_graph(root, model)
    source = to_dot(nodes, fold(nodes, max_nodes), autograd.SHOWS_SAVED_TENSORS)
    content = source.encode() if form == "dot" else _draw(source, form)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    except OSError as error:
        raise UsageError(f"{file}: cannot write the graph ({error.strerror})") from None
    return file


def _node_of(tensor: torch.Tensor) -> Node:
    if not isinstance(tensor, torch.Tensor):
        raise UsageError(f"graph takes a tensor, such as the loss, not {type(tensor).__name__}")
    if not tensor.requires_grad:
        raise UsageError(
            "the tensor has no autograd graph: it is detached, was made under no_grad, or "
            "depends on nothing that requires a gradient"
        )
    return tensor.grad_fn or get_gradient_edge(tensor).node


def _draw(source: str, form: str) -> bytes:
    if importlib.util.find_spec("pygraphviz"):
        import pygraphviz

        return bytes(pygraphviz.AGraph(string=source).draw(format=form, prog="dot"))
    if not (program := shutil.which("dot")):
        raise UsageError(
            f"drawing {form.upper()} needs Graphviz: pip install 'stepscope[graph]', put dot on "
            "PATH, or write a .dot file"
        )
    done = subprocess.run([program, f"-T{form}"], input=source.encode(), capture_output=True)
    if done.returncode:
        raise StepscopeError(f"{program} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
