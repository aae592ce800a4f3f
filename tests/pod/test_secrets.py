"""Where the values of --env may go, and which files --install may send."""

import io
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from seqtrain.pod import bundle
from tests.pod.stand_in import AWAIT_GO, ROOT, lines_of
from tests.support.commands import seqtrain

SECRET = "hunter2-S3CRET"
USES_IT = 'echo "$KEY" | tr a-zA-Z n-za-mN-ZA-M'
ROTATED = "uhagre2-F3PERG"


def files_with_secret(folder):
    def content(path):
        if not zipfile.is_zipfile(path):
            return path.read_bytes()
        with zipfile.ZipFile(path) as archive:
            return b"".join(map(archive.read, archive.namelist()))

    files = filter(Path.is_file, folder.rglob("*"))
    return [path for path in files if SECRET.encode() in content(path)]


@pytest.mark.slow
def test_s66_a_running_job_has_its_secret_in_no_file_log_or_command_line(pod):
    pod.env["TMPDIR"] = str(pod.folder)
    script, flags = f"{USES_IT}; {AWAIT_GO}", ["--install-command", USES_IT]
    launcher = pod.start(script, *flags, "--env", f"KEY={SECRET}")
    assert [launcher.stdout.readline().split()[-1] for _ in range(4)] == [ROTATED] * 4
    leaks, line = files_with_secret(pod.folder), Path(f"/proc/{launcher.pid}/cmdline")
    command_line = line.read_text() if line.exists() else ""
    pod.set("go")
    out = pod.output(launcher)
    assert not leaks and SECRET not in command_line + out + pod.err


@pytest.mark.slow
def test_s66_a_name_alone_passes_the_value_on_and_attaching_leaves_no_copy(pod):
    pod.set("hosts", 1)
    pod.env["KEY"] = SECRET
    assert lines_of(pod.run(USES_IT, "--env", "KEY"), 0) == [ROTATED]
    job = pod.err.partition("--attach ")[2].split()[0]
    pod.run(USES_IT, "--env", "KEY", "--attach", job)
    assert not files_with_secret(pod.folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "status"), [(["--install-command", "false"], 1), (["--attach", "typo"], 4)]
)
def test_s66_a_job_that_never_starts_leaves_no_secret(pod, flags, status):
    pod.set("hosts", 1)
    pod.run("true", "--env", f"KEY={SECRET}", *flags, status=status)
    assert not files_with_secret(pod.folder)


@pytest.mark.parametrize(
    ("line", "status"),
    [
        (f"pod --env KEY={SECRET} --dry-run --install -- ls", 0),
        (f"pod --env my-key={SECRET} -- ls", 2),
        (f"pod --env {SECRET} -- ls", 2),
        (f"pod --env KEY= {SECRET} -- ls", 2),
        (f"status pod --env KEY={SECRET}", 2),
    ],
)
def test_s66_no_dry_run_or_error_prints_a_value(line, status, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    outcome = seqtrain("pod", *line.split(), status=status)
    assert SECRET not in outcome.out + outcome.err


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_s66_install_sends_new_source_but_no_ignored_or_foreign_file(tmp_path, monkeypatch):
    for name in bundle._PROJECT_FILES:
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "seqtrain/private").mkdir(parents=True)
    for name in ("new.py", "new.c", "local.py", "private/keys.toml", ".env", "key.json"):
        (tmp_path / "seqtrain" / name).touch()
    (tmp_path / ".gitignore").write_text("local.py\nprivate/\n")
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    monkeypatch.setattr(bundle, "_ROOT", tmp_path)
    job = bundle.PodJob({"install": ["true"], "run": ["true"]}, {}, grace=0)
    names = zipfile.ZipFile(io.BytesIO(bundle.make_bundle(job))).namelist()
    assert [Path(name).name for name in names if "/seqtrain/" in name] == ["new.c", "new.py"]


def test_s66_a_dry_run_shows_no_password_of_a_url():
    command = ["--", "seqtrain", "train", f"https://me:{SECRET}@127.0.0.1/data"]
    out = seqtrain("pod", "a-pod", "--zone", "z", "--dry-run", *command).out
    assert "127.0.0.1/data" in out and SECRET not in out
