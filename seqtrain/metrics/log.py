"""Sends the package's log messages to a stream and to --log-file, in fairseq's line format."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from seqtrain.errors import InputError

logger = logging.getLogger(__name__)

_FORMATTER = logging.Formatter(
    "%(asctime)s | %(levelname)s | %(tag)s | %(message)s", datefmt="%Y-%m-%d %H:%M:%S"
)

# XLA's replicas may be threads of one process, so they share the package's logger.
_package_logger = logging.getLogger("seqtrain")
_lock = threading.Lock()
_handlers: list[logging.Handler] = []
"""Those of every `logging_to` in progress, oldest first."""
_restore_logger = ExitStack()
_this_thread = threading.local()


@contextmanager
def logging_to(stream: TextIO, log_file: str | None = None) -> Iterator[None]:
    """Print the package's messages. Uses may nest, and may overlap across threads."""
    with ExitStack() as stack:
        stack.enter_context(_installed(_StreamHandler(stream)))
        if log_file:
            stack.enter_context(_installed(_open_log_file(log_file)))
        yield


@contextmanager
def muted() -> Iterator[None]:
    """Within `logging_to`, drop this thread's messages below ERROR."""
    was_muted, _this_thread.is_muted = _is_muted(), True
    try:
        yield
    finally:
        _this_thread.is_muted = was_muted


class _StreamHandler(logging.StreamHandler):
    """Writes above the progress bar. A closed pipe raises, which ends the command."""

    def emit(self, record: logging.LogRecord) -> None:
        encoding = getattr(self.stream, "encoding", None) or "utf-8"
        line = self.format(record).encode(encoding, "backslashreplace").decode(encoding)
        tqdm.write(line, file=self.stream)
        self.flush()


class _FileHandler(logging.FileHandler):
    """Gives up at the first failed write: a full disk must not end a run over a copy of its log."""

    def handleError(self, record: logging.LogRecord) -> None:
        if isinstance(sys.exc_info()[1], OSError):
            self.setLevel(logging.CRITICAL + 1)
            logger.error("cannot write to %s any more", self.baseFilename)
        else:
            super().handleError(record)


def _open_log_file(name: str) -> _FileHandler:
    if "://" in name:
        raise InputError("--log-file must be a local file.", "--metrics-file takes a URL.", name)
    try:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        return _FileHandler(name, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        problem = f"cannot write the log here: {error.strerror}."
        raise InputError(problem, "Choose another --log-file.", name) from None


@contextmanager
def _installed(handler: logging.Handler) -> Iterator[None]:
    """The first handler takes over the package's logger, and the last leaves it as it was."""
    handler.setFormatter(_FORMATTER)
    handler.addFilter(_tag_and_filter)
    with _lock:
        if not _handlers:
            _restore_logger.callback(_configure, _package_logger.level, _package_logger.propagate)
            _configure(logging.INFO, propagate=False)
        _handlers.append(handler)
        _select_handlers()
    try:
        yield
    finally:
        with _lock:
            _handlers.remove(handler)
            _select_handlers()
            if not _handlers:
                _restore_logger.close()
        with suppress(OSError):  # reported when the write failed
            handler.close()


def _configure(level: int, propagate: bool) -> None:
    _package_logger.setLevel(level)
    _package_logger.propagate = propagate


def _select_handlers() -> None:
    """Each line goes to the newest stream, once to each file, and to the caller's own handlers."""
    streams = [h for h in _handlers if isinstance(h, _StreamHandler)]
    files = {h.baseFilename: h for h in reversed(_handlers) if isinstance(h, _FileHandler)}
    others = [
        h for h in _package_logger.handlers if not isinstance(h, _StreamHandler | _FileHandler)
    ]
    # One assignment, as another thread may be going through the old list.
    _package_logger.handlers = [*others, *streams[-1:], *files.values()]


def _tag_and_filter(record: logging.LogRecord) -> bool:
    """A line of metrics brings its own tag. Any other is tagged with its logger's name."""
    record.tag = getattr(record, "tag", record.name)
    return record.levelno >= logging.ERROR or not _is_muted()


def _is_muted() -> bool:
    return getattr(_this_thread, "is_muted", False)
