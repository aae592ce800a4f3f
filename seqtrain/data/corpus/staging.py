"""Writes a data directory whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from seqtrain.errors import InputError, RunError


@contextlib.contextmanager
def staged(destination: Path) -> Iterator[tuple[Path, Path]]:
    """Gives (output, scratch) folders. The output's files move to `destination` on success."""
    created = [folder for folder in (destination, *destination.parents) if not folder.exists()]
    try:
        destination.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=destination))
    except OSError as error:
        problem = f"the data directory cannot be made: {error.strerror}."
        raise InputError(problem, "Choose another folder.", destination) from None
    try:
        (output := scratch / "output").mkdir()
        yield output, scratch
        # Dictionaries go last: until they are there, the same command can be run again.
        for file in sorted(output.iterdir(), key=lambda file: file.name.startswith("dict.")):
            os.replace(file, destination / file.name)
        created = []
    except BrokenPipeError:
        raise
    except OSError as error:
        problem = f"the data could not be written: {error.strerror}."
        raise RunError(problem, "Free some space, or choose another folder.", destination) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        for folder in created:
            with contextlib.suppress(OSError):
                folder.rmdir()
