"""Finds the nodes to edit, from the stacks that the survey saw."""

from collections.abc import Iterator
from typing import Any

import libcst as cst
from libcst import matchers as m

from stepscope.tuning import edits
from stepscope.tuning.edits import Argument, Edit, NoEditError, SourceFile
from stepscope.tuning.records import CallSite, Model, Position, Stack, Survey

ELSEWHERE = "is not made by a file in the working directory"
_KEEP_THE_MODULE = {"to", "cuda", "cpu", "float", "half", "bfloat16", "train", "apply"}


def call_at(position: Position) -> tuple[SourceFile, cst.Call]:
    source = edits.read(position.path)
    if call := source.call_at(position):
        return source, call
    raise NoEditError(f"no call was found at {position.path}:{position.line}")


def _calls(stack: Stack) -> Iterator[tuple[SourceFile, cst.Call]]:
    for position in stack:
        source = edits.read(position.path)
        if call := source.call_at(position):
            yield source, call


def set_argument(call: CallSite, name: str, value: object) -> Edit:
    """An argument that is only handed on, in `**kwargs`, is set where it is written."""
    code = f'"{value}"' if isinstance(value, str) else repr(value)
    source, node = call_at(call.stack[0])
    if name in call.positional:
        if any(arg.star == "*" for arg in node.args):
            raise NoEditError(f"{name} is passed in a list of arguments")
        return Argument(source, node, name, code, index=call.positional.index(name))
    for outer_source, outer in _calls(call.stack) if name in call.keywords else ():
        if any(arg.keyword and arg.keyword.value == name for arg in outer.args):
            return Argument(outer_source, outer, name, code)
        if not any(arg.star == "**" for arg in outer.args):
            break
    # A mapping without it now may have it on another device, and a second value would raise.
    mappings = sum(arg.star == "**" for arg in node.args)
    if mappings > 1:
        raise NoEditError(f"{name} may be passed in one of several mappings")
    return Argument(source, node, name, code, in_mapping=bool(mappings))


def assignment(model: Model, survey: Survey) -> tuple[SourceFile, Any, str]:
    """The statement that gives the model a name, and that name."""
    wrappers = [call_at(call.stack[0])[1] for call in survey.calls.get("ddp", [])]
    for source, call in _calls(model.made):
        node: Any = call
        while True:  # out through `.to(device)` and DDP
            parent: Any = source.parents[node]
            is_chained = isinstance(parent, cst.Attribute) and parent.attr.value in _KEEP_THE_MODULE
            if not (is_chained or source.parents.get(parent) in wrappers):
                break
            node = source.parents[parent]
        statement = source.statement(node)
        target = _target(source, node)
        is_named = isinstance(target, cst.Name | cst.Attribute)
        if is_named and isinstance(statement, cst.SimpleStatementLine):
            return source, statement, source.code(target)
        if not isinstance(parent, cst.Return):
            raise NoEditError(f"the model gets no name of its own where {source.path} makes it")
    raise NoEditError(f"the model {ELSEWHERE}")


def _target(source: SourceFile, value: cst.CSTNode) -> Any:
    """What the value is assigned to, also in `model, losses = Net(), []`."""
    parent = source.parents[value]
    if isinstance(parent, cst.Element):
        values: Any = source.parents[parent]
        names = getattr(_target(source, values), "elements", [])
        is_paired = len(names) == len(values.elements)
        return names[values.elements.index(parent)].value if is_paired else None
    if isinstance(parent, cst.Assign):
        return parent.targets[0].target
    return parent.target if isinstance(parent, cst.AnnAssign) else None


def call_on_model(model: Model, survey: Survey, method: str, arguments: str = "") -> Edit:
    """The line follows those that set the model up, such as `model.apply(initialize)`."""
    source, statement, name = assignment(model, survey)
    block = source.block(statement)
    for following in block[block.index(statement) + 1 :]:
        is_call = m.matches(following, m.SimpleStatementLine([m.Expr(m.Call())]))
        if not (is_call and source.code(following.body[0]).startswith(f"{name}.")):
            break
        statement = following
    return edits.LineAfter(source, statement, method, f"{name}.{method}({arguments})")


def setting(survey: Survey, name: str, code: str) -> Edit:
    """A line that sets something for the whole process, above the one that makes the model."""
    for model in survey.models:
        for source, call in _calls(model.made):
            return edits.LineBefore(source, source.statement(call), name, code)
    raise NoEditError(f"the model {ELSEWHERE}")


def around_forward(survey: Survey, code: str) -> list[Edit]:
    """A `with` block from each call of a model up to its `backward`, so the loss is inside."""
    forwards = [call for model in survey.models for s in model.calls for _, call in _calls(s)]
    backwards = [call for stack in survey.backwards for _, call in _calls(stack[:1])]
    found: dict[cst.CSTNode, Edit] = {}
    for stack in survey.backwards:
        source, backward = next(_calls(stack[:1]), (None, None))
        if not source or not backward:
            raise NoEditError("the backward pass is not called by a file in the working directory")
        edit = _before_backward(source, backward, forwards, backwards, code)
        found[edit.node] = edit
    if not found:
        raise NoEditError("no call of backward was seen")
    return list(found.values())


def _before_backward(
    source: SourceFile,
    backward: cst.Call,
    forwards: list[cst.Call],
    backwards: list[cst.Call],
    code: str,
) -> Edit:
    def holds(statement: cst.CSTNode, calls: list[cst.Call]) -> bool:
        is_definition = isinstance(statement, cst.FunctionDef | cst.ClassDef)
        return not is_definition and any(statement in source.ancestors(call) for call in calls)

    last = source.statement(backward)
    block = source.block(last)
    span = block[: block.index(last)]
    while any(holds(each, backwards) for each in span):
        span.pop(0)
    while span and not holds(span[0], forwards):
        span.pop(0)
    # As in `criterion(model(x), y).backward()`, but not in `scaler.scale(loss).backward()`
    computed = m.Call(~m.Attribute(attr=m.Name("scale"))) | m.BinaryOperation()
    inline = m.Call(m.Attribute(computed, m.Name("backward")))
    is_inline = m.matches(last, m.SimpleStatementLine([m.Expr(inline)]))
    loss = last.body[0].value.func.value if is_inline else None
    if loss and (holds(last, forwards) or (span and isinstance(loss, cst.Call))):
        return edits.With(source, [*span, last][0], "autocast", code, last, loss)
    # What follows the last line that names the loss, such as `zero_grad`, stays outside.
    names = m.OneOf(*(m.Name(name.value) for name in _variables(backward)))
    while span and not (holds(span[-1], forwards) or m.findall(span[-1], names)):
        span.pop()
    if not span or holds(last, forwards):
        raise NoEditError("the model's call and the loss do not stand in one block with backward")
    return edits.With(source, span[0], "autocast", code, span[-1])


def _variables(node: cst.CSTNode) -> Iterator[cst.Name]:
    if isinstance(node, cst.Name):
        yield node
    for child in [node.value] if isinstance(node, cst.Attribute) else node.children:
        yield from _variables(child)


def ignores_second_result(call: CallSite) -> bool:
    """As `f()[0]` and `x, _ = f()` do."""
    source, node = call_at(call.stack[0])
    first = m.Subscript(slice=[m.SubscriptElement(m.Index(m.Integer("0")))])
    unpacked = m.Assign([m.AssignTarget(m.Tuple([m.DoNotCare(), m.Element(m.Name("_"))]))])
    return m.matches(source.parents[node], first | unpacked)
