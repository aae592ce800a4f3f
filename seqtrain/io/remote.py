"""Calls to an fsspec file system, tried again while they fail for a passing reason."""

import logging
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from seqtrain.errors import InputError

logger = logging.getLogger(__name__)
T = TypeVar("T")

PAUSES = (0.5, 1, 2, 4, 8, 16, 30)
"""Seconds between attempts, on top of the quick retries of the store's own client."""
USER_MISTAKES = (
    FileNotFoundError,
    FileExistsError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
)
# By name, because each store's client is optional.
_MISCONFIGURED = ("NoCredentialsError", "DefaultCredentialsError", "ParamValidationError")
_EXTRAS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}


def protocol_of(url: str) -> str:
    """Such as "s3"; "file" for a path."""
    match = re.match(r"([a-z][a-z0-9+]+)://", url)
    return match[1] if match else "file"


def call(url: str, action: Callable[[Any, str], T]) -> T:
    """`action(file system, path)`. Whatever goes wrong in the store comes out as OSError."""
    for pause in PAUSES:
        try:
            return _attempt(url, action)
        except USER_MISTAKES:
            raise
        except OSError as error:
            logger.warning("%s: %s; trying again in %g s", url, error, pause)
            time.sleep(pause)
    return _attempt(url, action)


def _attempt(url: str, action: Callable[[Any, str], T]) -> T:
    import fsspec

    protocol = protocol_of(url)
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        remedy = f"pip install {_EXTRAS[protocol]}" if protocol in _EXTRAS else str(error)
        raise InputError(f"{protocol}:// needs a package that is missing.", remedy, url) from error
    except ValueError as error:
        raise InputError(f"there is no storage protocol {protocol}://.", path=url) from error
    try:
        system, path = fsspec.core.url_to_fs(url)
        system.invalidate_cache()  # Other hosts write here too.
        return action(system, path)
    except OSError:
        raise
    except Exception as error:  # Each client has its own family of errors.
        if type(error).__name__ in _MISCONFIGURED or isinstance(error, ValueError):
            raise PermissionError(str(error)) from error
        raise OSError(f"{type(error).__name__}: {error}") from error
