"""What --install puts on the hosts, from a checkout and from an installed copy."""

import shlex
import shutil
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.pod.stand_in import ROOT, lines_of

pytestmark = pytest.mark.slow

PIP = "-m pip install -q --no-index --no-deps --no-build-isolation --no-compile --target ../site ."


def package_files(folder):
    paths = [path for path in folder.glob("seqtrain/**/*") if path.suffix != ".pyc"]
    return {path.relative_to(folder): path.read_bytes() for path in paths if path.is_file()}


def declared(folder):
    """The version, the commands, and what each extra installs."""
    (installed,) = metadata.distributions(path=[str(folder)])
    requirements = list(map(Requirement, installed.requires))
    return (
        installed.version,
        [(entry.name, entry.value) for entry in installed.entry_points],
        {
            extra: {
                (r.name, frozenset(r.extras), r.specifier)
                for r in requirements
                if not r.marker or r.marker.evaluate({"extra": extra, "python_version": "3.10"})
            }
            for extra in ("", "tpu", "gcs", "fairseq")
        },
    )


@pytest.mark.extended
def test_an_installed_copy_installs_itself_and_train_tpu_py_runs(pod):
    pod.set("hosts", 1)
    site, own = pod.folder / "host0/seqtrain-pod/site", pod.folder / "own"
    install = "--install-command", f"{shlex.quote(sys.executable)} {PIP}"
    script = [sys.executable, "train_tpu.py", "data", "--cpu"]

    pod.run("true", *install)
    assert package_files(site) == package_files(ROOT)
    site.rename(own)
    shutil.rmtree(pod.folder / "host0")
    (own / "seqtrain/errors.py").write_text((ROOT / "seqtrain/errors.py").read_text() + "# mine\n")

    pod.launcher = ["env", f"PYTHONPATH={own}", sys.executable, "-m", "seqtrain", "pod"]
    out = pod.run(script, *install, "--env", f"PYTHONPATH={site}", status=2)
    assert "--cpu does not work with XLA" in out
    assert package_files(site) == package_files(own) and declared(site) == declared(own)


def test_a_users_own_train_py_is_kept(pod):
    (pod.folder / "host1").mkdir()
    (pod.folder / "host1/train.py").write_text("mine\n")
    out = pod.run(["head", "-n", "1", "train.py"], "--install-command", "true")
    assert (lines_of(out, 0), lines_of(out, 1)) == (["#!/usr/bin/env python3"], ["mine"])


@pytest.mark.parametrize(("has_venv", "maker"), [(True, "venv"), (False, "virtualenv")])
def test_the_environment_is_made_once_also_where_python_lacks_venv(pod, has_venv, maker):
    pod.set("hosts", 1)
    python = pod.folder / "bin/python3"
    python.write_text(f"""#!/bin/sh
        case "$1 $2" in
          "-c import ensurepip") exit {int(not has_venv)} ;;
          "-m pip") exit 0 ;;
          "-m {maker}")
            echo made; mkdir -p ../env/bin; cp "$(which echo)" ../env/bin/pip; exit 0 ;;
          -m*) exit 1 ;;
        esac
        {python.read_text()}""")
    assert lines_of(pod.run("true", "--install"), 0) == ["made", "install -q .[tpu,gcs]"]
    assert lines_of(pod.run("true", "--install"), 0) == ["install -q .[tpu,gcs]"]
