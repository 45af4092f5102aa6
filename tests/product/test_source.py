import ast
from collections import Counter
from pathlib import Path

import stepscope


def test_no_class_name_is_defined_twice():
    files = Path(stepscope.__file__).parent.rglob("*.py")
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert counts["Meter"] == 1
    assert [name for name, count in counts.items() if count > 1] == []
