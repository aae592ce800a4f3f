"""The demo's German, and the demo itself from an installed copy."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from seqtrain.cli import demo
from seqtrain.cli import demo_corpus as words
from seqtrain.cli.demo_corpus import Clause, Phrase, sentence, write_corpus
from tests.support.commands import ROOT, record, seqtrain

NOUNS = {noun.english: noun for noun in words.BEINGS + words.THINGS}
VERBS = {verb.english[0]: verb for verb in words.BEING_VERBS + words.THING_VERBS}
OLD = ("old", "alt")


@pytest.mark.parametrize(
    ("determiner", "noun", "plural", "forms"),
    [
        ("the", "man", False, "der alte Mann, den alten Mann, dem alten Mann"),
        ("the", "woman", False, "die alte Frau, die alte Frau, der alten Frau"),
        ("the", "book", False, "das alte Buch, das alte Buch, dem alten Buch"),
        ("the", "guest", True, "die alten Gäste, die alten Gäste, den alten Gästen"),
        ("a", "man", False, "ein alter Mann, einen alten Mann, einem alten Mann"),
        ("my", "aunt", False, "meine alte Tante, meine alte Tante, meiner alten Tante"),
        ("our", "car", False, "unser altes Auto, unser altes Auto, unserem alten Auto"),
        ("my", "car", True, "meine alten Autos, meine alten Autos, meinen alten Autos"),
    ],
)
def test_articles_and_adjectives_agree(determiner, noun, plural, forms):
    phrase = Phrase(determiner, NOUNS[noun], plural, OLD)
    assert ", ".join(map(phrase.german, ("nominative", "accusative", "dative"))) == forms


def test_the_finite_verb_is_second_in_a_main_clause_and_last_in_a_subordinate_one():
    aunt, children = Phrase("a", NOUNS["aunt"]), Phrase("the", NOUNS["child"], plural=True)
    main = Clause(aunt, VERBS["help"], children, words.MODALS[1])
    reason = Clause(children, VERBS["take"], Phrase("my", NOUNS["key"]), words.PERFECT)
    assert sentence(main, ("today", "heute"), (("because", "weil"), reason)) == (
        "Today an aunt must help the children because the children have taken my key.",
        "Heute muss eine Tante den Kindern helfen, "
        "weil die Kinder meinen Schlüssel genommen haben.",
    )


def test_no_sentence_occurs_twice(tmp_path):
    write_corpus(tmp_path, {"test": 500, "train": 3000}, seed=1)
    texts = ((tmp_path / f"{split}.en").read_text() for split in ("test", "train"))
    assert len(set("".join(texts).splitlines())) == 3500


def test_the_demo_leaves_a_folder_with_files_alone(tmp_path):
    (tmp_path / "train.en").write_text("mine")
    assert "new or empty" in seqtrain("demo", "--output", tmp_path, status=2).err
    assert (tmp_path / "train.en").read_text() == "mine"


def run(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    shutil.copytree(ROOT / "seqtrain", folder / "seqtrain", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def installed(requirement, folder):
    """Install into a new environment that borrows this one's packages and has no compiler."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile")
    run(folder / "bin/python", "-m", "pip", "install", "--ignore-installed", *offline, requirement)

    def sources(package):
        files = (file for file in package.rglob("*") if file.is_file() and file.suffix != ".pyc")
        return {file.relative_to(package) for file in files}

    assert sources(packages / "seqtrain") == sources(folder.parent / "checkout" / "seqtrain")
    environment = {"PATH": str(folder / "bin"), "HOME": str(folder), "OMP_NUM_THREADS": "1"}
    return lambda *words, **options: run("seqtrain", *words, cwd=folder, env=environment, **options)


@pytest.mark.slow
@pytest.mark.extended
def test_from_a_wheel_and_without_a_compiler_the_demo_learns_german(checkout, tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, checkout)
    command = installed(next(tmp_path.glob("*.whl")), tmp_path / "environment")
    assert "demo" in command("--help")
    kept = tmp_path / "kept"
    out = command("demo", "--max-update", 250, "--target-correct", 0.8, "--output", kept)

    expected, translated = (
        (kept / f"test.{end}").read_bytes().splitlines() for end in ("de", "out")
    )
    right = sum(one == other for one, other in zip(expected, translated, strict=True))
    assert right >= 160
    assert f"{right} of 200 unseen synthetic sentences" in out


@pytest.mark.slow
@pytest.mark.extended
def test_from_a_git_url_the_demo_runs(checkout, tmp_path):
    git = ("git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    own = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    for step in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        run(*git, *step, env=own)
    command = installed(f"git+{checkout.as_uri()}", tmp_path / "environment")
    assert "\n0 of 200 unseen" in command("demo", "--max-update", 1, "--seed", 5, status=3)


@pytest.mark.slow
def test_the_demo_follows_its_seed_and_admits_failure(tmp_path, monkeypatch):
    monkeypatch.setitem(demo._SIZES, "train", 2000)
    kept = tmp_path / "kept"
    out = seqtrain("demo", "--max-update", 1, "--seed", 5, "--output", kept, status=3).out
    assert "\n0 of 200 unseen" in out and "[wrong: " in out
    assert record(kept / "run", "run")[0]["settings"]["seed"] == 5
    write_corpus(tmp_path, {"test": 200}, seed=5)
    assert (kept / "test.de").read_bytes() == (tmp_path / "test.de").read_bytes()
