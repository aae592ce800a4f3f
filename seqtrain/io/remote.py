"""Calls to the store behind an fsspec URL.

The store's client retries a failed request. Every failure comes out as the kind of OSError that a
disk would raise.
"""

import errno
import logging
import os
import posixpath
import re
import shutil
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

from seqtrain import urls
from seqtrain.errors import InputError

# gcsfs logs a traceback for each error that it raises, which Python would print.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())

T = TypeVar("T")

OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "memory")
"""An upload to one of these stores appears whole or not at all."""
# These outlast an outage of about a minute. By default the client gives up within a second.
_S3_RETRY_SETTINGS = {"AWS_RETRY_MODE": "standard", "AWS_MAX_ATTEMPTS": "14"}
_TRANSFER_ATTEMPTS = 3
# The classes are named, not imported, because each store's client is optional.
_CREDENTIAL_ERRORS = ("NoCredentialsError", "DefaultCredentialsError", "ParamValidationError")


def protocol_of(url: str) -> str:
    """Return a protocol such as "s3", or "file" for a path. A chain A::B://C has A."""
    match = re.match(r"([a-z][a-z0-9+]+)(::\w+)*://", url)
    return match[1] if match else "file"


def call(url: str | os.PathLike[str], action: Callable[[Any, str], T]) -> T:
    """Return `action(file system, path)`."""
    import fsspec

    if urls.is_redacted(os.fspath(url)):
        raise InputError(
            f"this URL has {urls.MASK} in place of its credentials, which seqtrain never saves, "
            "not even in config.toml.",
            "Give its flag on the command line, with the whole URL.",
            url,
        )
    protocol = protocol_of(os.fspath(url))
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:  # fsspec's message names the package to install.
        problem = f"{protocol}:// needs a package that is missing."
        raise InputError(problem, str(error), url) from error
    except ValueError as error:
        raise InputError(f"there is no storage protocol {protocol}://.", path=url) from error
    if protocol.startswith("s3"):
        for name, value in _S3_RETRY_SETTINGS.items():
            os.environ.setdefault(name, value)
    try:
        system, path = fsspec.core.url_to_fs(os.fspath(url))
        system.invalidate_cache()  # Other hosts write here too.
        return action(system, path)
    except MemoryError:
        raise
    except Exception as error:  # Each client has its own family of errors.
        raise _without_credentials(_as_os_error(error), os.fspath(url)) from None


def transfer(url: str, action: Callable[[Any, str], T]) -> T:
    """Like `call`, for an upload or a download, which takes several requests.

    The client cannot retry a request whose upload session is lost or whose object was replaced,
    so the whole transfer starts again.
    """
    for _ in range(_TRANSFER_ATTEMPTS - 1):
        try:
            return call(url, action)
        except OSError as error:
            if not isinstance(error, FileNotFoundError) and error.errno != errno.EBUSY:
                raise
    return call(url, action)


def read(url: str, reader: Callable[[BinaryIO], T], **open_options: Any) -> T:
    """Return `reader(file)`. All of its reads see the same version of the object."""

    def read_one_version(system: Any, path: str) -> T:
        # s3fs pins the ETag by itself. gcsfs must be told the generation.
        generation = system.info(path).get("generation")
        pinned = {} if generation is None else {"generation": generation}
        with system.open(path, "rb", **pinned, **open_options) as file:
            return reader(file)

    return transfer(url, read_one_version)


def download(url: str, file: BinaryIO) -> None:
    def copy(source: BinaryIO) -> None:
        file.seek(0)
        file.truncate()
        shutil.copyfileobj(source, file, 1 << 24)

    read(url, copy)
    file.seek(0)


def create(url: str, content: bytes) -> None:
    """Write a new object, or raise FileExistsError. Of two calls at once, only one succeeds."""

    def create_if_absent(system: Any, path: str) -> None:
        if system.exists(path):
            raise FileExistsError(path)
        if protocol_of(url) not in OBJECT_STORES:
            system.makedirs(posixpath.dirname(path), exist_ok=True)
        try:
            system.pipe_file(path, content, mode="create")
        except OSError as error:
            if error.errno == errno.ENOSYS:  # This S3 store has no conditional writes.
                system.pipe_file(path, content)
            elif system.exists(path):  # Some S3 stores report a lost race like any other error.
                raise FileExistsError(path) from None
            else:
                raise

    call(url, create_if_absent)


def _without_credentials(error: OSError, url: str) -> OSError:
    if urls.redact(url) == url:
        return error
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    text = urls.redact_quotations(error.strerror or str(error), url)
    return kind(error.errno, text) if error.strerror else kind(text)


def _as_os_error(error: Exception) -> OSError:
    text = str(error)
    if isinstance(error, OSError):
        # gcsfs raises a plain OSError for status 403. Its second line names the permission.
        denied = text.startswith("Forbidden: ")
        return PermissionError(text.partition("\n")[2] or "Permission denied") if denied else error
    is_refused = getattr(error, "code", None) == 401 or getattr(error, "status", None) in (401, 403)
    if is_refused or type(error).__name__ in _CREDENTIAL_ERRORS or isinstance(error, ValueError):
        return PermissionError(text)
    return OSError(f"{type(error).__name__}: {text}")
