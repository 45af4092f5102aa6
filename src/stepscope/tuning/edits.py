"""Small edits to Python source that leave the rest of its text as it was.

Edits name nodes of the unchanged files, so any set of them can be applied together.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import libcst as cst
from libcst import matchers as m
from libcst.metadata import MetadataWrapper, ParentNodeProvider, PositionProvider

from stepscope.tuning.patches import Files, first_seen
from stepscope.tuning.records import Position

_TIGHT = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
_BLOCKS = (cst.Module, cst.IndentedBlock)


class NoEditError(Exception):
    """A fix would suit the job, but cannot be written safely. The message says why."""


class SourceFile:
    def __init__(self, path: str) -> None:
        self.path, text = path, first_seen(Path(path).resolve())
        try:
            wrapper = MetadataWrapper(cst.parse_module(text))
        except (cst.ParserSyntaxError, RecursionError):
            raise NoEditError(f"{path} could not be parsed") from None
        self.module, self._lines = wrapper.module, text.removeprefix(b"\xef\xbb\xbf").splitlines()
        self.parents = wrapper.resolve(ParentNodeProvider)
        self._calls = {
            (span.end.line, span.end.column): node
            for node, span in wrapper.resolve(PositionProvider).items()
            if isinstance(node, cst.Call)
        }

    def call_at(self, position: Position) -> cst.Call | None:
        line = b"".join(self._lines[position.line - 1 : position.line])
        as_compiled = line.decode(self.module.encoding, "replace").encode()
        column = len(as_compiled[: position.column].decode(errors="replace"))
        return self._calls.get((position.line, column))

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """The node itself comes first."""
        yield node
        if node in self.parents:
            yield from self.ancestors(self.parents[node])

    def statement(self, node: cst.CSTNode) -> Any:
        """The innermost whole statement that holds the node."""
        return next(n for n in self.ancestors(node) if isinstance(self.parents[n], _BLOCKS))

    def block(self, statement: cst.CSTNode) -> list[Any]:
        """The statement and its siblings."""
        block: Any = self.parents[statement]
        return list(block.body)

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)


read = cache(SourceFile)


@dataclass(frozen=True)
class Edit:
    """Of edits with the same class, node and name, the last one counts."""

    source: SourceFile
    node: cst.CSTNode
    name: str
    code: str


@dataclass(frozen=True)
class Argument(Edit):
    """Sets a call's argument."""

    index: int | None = None  # where it is passed by position
    in_mapping: bool = False  # it is passed in the call's last `**`


class LineBefore(Edit):
    """Adds a line above a statement."""


class LineAfter(Edit):
    """Adds a line below a statement."""


@dataclass(frozen=True)
class With(Edit):
    """Indents the statements from `node` to `last` under `with code:`."""

    last: cst.CSTNode
    loss: cst.BaseExpression | None = None  # of `loss.backward()` in `last`, which stays outside


def apply(edits: Sequence[Edit]) -> Files:
    latest = {(type(edit), edit.node, edit.name): edit for edit in edits}.values()
    files = {}
    for source in dict.fromkeys(edit.source for edit in latest):
        own = [edit for edit in latest if edit.source is source]
        module = source.module.visit(_Editor(own))
        if any(edit.code.startswith("torch.") or "=torch." in edit.code for edit in own):
            module = _import_torch(module)
        files[source.path] = module.bytes
    return files


class _Editor(cst.CSTTransformer):
    def __init__(self, edits: list[Edit]) -> None:
        self._edits = edits

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        for edit in self._at(original_node, Argument):
            updated_node = _with_argument(updated_node, edit)
        if isinstance(original_node, _BLOCKS):
            return updated_node.with_changes(body=self._body(original_node.body, updated_node.body))
        return updated_node

    def _at(self, node: cst.CSTNode, kind: type[Edit]) -> list[Any]:
        return [edit for edit in self._edits if edit.node is node and isinstance(edit, kind)]

    def _body(self, originals: Sequence[Any], statements: Sequence[Any]) -> list[Any]:
        body: list[Any] = []
        opened: tuple[With, int] | None = None
        for original, statement in zip(originals, statements, strict=True):
            if lines := [cst.parse_statement(e.code) for e in self._at(original, LineBefore)]:
                body += [lines[0].with_changes(leading_lines=statement.leading_lines), *lines[1:]]
                statement = statement.with_changes(leading_lines=[])
            for edit in self._at(original, With):
                opened = edit, len(body)
            body += [
                statement,
                *(cst.parse_statement(e.code) for e in self._at(original, LineAfter)),
            ]
            if opened and opened[0].last is original:
                body[opened[1] :] = _indented(body[opened[1] :], opened[0])
        return body


def _indented(statements: list[Any], edit: With) -> list[Any]:
    header: Any = cst.parse_statement(f"with {edit.code}:\n    pass")
    header = header.with_changes(leading_lines=statements[0].leading_lines)
    inside, after = [statements[0].with_changes(leading_lines=[]), *statements[1:]], []
    if edit.loss:
        name = cst.Name("loss")
        while m.findall(edit.source.module, m.Name(name.value)):
            name = cst.Name(f"step_{name.value}")
        line = inside.pop()
        loss = line.body[0].value.func.value
        value = loss if "\n" in edit.source.code(loss) else loss.with_changes(lpar=[], rpar=[])
        inside.append(cst.SimpleStatementLine([cst.Assign([cst.AssignTarget(name)], value)]))
        after = [line.deep_replace(loss, name)]
    return [header.with_changes(body=cst.IndentedBlock(inside)), *after]


def _with_argument(call: cst.Call, edit: Argument) -> cst.Call:
    args, value = list(call.args), cst.parse_expression(edit.code)
    named = [i for i, arg in enumerate(args) if arg.keyword and arg.keyword.value == edit.name]
    index = named[0] if named else edit.index
    if edit.in_mapping:
        index = max(i for i, arg in enumerate(args) if arg.star == "**")
        mapping = edit.source.code(args[index].value)
        value = cst.parse_expression(f'{{**{mapping}, "{edit.name}": {edit.code}}}')
    if index is not None:
        args[index] = args[index].with_changes(value=value)
        return call.with_changes(args=args)
    new = cst.Arg(value, cst.Name(edit.name), _TIGHT)
    return call.with_changes(args=[*args[:-1], *_appended(call, new)] if args else [new])


def _appended(call: cst.Call, new: cst.Arg) -> tuple[cst.Arg, cst.Arg]:
    """The last argument and the new one, which gets a line of its own if the last has one."""
    last: Any = call.args[-1]
    if isinstance(last.value, cst.GeneratorExp) and not last.value.lpar:
        bracketed = last.value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
        last = last.with_changes(value=bracketed)
    has_comma, none = isinstance(last.comma, cst.Comma), cst.SimpleWhitespace("")
    previous: Any = call.args[-2].comma if len(call.args) > 1 else None
    before = previous.whitespace_after if previous else call.whitespace_before_args
    tail = last.whitespace_after_arg
    if has_comma and not isinstance(tail, cst.ParenthesizedWhitespace):
        tail = last.comma.whitespace_after
    between: Any = cst.SimpleWhitespace(" ")
    if isinstance(before, cst.ParenthesizedWhitespace):
        between = before.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=[])
        if isinstance(tail, cst.ParenthesizedWhitespace):  # a comment stays with its argument
            between = between.with_changes(first_line=tail.first_line)
            tail = tail.with_changes(first_line=cst.TrailingWhitespace())
    comma = cst.Comma() if has_comma else cst.MaybeSentinel.DEFAULT
    return (
        last.with_changes(comma=cst.Comma(whitespace_after=between), whitespace_after_arg=none),
        new.with_changes(comma=comma, whitespace_after_arg=tail),
    )


def _import_torch(module: cst.Module) -> cst.Module:
    """It goes above the first import from torch, or else below the file's first imports."""
    body = list(module.body)
    is_import = m.SimpleStatementLine([m.Import() | m.ImportFrom()])
    imports = {
        index: module.code_for_node(line.body[0]).split()  # type: ignore[index]
        for index, line in enumerate(body)
        if m.matches(line, is_import)
    }
    of_torch = {i: words for i, words in imports.items() if words[1].partition(".")[0] == "torch"}
    if any(words[0] == "import" and "as" not in words for words in of_torch.values()):
        return module
    at = next((index + 1 for index in imports if index + 1 not in imports), 0)
    line = cst.parse_statement("import torch")
    if of_torch:
        at = min(of_torch)
        line = line.with_changes(leading_lines=body[at].leading_lines)
        body[at] = body[at].with_changes(leading_lines=[])
    return module.with_changes(body=[*body[:at], line, *body[at:]])
