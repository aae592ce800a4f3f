"""Plants a secret in every kind of URL, and searches all that the commands print and write."""

import base64
import gzip
import io
import os
import shutil
import sys
import zipfile
from pathlib import Path
from urllib.parse import parse_qs

import pytest
import torch

from seqtrain.io import cache
from tests.support.bucket import listening
from tests.support.commands import TINY, curve, seqtrain
from tests.support.corpora import make_data

SECRET = "S3CRET"
JOB = [*TINY, "--cpu", "--max-tokens", "200", "--no-epoch-checkpoints"]
REPORTS = ["--json", "r.json.gz", "--junit-xml", "r.xml", "--markdown", "r.md"]
KINDS = {
    "password": "http://bob:{secret}@{host}/{path}",
    "token": "http://{host}/{path}?token={secret}",
    "s3": "http://{host}/{path}?X-Amz-Credential={secret}%2Fs3&X-Amz-Signature={secret}",
    "gcs": "http://{host}/{path}?X-Goog-Expires=60&X-Goog-Signature={secret}",
    "azure": "http://{host}/{path}?se=2030-01-01T00:00:00Z&sig={secret}",
    "chain": "simplecache::http://bob:{secret}@{host}/{path}",
}


class Site:
    """Serves a folder to whoever has the current secret, and runs commands that must hide it."""

    def __init__(self, folder):
        self.folder, self.secret, self.host = folder, SECRET, ""

    def __call__(self, request, start_response):
        from werkzeug.utils import send_file

        login = base64.b64decode(request.get("HTTP_AUTHORIZATION", "").removeprefix("Basic "))
        given = [login.decode().partition(":")[2]]
        given += [values[0] for values in parse_qs(request["QUERY_STRING"]).values()]
        path = self.folder / request["PATH_INFO"].lstrip("/")
        if self.secret not in given or not path.exists():
            start_response("404 Not Found" if self.secret in given else "403 Forbidden", [])
            return [b""]
        if path.is_file():
            return send_file(path, request, etag=False)(request, start_response)
        start_response("200 OK", [("Content-Type", "text/html")])
        return [f'<a href="{name}">'.encode() for name in os.listdir(path)]

    def url(self, path, kind="password"):
        return KINDS[kind].format(secret=self.secret, host=self.host, path=path)

    def run(self, *words, status=0):
        outcome = seqtrain(*words, status=status)
        assert SECRET not in outcome.out + outcome.err
        assert not leaks(Path())
        return outcome.out + outcome.err


def contents(content):
    yield content
    if content.startswith(b"\x1f\x8b"):
        yield from contents(gzip.decompress(content))
    elif content.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for name in archive.namelist():
                yield from contents(archive.read(name))


def leaks(folder):
    return [
        path
        for path in folder.rglob("*")
        if SECRET in path.name
        or (path.is_file() and any(SECRET.encode() in c for c in contents(path.read_bytes())))
    ]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    data = make_data(folder, "--joined-dictionary", train=40, valid=4, test=4)
    for split in ("train", "valid"):
        sides = [(folder / f"{split}.{side}").read_text().splitlines() for side in ("src", "tgt")]
        rows = list(map("{}\t{}\n".format, *sides))
        (folder / f"{split}.tsv").write_text("".join([*rows, rows[0]]))
    seqtrain("train", data, *JOB, "--max-update", 2, "--save-dir", folder / "run")
    return folder


@pytest.fixture
def site(served, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("SEQTRAIN_DATA_CACHE", os.path.abspath("cache"))
    site = Site(served)
    with listening(site) as address:
        site.host = address.removeprefix("http://")
        yield site


def text_job(site, kind):
    text = ["-s", "src", "-t", "tgt", "--corpus-format", "tsv", "--remove", "duplicate"]
    text += ["--trainpref", site.url("train.tsv", kind), "--validpref", site.url("valid.tsv", kind)]
    return [*text, "--srcdict", site.url("bin/dict.src.txt", kind), "--joined-dictionary"]


@pytest.mark.parametrize("kind", KINDS)
def test_s66_a_run_stores_no_credential_and_resumes_with_a_new_one(site, kind):
    def train(updates):
        base = ["--finetune-from-model", site.url("run/checkpoint_last.pt", kind)]
        outputs = [*REPORTS, "--log-file", "log", "--tensorboard-logdir", "events"]
        return site.run(
            "train", *text_job(site, kind), *JOB, *base, *outputs, "--max-update", updates
        )

    assert "***" in train(1)
    assert list(Path("cache").glob("*/removed.tsv"))
    site.secret += "-renewed"
    resumed = train(2)
    assert "resuming from" in resumed and "fetching" not in resumed
    assert "settings changed since the checkpoint: --max-update 1 -> 2\n" in resumed
    assert len(curve("checkpoints")) == 2

    again = ["train", "--config", "checkpoints/config.toml", "--max-update", 3]
    assert "in place of its credentials" in site.run(*again, status=2)
    assert "resuming from" in site.run(*again, *text_job(site, kind))


@pytest.mark.parametrize("kind", ["password", "azure"])
def test_s66_the_other_commands_store_no_credential(site, kind):
    def url(path):
        return site.url(path, kind)

    model, text = url("run/checkpoint_last.pt"), url("test.src")
    site.run("preprocess", *text_job(site, kind), "--destdir", "bin")
    site.run(
        "translate",
        "--path",
        f"{model}:{model}",
        "-i",
        text,
        "-o",
        "out.gz",
        "--cpu",
        "--max-len-b",
        2,
    )
    site.run("generate", "bin", "--gen-subset", "valid", "--path", model, "--cpu", "--max-len-b", 2)
    site.run("validate", "bin", "--path", model, "--cpu", "--metrics-file", "valid.jsonl")
    site.run("score", "--sys", text, "--ref", url("test.tgt"), "--json")
    site.run(
        "average", "--inputs", model, site.folder / "run/checkpoint_last.pt", "--output", "m.pt"
    )
    site.run("export", "--path", model, "--format", "fairseq", "--output", "fairseq.pt")
    site.run("compare", url("run"), url("run/metrics.jsonl"), *REPORTS)
    site.run("plot", url("run"), "--metric", "loss", "--output", "plot.html")


def test_s66_directories_golden_curves_and_a_configuration_file(site, tmp_path):
    config = tmp_path / "job.toml"
    config.write_text(f'golden = "{site.url("run", "token")}"\n')
    (site.folder / config.name).write_text(config.read_text())
    job = [*JOB, *REPORTS, "--max-update", 2, "--config", site.url(config.name, "s3")]
    site.run("train", f"{site.url('bin')}:{site.url('bin')}", *job)
    config.write_text(f'data = "http://bob:{SECRET * 20}@host')
    assert "not TOML" in site.run("train", "--config", config, status=2)


@pytest.mark.parametrize("kind", KINDS)
def test_s66_errors_show_no_credential(site, kind):
    site.secret = f"{SECRET},{SECRET}" if kind == "password" else SECRET
    missing = site.url("missing.tsv", kind)
    text = ["-s", "src", "-t", "tgt", "--valid-size", 1, *JOB, "--trainpref"]
    site.run("train", *text, missing, status=2)
    site.run("train", *text, site.folder / "train.tsv", "--data-cache", missing, status=2)
    site.run("train", f"{missing}:{missing}", *JOB, status=2)
    site.run("train", "data", "--max-update", missing, status=2)
    site.run("train", "data", f"--trainpraf={missing}", status=2)
    site.run("translate", "--path", missing, "--cpu", status=2)
    site.run(missing, status=2)


def test_s66_a_clients_own_message_shows_no_credential(site, server):
    assert "bucket" in site.run("train", f"s3://KEY:{SECRET}/x@bucket/bin", *JOB, status=2)


def test_s66_credentials_of_an_earlier_release_are_not_copied_onward(site, tmp_path):
    old, data = shutil.copytree(site.folder / "run", tmp_path / "old"), site.folder / "bin"
    last, metrics = old / "checkpoint_last.pt", old / "metrics.jsonl"
    payload = torch.load(last)
    payload["settings"]["data"] = payload["parts"]["data"]["path"] = site.url("bin")
    torch.save(payload, last)
    metrics.write_text(metrics.read_text().replace(str(data), site.url("bin")))
    assert sorted(leaks(old)) == [last, metrics]

    site.run("average", "--inputs", last, old / "checkpoint_best.pt", "--output", "mean.pt")
    for name in ("fairseq", "ctranslate2"):
        site.run("export", "--path", last, "--format", name, "--output", name)
    site.run("train", data, *JOB, "--max-update", 1, "--finetune-from-model", last)
    site.run("compare", old, site.folder / "run", *REPORTS)
    site.run("compare", last, old / "checkpoint_best.pt", *REPORTS)
    shutil.copy(metrics, "m.jsonl")
    site.run(
        "train",
        data,
        *JOB,
        "--max-update",
        1,
        "--no-save",
        "--save-dir",
        "new",
        "--metrics-file",
        "m.jsonl",
    )
    shutil.copy(last, old / "checkpoint_1_2.pt")
    last.unlink()  # The resumed run copies the numbered checkpoint to this name.
    site.run("train", data, *JOB, "--max-update", 2, "--save-dir", old)
    assert last.exists() and last not in leaks(old)
    site.run("train", data, *JOB, "--max-update", 3, "--save-dir", old)
    assert leaks(old) == [old / "checkpoint_1_2.pt"]


@pytest.mark.slow
def test_s66_the_files_of_check_and_of_wandb_hold_no_credential(site, monkeypatch):
    vectors = f"--encoder-embed-path={site.url('vectors')}"
    job = [site.url("bin"), *JOB, "--max-update", "1", vectors]
    (site.folder / "vectors").write_text("w0" + " 0.5" * 32 + "\n")
    site.run("check", *job, "--across", f"cpu,cpu+{vectors}", "--save-dir", "kept", *REPORTS)
    assert "***" in next(Path("kept").rglob("train.log")).read_text()

    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", os.getcwd())
    monkeypatch.setattr(sys, "argv", ["seqtrain", "train", *job])
    try:
        site.run("train", *job, "--wandb-project", "mt")
    finally:
        wandb.teardown()
    assert sys.argv[2:] == job and list(Path().rglob("*.wandb")) and not leaks(Path())


def test_a_changed_web_file_of_the_same_size_is_fetched_again(site):
    for day, content in enumerate(("old", "new"), 1):
        (site.folder / "changing").write_text(content)
        os.utime(site.folder / "changing", (0, day * 86400))
        assert cache.local_file(site.url("changing")).read_text() == content
