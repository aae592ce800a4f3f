"""The manual's links resolve, and the flags that it names exist."""

import fnmatch
import re
from functools import cache
from pathlib import Path

import pytest

from seqtrain.cli.commands import COMMANDS
from seqtrain.config.conditions import flag_of
from seqtrain.config.fairseq import LACKING, ignored_flags
from seqtrain.config.fairseq_families import FAMILY_OF_FLAG
from seqtrain.config.parser import opposite, with_flags
from tests.support.commands import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*\*?")
OTHER_PROGRAMS = {
    "argparse": "--help",
    "gcloud": "--accelerator-type --location --member --node-id --role --runtime-version "
    "--service --service-account --spot",
    "sbatch": "--gpus-per-node --gpus-per-task",
    "torchrun": "--nnodes --nproc-per-node --rdzv-backend --rdzv-endpoint",
}
PLACEHOLDERS = {"--no-X"}
REMOVED = {"--compilation-cache", "--one-packed-shape"}  # only the changelog may name these

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page: Path) -> str:
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page: Path) -> set[str]:
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def flags_in(text: str) -> set[str]:
    return {flag.replace("_", "-") for flag in FLAG.findall(text)}


@cache
def known_flags() -> set[str]:
    flags = {*PLACEHOLDERS, *LACKING, *FAMILY_OF_FLAG, *" ".join(OTHER_PROGRAMS.values()).split()}
    for name, command in COMMANDS.items():
        flags.update(ignored_flags(name))
        for declaration in with_flags(command.settings):
            flags.update([declaration.flag, *declaration.spec.aliases])
            if declaration.is_switch:
                flags.add(flag_of(opposite(declaration.name)))
    return flags | flags_of_scripts()


def flags_of_scripts() -> set[str]:
    """Return the flags that scripts declare. They also pass others on, which prove nothing."""
    scripts = [*ROOT.glob("scripts/*"), *ROOT.glob("scripts/benchmarks/*.py")]
    text = "\n".join(path.read_text(encoding="utf-8") for path in scripts if path.is_file())
    declarations = re.findall(r"add_argument\(\s*\"--[\w-]+|usage: .*", text)
    return flags_in(" ".join(declarations))


@every_page
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@every_page
def test_flags_exist(page):
    """A flag that ends in an asterisk, such as --reset-*, stands for all that start with it."""
    known = known_flags() | (REMOVED if page.name == "CHANGELOG.md" else set())
    patterns = flags_in(page.read_text(encoding="utf-8").replace("\\*", "*")) - known
    assert not [pattern for pattern in sorted(patterns) if not fnmatch.filter(known, pattern)]
