"""Calls to a store behind an fsspec URL. Each is tried again while its failure may be transient.

Whatever goes wrong in the store comes out as OSError, of the kind that a disk would raise.
"""

import errno
import logging
import re
import shutil
import time
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

from seqtrain.errors import USER_ERRORS, InputError

logger = logging.getLogger(__name__)
# gcsfs logs a traceback for each error that it raises, which Python would print.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())

T = TypeVar("T")

RETRY_PAUSES = (0.5, 1, 2, 4, 8, 16, 30)
"""Seconds between attempts, on top of the quick retries of the store's own client."""
OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "memory")
"""An upload to one of these shows up whole or not at all."""
# By name, because each store's client is optional.
_MISCONFIGURED = ("NoCredentialsError", "DefaultCredentialsError", "ParamValidationError")
_EXTRAS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}


def protocol_of(url: str) -> str:
    """Such as "s3"; "file" for a path."""
    match = re.match(r"([a-z][a-z0-9+]+)://", url)
    return match[1] if match else "file"


def call(url: str, action: Callable[[Any, str], T]) -> T:
    """`action(file system, path)`."""
    for pause in RETRY_PAUSES:
        try:
            return _attempt(url, action)
        except USER_ERRORS:
            raise
        except OSError as error:
            logger.warning("%s: %s; trying again in %g s", url, error, pause)
            time.sleep(pause)
    return _attempt(url, action)


def read(url: str, reader: Callable[[BinaryIO], T], **options: Any) -> T:
    """`reader(file)`, where all reads see one version of the object. `options` go to `open`."""

    def read_one_version(system: Any, path: str) -> T:
        # s3fs pins the ETag by itself. gcsfs must be told the generation.
        generation = system.info(path).get("generation")
        pinned = {} if generation is None else {"generation": generation}
        try:
            with system.open(path, "rb", **pinned, **options) as file:
                return reader(file)
        except FileNotFoundError:
            if not pinned:
                raise
            raise OSError("it was replaced while it was read") from None

    return call(url, read_one_version)


def download(url: str, file: BinaryIO) -> None:
    def copy(source: BinaryIO) -> None:
        file.seek(0)
        file.truncate()
        shutil.copyfileobj(source, file, 1 << 24)

    read(url, copy)
    file.seek(0)


def create(url: str, content: bytes) -> None:
    """Raises FileExistsError if the object is there. Of two calls at once, one does."""

    def create_if_absent(system: Any, path: str) -> None:
        # Some S3 stores report a failed precondition like any error. The next attempt sees why.
        if system.exists(path):
            raise FileExistsError(path)
        if protocol_of(url) not in OBJECT_STORES:
            system.makedirs(path.rpartition("/")[0], exist_ok=True)
        try:
            system.pipe_file(path, content, mode="create")
        except OSError as error:
            if error.errno != errno.ENOSYS:
                raise
            system.pipe_file(path, content)  # an S3 store without conditional writes

    call(url, create_if_absent)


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
    except MemoryError:
        raise
    except Exception as error:  # Each client has its own family of errors.
        raise _as_os_error(error) from None


def _as_os_error(error: Exception) -> OSError:
    text = str(error)
    if isinstance(error, FileNotFoundError) and "upload_id=" in text:
        return OSError("the upload's session was lost")  # GCS's 404, not about the bucket
    if isinstance(error, OSError):
        # GCS's 403. Its second line names the permission.
        denied = text.startswith("Forbidden: ")
        return PermissionError(text.partition("\n")[2] or "Permission denied") if denied else error
    # GCS's 401, unless a token has just expired.
    is_anonymous = getattr(error, "code", None) == 401 and "Invalid Credentials" not in text
    if is_anonymous or type(error).__name__ in _MISCONFIGURED or isinstance(error, ValueError):
        return PermissionError(text)
    return OSError(f"{type(error).__name__}: {text}")
