"""What seqtrain writes is no more open than its source, or than what it replaces."""

import os
from pathlib import Path

import pytest

from seqtrain.io import cache, files, outputs
from tests.support.commands import TINY, seqtrain

JOB = [*TINY, "--cpu", "--max-tokens", "400", "--max-update", "1", "--no-epoch-checkpoints"]
ENTRY = "0123456789abcdef0123"


@pytest.fixture(autouse=True)
def usual_umask(work, monkeypatch):
    monkeypatch.delenv("SEQTRAIN_DATA_CACHE", raising=False)
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return Path(path).stat().st_mode & 0o777


def modes_in(folder):
    return {mode(path) for path in Path(folder).rglob("*")}


def folder_with(name, bits):
    os.makedirs(name)
    os.chmod(name, bits)
    return Path(name)


def corpus(work, prose, bits, prefix="c"):
    work.paired(*(side[:30] + side[:1] for side in prose), prefix)
    os.chmod(f"{prefix}.de", bits)
    return prefix


def prepared(prefix, root, *flags):
    text = ["-s", "en", "-t", "de", "--trainpref", prefix, "--valid-size", 2, "--data-cache", root]
    log = seqtrain("train", *text, *JOB, "--no-save", *flags).out
    return Path(log.partition("its report are in ")[2].partition("\n")[0])


@pytest.mark.parametrize(
    ("file", "folder", "expected"),
    [(0o600, 0o755, 0o600), (0o640, 0o755, 0o640), (0o644, 0o700, 0o600), (0o644, 0o755, 0o644)],
)
def test_s67_prepared_text_is_no_more_readable_than_the_corpus(work, prose, file, folder, expected):
    folder_with("text", folder)
    work.run(corpus(work, prose, file, "text/c"), "--valid-size", 2, "--remove", "duplicate")
    assert {"valid.de", "report.txt", "removed.tsv"} <= set(os.listdir(work.last))
    assert modes_in(work.last) == {expected}


def test_s67_a_new_cache_is_private(work, prose):
    prepared(corpus(work, prose, 0o644), "cache")
    assert mode("cache") == 0o700 and modes_in("cache") == {0o700, 0o600}


def test_s67_a_log_with_samples_of_a_private_corpus_is_private(work, prose):
    prepared(corpus(work, prose, 0o600), "cache", "--log-file", "log")
    assert "sample" in Path("log").read_text() and mode("log") == 0o600


@pytest.mark.parametrize("place", ["default", "named", "with other files", "open to all"])
def test_s67_an_existing_cache_becomes_private(monkeypatch, tmp_path, place):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    before = {"default": 0o775, "open to all": 0o1777}.get(place, 0o755)
    root = folder_with("seqtrain/data", before)
    (folder_with(root / ENTRY / "files", 0o755) / "corpus").touch()
    if place == "with other files":
        (root / "notes").touch()
    cache.cache_root(None if place == "default" else str(root))
    assert mode(root / ENTRY) == 0o700 and modes_in(root / ENTRY) == {0o700, 0o600}
    assert mode(root) == (0o700 if place in ("default", "named") else before & 0o777)
    assert place != "with other files" or mode(root / "notes") == 0o644


def test_s67_a_team_shares_only_the_text_that_it_may_read(work, prose, monkeypatch):
    root = folder_with("team", 0o2775)
    entry = prepared(corpus(work, prose, 0o640), root)
    assert (mode(root), mode(entry), modes_in(entry)) == (0o775, 0o750, {0o640})
    os.chmod("c.de", 0o600)
    assert prepared("c", root) == entry and mode(entry) == 0o700
    work.paired(*(side[30:60] for side in prose))
    assert mode(prepared("c", root)) == 0o700

    monkeypatch.setenv("SEQTRAIN_DATA_CACHE", str(root))
    files.write_bytes("memory://s67/corpus", b"text")
    home = cache.local_file("memory://s67/corpus").parents[1]
    assert {mode(home), *modes_in(home)} == {0o700, 0o600}


def test_s67_a_teammates_entry_is_used_if_readable_and_never_replaced(monkeypatch):
    def build(new):
        (new / "a").write_text("text")

    theirs = cache.built_folder(folder_with("team", 0o2770) / ENTRY, build)
    monkeypatch.setattr(os, "geteuid", lambda: 4321)
    assert cache.built_folder(theirs, build) == theirs
    (theirs / "checksums.json").unlink()  # A private entry's cannot be read either.
    ours = cache.built_folder(theirs, build)
    assert ours.name == f"{ENTRY}-4321" and os.listdir(theirs) == ["a"]
    with outputs.exclusive("team/out"):
        assert mode("team/.out.seqtrain.lock") & 0o060 == 0o060


def test_s67_replaced_outputs_keep_their_modes_and_unfinished_ones_are_private():
    (folder_with("model", 0o750) / "a").touch(0o600)
    with outputs.replace_directory("model", bool) as new:
        assert mode(new) == 0o700
        (new / "a").touch()
    assert (mode("model"), mode("model/a")) == (0o750, 0o600)
    with outputs.add_to_directory(Path("model"), bool) as new:
        assert mode(new) == 0o700
        (new / "a").touch()
    with outputs.open_output("new"):
        assert [mode(path) for path in Path().glob("*.partial")] == [0o600]
    files.copy("model/a", "copy")
    assert (mode("model/a"), mode("copy"), mode("new")) == (0o600, 0o600, 0o644)


def test_s67_what_is_made_from_a_private_model_or_text_is_private(data, work):
    seqtrain("train", data, *JOB)
    last, best = "checkpoints/checkpoint_last.pt", "checkpoints/checkpoint_best.pt"
    for path in (last, work.write("in", "w1 w2\n")):
        os.chmod(path, 0o600)
    seqtrain("average", "--inputs", best, last, "--output", "mean.pt")
    seqtrain("export", "--path", last, "--format", "ctranslate2", "--output", "export")
    seqtrain("translate", "--path", best, "-i", "in", "-o", "out", "--cpu", "--max-len-b", 2)
    assert (mode("mean.pt"), mode("export"), mode("out")) == (0o600, 0o700, 0o600)
