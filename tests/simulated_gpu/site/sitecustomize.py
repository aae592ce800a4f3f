"""Starts this Python with the simulated GPU. The guard has to be loaded before torch is."""

import ctypes
import importlib.metadata
import os
import subprocess
import zlib
from pathlib import Path


def _guard():
    source, torch = (
        Path(__file__).parents[1] / "guard.cpp",
        importlib.metadata.distribution("torch"),
    )
    home = Path(torch.locate_file("torch"))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "seqtrain"
    version = zlib.crc32(f"{home} {torch.version} {source.read_text()}".encode())
    library = cache / f"simulated-gpu-{version:08x}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        built = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-Wl,-rpath,{home}/lib"]
        libraries = [f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", *flags, source, *libraries, "-o", built], check=True)
        built.replace(library)
    return library


try:
    ctypes.CDLL(_guard())
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["PYTORCH_JIT"] = "0"  # fairseq scripts code that calls the patched functions.
    from seqtrain.imports import importing

    with importing("torch"):
        from tests.simulated_gpu.runtime import install

    install()
except Exception as error:  # Python would print it and go on, without a GPU
    raise SystemExit(f"error: the simulated GPU cannot start: {error!r}") from error
