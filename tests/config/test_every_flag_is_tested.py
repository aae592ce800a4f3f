"""Every flag is given to a command by some test. This reads the tests' source."""

import ast
import re
from collections import defaultdict
from functools import cache

import pytest

from seqtrain.cli.commands import COMMANDS
from seqtrain.config.options import declarations
from tests.cli.test_no_ops import no_ops
from tests.support.commands import ROOT

# These list flags, or parse them and run nothing.
LISTS = ("tests/config/", "tests/stored/test_interface_", "tests/oracle/list_flags.py")
LISTS += ("tests/oracle/test_flags.py", "tests/data/test_flags.py")
FLAG = re.compile(r"(?<![^\s+])(--?[a-z][\w-]*)(?![^\s=+])")


def arguments_in(node, in_assertion=False):
    """The strings that could reach a command: no docstring, and nothing that a test expects."""
    if isinstance(node, ast.Constant):
        if isinstance(node.value, str) and not in_assertion:
            yield node.value
        return
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if is_docstring or (isinstance(node, ast.keyword) and node.arg == "match"):
        return
    in_assertion = isinstance(node, ast.Assert) or (in_assertion and not isinstance(node, ast.Call))
    for child in ast.iter_child_nodes(node):
        yield from arguments_in(child, in_assertion)


@cache
def own_words(path):
    """A module's flags and commands, and the helper modules that it imports."""
    tree = ast.parse(path.read_text("utf-8"))
    text = "\n".join(arguments_in(tree))
    words = {flag.replace("_", "-") for flag in FLAG.findall(text)} | (
        COMMANDS.keys() & text.split()
    )
    imports = (n for n in ast.walk(tree) if isinstance(n, ast.ImportFrom))
    modules = [m for n in imports for m in (n.module, *(f"{n.module}.{a.name}" for a in n.names))]
    if "seqtrain.train.trainer" in modules:
        words.add("train")
    paths = {ROOT / f"{m.replace('.', '/')}.py" for m in modules if m.startswith("tests.")}
    return words, [path for path in paths if path.exists() and not path.name.startswith("test_")]


def words_with_helpers(path):
    words, helpers = own_words(path)
    return words.union(*map(words_with_helpers, helpers))


def untested(commands, modules):
    """A flag that commands share needs one test. Those that only share a name need one each."""
    sharing = defaultdict(set)
    for command, settings in commands.items():
        for flag in declarations(settings):
            if not flag.spec.positional and flag not in no_ops(command):
                names = tuple(name.replace("_", "-") for name in (flag.flag, *flag.spec.aliases))
                sharing[names, flag.group, flag.spec.help].add(command)
    return [
        f"{'/'.join(sorted(owners))} {names[0]}"
        for (names, *_), owners in sharing.items()
        if not any(words & owners and words & set(names) for words in modules)
    ]


def test_every_flag_is_used_by_a_test_of_its_command():
    paths = ROOT.glob("tests/**/test_*.py")
    modules = [
        words_with_helpers(path)
        for path in paths
        if not path.relative_to(ROOT).as_posix().startswith(LISTS)
    ]
    missing = untested({name: command.settings for name, command in COMMANDS.items()}, modules)
    assert not missing, "write a test that shows the effect of: " + ", ".join(missing)


@pytest.mark.parametrize(
    ("source", "counts"),
    [
        ('seqtrain("plot", "--labels", "a")', True),
        ('assert "a" in seqtrain(*f"plot --labels={name}".split()).out', True),
        ('seqtrain("plot")  # --labels', False),
        ('"""--labels"""\nseqtrain("plot")', False),
        ('assert "--labels" in seqtrain("plot").err', False),
        ('with raises(Error, match="--labels"): seqtrain("plot")', False),
        ('seqtrain("plot", "--labels-too")', False),
        ('seqtrain("score", "--labels", "a")', False),
    ],
)
def test_what_counts_as_a_use(tmp_path, source, counts):
    (tmp_path / "test.py").write_text(source)
    modules = [words_with_helpers(tmp_path / "test.py")]
    assert ("plot --labels" not in untested({"plot": COMMANDS["plot"].settings}, modules)) == counts
