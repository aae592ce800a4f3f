"""No files of seqtrain import each other in a circle.

Every import statement counts, also inside a function or under TYPE_CHECKING. A module that is
loaded by name at run time, as a criterion or a task is, does not. Nor do the type hints with which
an __init__ declares the names that its `__getattr__` loads in that way.
"""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "seqtrain"


def nodes_of(path):
    """Walk a file's syntax tree, without the TYPE_CHECKING block of a lazily loading __init__."""
    tree = ast.parse(path.read_bytes())
    functions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    if path.name == "__init__.py" and "__getattr__" in functions:
        tree.body = [n for n in tree.body if not ast.unparse(n).startswith("if TYPE_CHECKING:")]
    return ast.walk(tree)


def import_graph(package):
    """Map each module of the package to the modules of the package that it imports."""
    paths = {}
    for path in sorted(package.rglob("*.py")):
        parts = path.relative_to(package.parent).with_suffix("").parts
        paths[".".join(parts).removesuffix(".__init__")] = path
    graph = {}
    for module, path in paths.items():
        parent = ".".join(path.parent.relative_to(package.parent).parts)
        imported = set()
        for node in nodes_of(path):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), parent)
                # `from a import b` imports the file a/b.py if there is one, and else the file of a.
                names = (f"{base}.{alias.name}" for alias in node.names)
                imported.update(name if name in paths else base for name in names)
        graph[module] = sorted(imported & paths.keys())
    return graph


def find_circle(package):
    """Return the modules of one circle, each importing the next, or an empty list."""
    try:
        TopologicalSorter(import_graph(package)).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def test_no_files_import_each_other_in_a_circle():
    assert "seqtrain.train.trainer" in import_graph(PACKAGE)["seqtrain.train.job"]
    circle = find_circle(PACKAGE)
    assert not circle, " imports ".join(circle)


@pytest.mark.parametrize(
    ("source", "is_circle"),
    [
        ("import toy.a", True),
        ("from toy import a", True),
        ("from .a import name", True),
        ("def late():\n    from toy.a import name", True),
        ("if TYPE_CHECKING:\n    from toy.a import Name", True),
        ("from toy import name", False),
        ("import_module('toy.a')", False),
    ],
)
def test_every_kind_of_import_statement_counts(tmp_path, source, is_circle):
    package = tmp_path / "toy"
    package.mkdir()
    for name, text in {"__init__": "", "a": "import toy.b", "b": source}.items():
        (package / f"{name}.py").write_text(text)
    assert set(find_circle(package)) == ({"toy.a", "toy.b"} if is_circle else set())
