"""Makes and unpacks the packages that a GPU host with no network lacks. It imports none of them."""

import configparser
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

ROOT = Path(__file__).parents[3]
BUNDLE = ROOT / "build" / "gpu-bundle"
_FORMAT = 2
_MOST_BYTES = 40_000_000
_PIP = "pip<24.1"  # Later ones refuse the metadata of fairseq's dependencies.
# Every host has the first two. fairseq needs the others only for its build, or for speech.
_LEFT_OUT = {"torch", "numpy", "cffi", "cython", "torchaudio"}


def make() -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        venv.create(scratch / "venv", with_pip=True)
        pip, made = [scratch / "venv/bin/python", "-m", "pip", "-q"], scratch / "contents"
        _run(*pip, "install", _PIP, "wheel")
        pins = [*_pins("runtime"), *_pins("pytest")]
        _run(*pip, "download", "--only-binary", ":all:", "--dest", made / "wheels", _PIP, *pins)
        for wheel in list((made / "wheels").iterdir()):
            if _name(wheel.name.split("-")[0]) in _LEFT_OUT:
                wheel.unlink()
            else:
                _decompress(wheel)
        _add_fairseq(pip, made / "fairseq", made)
        shutil.rmtree(BUNDLE, ignore_errors=True)
        shutil.make_archive(str(BUNDLE / "contents"), "xztar", made)
        (BUNDLE / "bundle.json").write_text(json.dumps(_description()))
    size = sum(path.stat().st_size for path in BUNDLE.rglob("*") if path.is_file())
    print(f"{BUNDLE} takes {size / 1e6:.1f} MB. Copy it to the host with this checkout.")
    if size > _MOST_BYTES:
        sys.exit(f"error: the bundle has outgrown its limit of {_MOST_BYTES / 1e6:.0f} MB.")


def _decompress(wheel: Path) -> None:
    """xz then makes the wheels a third smaller than zip did."""
    with zipfile.ZipFile(wheel) as packed:
        members = [(info, packed.read(info)) for info in packed.infolist()]
    with zipfile.ZipFile(wheel, "w") as stored:
        for info, content in members:
            stored.writestr(info, content, zipfile.ZIP_STORED)


def _add_fairseq(pip: list[object], target: Path, bundle: Path) -> None:
    """It gets a folder of its own, because its old hydra would break pytest as a plug-in."""
    install = [*pip, "install", "--no-compile", "--target", target]
    _run(*install, "--no-deps", *(pin for pin in _pins("fairseq") if _name(pin) == "fairseq"))
    needs = PathDistribution(next(target.glob("fairseq-*-info"))).requires or []
    provided = _LEFT_OUT | {_name(wheel.name.split("-")[0]) for wheel in bundle.glob("wheels/*")}
    _run(*install, *(need for need in needs if _name(need) not in provided))
    shutil.rmtree(target / "fairseq" / "examples")


def unpack(scratch: Path) -> None:
    """Fill `packages` and `fairseq`. The host's own packages are used where they are new enough."""
    if not BUNDLE.exists():
        print(f"There is no {BUNDLE}, so only this Python's own packages are used.", flush=True)
        return
    found, needed = json.loads((BUNDLE / "bundle.json").read_text()), _description()
    if differing := [key for key in needed if found.get(key) != needed[key]]:
        sys.exit(
            f"error: {BUNDLE} differs from this host and checkout in: {', '.join(differing)}.\n"
            f"Run scripts/bundle_for_gpu again, with Python {needed['python']} on "
            f"{needed['processor']}."
        )
    shutil.unpack_archive(BUNDLE / "contents.tar.xz", scratch, filter="data")
    wheels, report = scratch / "wheels", scratch / "missing.json"
    pip = [sys.executable, next(wheels.glob("pip-*")) / "pip", "-q", "--isolated", "--no-cache-dir"]
    install = [*pip, "install", "--no-index", "--root-user-action", "ignore"]
    _run(*install, "--find-links", wheels, "--dry-run", "--report", report, *_host_needs())
    missing = [row["download_info"]["url"] for row in json.loads(report.read_text())["install"]]
    if missing:
        _run(*install, "--no-deps", "--no-compile", "--target", scratch / "packages", *missing)


def _host_needs() -> list[str]:
    """torch is left out, because pip would insist on the exact versions of its CUDA libraries."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    ranges = setup["options"]["install_requires"].strip().splitlines()
    return [*(need for need in ranges if _name(need) != "torch"), *map(_name, _pins("pytest"))]


def _description() -> dict[str, object]:
    return {
        "format": _FORMAT,
        "python": sysconfig.get_python_version(),
        "processor": platform.machine(),
        "requirements": [*_pins("runtime"), *_pins("pytest"), *_pins("fairseq")],
    }


def _pins(name: str) -> list[str]:
    lines = (ROOT / "requirements" / f"{name}.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


def _run(*command: object) -> None:
    words = [str(word) for word in command]
    # Extensions build faster without debugging information, and are far smaller.
    if subprocess.run(words, env={**os.environ, "CFLAGS": "-O2 -g0"}).returncode:
        sys.exit(f"error: this command failed, for the reason above: {' '.join(words)}")


if __name__ == "__main__":
    if sys.argv[1] == "make":
        make()
    else:
        unpack(Path(sys.argv[2]))
