import importlib.util
import re
import sys
from xml.etree import ElementTree

import pygraphviz
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.captures import run_examples
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepscope
from stepscope import UsageError, region
from stepscope.live.graph.nodes import read_graph
from stepscope.live.regions import region_log
from stepscope.live.torch_private import autograd


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        with region("mlp") if self.training else torch.enable_grad():
            change = self.down(self.up(self.norm(x)).relu())
        return x + change


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def drawn(tensor, folder, **options):
    return pygraphviz.AGraph(str(stepscope.graph(tensor, folder / "g.dot", **options)))


def labels(graph):
    return [node.attr["label"].split("\\n") for node in graph.nodes()]


def texts(path):
    return [e.text for e in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


needs_saved_sizes = pytest.mark.skipif(torch.__version__ < "2.10", reason="torch hides them")


def test_saved_sizes_that_torch_hides_are_not_called_zero(tmp_path, monkeypatch):
    monkeypatch.setattr(autograd, "SHOWS_SAVED_TENSORS", False)
    assert '"1 operator; saved sizes need torch 2.10"' in drawn(leaf(3).exp(), tmp_path).string()


@needs_saved_sizes
def test_nodes_have_regions_shapes_names_and_saved_bytes(tmp_path):
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    with region("body"):
        hidden = model(leaf(16, 8))
    loss = hidden.sum()
    graph = drawn(loss, tmp_path, model=model)
    assert ["0.weight", "32×8"] in labels(graph)
    assert ["ReluBackward0", "16×32", "saves 2.0 KiB"] in labels(graph)
    assert ["AddmmBackward0", "16×4"] in labels(graph)  # its input and weight are counted already
    (body,) = graph.subgraphs()
    assert "body: 2.5 KiB" in body.string()
    assert (len(graph), len(body), graph.number_of_edges()) == (11, 10, 10)


@pytest.mark.parametrize("reentrant", [False, True])
def test_drawing_reruns_nothing_and_leaves_backward_as_it_was(tmp_path, reentrant):
    x, runs = leaf(4, 4), []

    def block(x):
        runs.append(1)
        return (x @ x).sin()

    checkpoint(block, x, use_reentrant=reentrant).sum().backward()
    expected, x.grad = x.grad, None
    loss = checkpoint(block, x, use_reentrant=reentrant).sum()
    drawn(loss, tmp_path)
    assert len(runs) == 3
    loss.backward()
    assert torch.equal(x.grad, expected)
    released = drawn(loss, tmp_path).string()
    assert "saves" not in released
    assert ("0 B saved" in released) == (torch.__version__ >= "2.10")


nested_regions = st.recursive(
    st.none(), lambda inner: st.tuples(st.sampled_from("ab"), st.lists(inner, max_size=4))
)


@given(st.lists(nested_regions, max_size=5))
def test_each_node_is_in_the_regions_that_were_open(program):
    expected, tensors = {}, [leaf(1)]

    def run(items, path):
        for item in items:
            if item is None:
                tensors.append(tensors[-1].sin())
                expected[tensors[-1].grad_fn] = path
            else:
                with region(item[0]):
                    run(item[1], (*path, item[0]))

    with region("still open"):
        run(program, ("still open",))
        assert region_log.regions_of(expected) == expected


@pytest.mark.parametrize("grouping", ["parameters", "tags", "regions"])
def test_like_layers_fold_into_one_box(tmp_path, grouping):
    model = nn.Sequential(*(Block() for _ in range(32))).train(grouping == "regions")
    if grouping == "tags":
        stepscope.tag_modules(model)
    loss = model(leaf(2, 8)).sum()
    graph = drawn(loss, tmp_path, model=model)
    assert len(graph) <= 120
    (folded,) = (label for label in labels(graph) if "more like the first" in label[0])
    repeats = int(re.search(r"\((\d+) more", folded[0])[1])
    assert repeats == (29 if grouping == "parameters" else 31)  # the two ends cannot be told
    assert folded[1].endswith(f" {repeats * 288:,} parameters")
    assert len(drawn(loss, tmp_path, max_nodes=None)) == len(read_graph(loss.grad_fn, None))


def test_a_hundred_thousand_nodes_need_no_recursion(tmp_path):
    x = leaf(1)
    for _ in range(100_000):
        x = -x
    shown = texts(stepscope.graph(x, tmp_path / "g.svg"))
    counts = [int(text.split()[0].replace(",", "")) for text in shown if text.endswith("operators")]
    assert sum(counts) == 100_000
    assert len(counts) <= 120
    middle = x.grad_fn.next_functions[0][0]
    del x, middle  # freeing such a chain must not overflow the stack either


def test_names_stay_text(tmp_path):
    name = 'a "<b>" &lt; \\N \\'
    with region(name):
        x = -leaf(1)
    assert name in texts(stepscope.graph(x, tmp_path / "g.svg"))


def test_a_region_that_has_stopped_noting_says_so_and_resumes(tmp_path):
    forward = region("much used")(lambda: -leaf(1))
    for _ in range(4100):
        x = forward()
    with pytest.warns(UserWarning, match="much used"):
        drawn(x, tmp_path)
    assert "much used" in drawn(forward(), tmp_path).string()


@needs_saved_sizes
def test_sparse_tensors_and_a_lone_leaf(tmp_path):
    product = torch.sparse.mm(torch.eye(4).to_sparse(), leaf(4, 2))
    assert "saves" in drawn(product, tmp_path).string()
    assert labels(drawn(leaf(3), tmp_path)) == [["input", "3"]]


def test_without_pygraphviz_a_system_dot_draws_or_the_error_names_the_fix(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert stepscope.graph(-leaf(1), tmp_path / "g.dot").read_text().startswith("digraph")
    with pytest.raises(UsageError, match=r"stepscope\[graph\]"):
        stepscope.graph(-leaf(1), tmp_path / "g.svg")
    (tmp_path / "dot").write_text(
        f"#!{sys.executable}\nimport sys, pygraphviz\n"
        "graph = pygraphviz.AGraph(string=sys.stdin.read())\n"
        "sys.stdout.buffer.write(graph.draw(format=sys.argv[1][2:], prog='dot'))"
    )
    (tmp_path / "dot").chmod(0o755)
    assert stepscope.graph(-leaf(1), tmp_path / "g.png").read_bytes().startswith(b"\x89PNG")


def test_misuse_raises(tmp_path):
    (tmp_path / "file").touch()
    for tensor, name, message in [
        (torch.ones(1), "g.svg", "no autograd graph"),
        (1.5, "g.svg", "takes a tensor"),
        (leaf(1), "g.pdf", "must end in"),
        (leaf(1), "file/g.dot", "cannot write"),
    ]:
        with pytest.raises(UsageError, match=message):
            stepscope.graph(tensor, tmp_path / name)


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("meter.md", "Draw the autograd graph")
    assert "0.weight" in texts(tmp_path / "graph.svg")
    assert (tmp_path / "graph.png").read_bytes().startswith(b"\x89PNG")
