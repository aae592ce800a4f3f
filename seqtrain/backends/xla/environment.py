"""Checks the installation, sets torch_xla's environment variables, and imports it."""

import os
import re
import sys
import sysconfig
from collections.abc import MutableMapping
from importlib import import_module, metadata
from pathlib import Path

import torch

from seqtrain.config.devices import BF16_VARIABLES, FP16_VARIABLES, is_on
from seqtrain.errors import InputError
from seqtrain.imports import importing

# torch_xla 2.9 has a wheel for 3.13 too, but the libtpu that it pins is reported to have none.
# Others use libtpu 0.0.21.1 there, so this limit only words a remedy, and refuses nothing.
_NEWEST_PYTHON = (3, 12)


def _python_remedy() -> str:
    major, minor = sys.version_info[:2]
    if (major, minor) <= _NEWEST_PYTHON:
        return ""
    return f"TPUs need Python 3.10 to 3.12, and this is {major}.{minor}: change that first. "


def _install_remedy() -> str:
    return (
        f"{_python_remedy()}In a fresh environment, without torch_tpu, install a matching pair"
        " with: pip install 'torch==2.9.*' 'torch_xla[tpu]==2.9.*'"
        " (on Linux; without a TPU, leave out [tpu] and set PJRT_DEVICE=CPU)"
    )


def _import_remedy(error: ImportError) -> str:
    """torch_xla links to the shared libpython, which conda and uv keep off the loader's path."""
    missing = re.match(r"(libpython[\d.]+)\.so[\d.]*(?=: cannot open)", str(error))
    if not missing:
        return _install_remedy()
    for folder in (Path(sys.base_prefix, "lib"), Path(sysconfig.get_config_var("LIBDIR") or "")):
        if (folder / missing[0]).exists():
            return f'Run: export LD_LIBRARY_PATH="{folder}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"'
    return (
        f"This Python has no shared library. On Ubuntu, run: sudo apt-get install {missing[1]}."
        " Elsewhere, use a Python that was built with --enable-shared."
    )


def require_torch_xla() -> None:
    try:
        version = metadata.version("torch_xla")
    except metadata.PackageNotFoundError:
        version = None
    check_versions(version, torch.__version__)


def check_versions(torch_xla_version: str | None, torch_version: str) -> None:
    if torch_xla_version is None:
        raise InputError(
            "TPUs need the package torch_xla, which is not installed.", _install_remedy()
        )
    if torch_xla_version.split(".")[:2] != torch_version.split(".")[:2]:
        raise InputError(
            f"torch_xla {torch_xla_version} does not work with torch {torch_version}.",
            _install_remedy(),
        )


def check_device(requested: str | None, chosen: str | None) -> None:
    """Refuse a silent fallback: without libtpu or a TPU, torch_xla uses the CPU and only warns."""
    if chosen == "CPU" and requested != "CPU":
        raise InputError(
            "torch_xla found no TPU, and would run on the CPU.",
            f"{_python_remedy()}On a TPU host, install libtpu with:"
            " pip install 'torch_xla[tpu]==2.9.*'. To use XLA's CPU device, set PJRT_DEVICE=CPU.",
        )


def prepare(environment: MutableMapping[str, str], devices: int | None) -> None:
    """Set the variables that torch_xla reads as it starts. `devices` applies only to the CPU."""
    for name in FP16_VARIABLES:
        if is_on(name, environment):
            raise InputError(
                f"{name} would round master weights and sums to fp16.", "Unset it, and use --fp16."
            )
    for name in (*BF16_VARIABLES, *FP16_VARIABLES):
        environment.pop(name, None)
    # Replay donates buffers. Without aliasing, it would look for its graphs under the wrong hash.
    environment.pop("XLA_ENABLE_PARAM_ALIASING", None)
    if environment.get("PJRT_DEVICE") != "CPU":
        return
    if devices is not None:
        environment["CPU_NUM_DEVICES"] = str(devices)
    # Each replica holds a thread of this pool while it waits in a collective.
    needed = max(16, 2 * (devices or 1), os.cpu_count() or 1)
    environment.setdefault("XLA_THREAD_POOL_SIZE", str(needed))


def load_torch_xla(devices: int | None) -> None:
    """Import torch_xla, which does not yet start its runtime."""
    require_torch_xla()
    prepare(os.environ, devices)
    requested = os.environ.get("PJRT_DEVICE")
    try:
        with importing("torch_xla"):
            import_module("torch_xla")
    except ImportError as error:
        raise InputError(f"torch_xla does not load: {error}.", _import_remedy(error)) from error
    try:
        check_device(requested, os.environ.get("PJRT_DEVICE"))
    except InputError:
        # The import set it, and a second attempt must not take it for the user's choice.
        del os.environ["PJRT_DEVICE"]
        raise
