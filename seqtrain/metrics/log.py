"""Sends the package's log messages to a stream and to --log-file, in fairseq's line format."""

import logging
import os
import re
import shutil
import textwrap
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from seqtrain.errors import InputError
from seqtrain.io import permissions

logger = logging.getLogger(__name__)

HEADLINE = {"is_headline": True}
"""Pass this as `extra` to show a message in a brief log too. Warnings are always shown."""

_package_logger = logging.getLogger("seqtrain")
_this_thread = threading.local()


class _Handler(logging.Handler):
    """The package's one handler. It writes each line to the newest stream and to every log file."""

    lock: Any
    """logging holds this lock around `emit`."""

    def __init__(self) -> None:
        super().__init__()
        line_format = "%(asctime)s | %(levelname)s | %(tag)s | %(message)s"
        self.setFormatter(logging.Formatter(line_format, datefmt="%Y-%m-%d %H:%M:%S"))
        self._streams: list[TextIO] = []
        self._files: dict[str, TextIO] = {}
        self.brief_uses = 0
        self._unfiled: list[str] = []
        """The lines of a brief log whose file is not open yet."""

    def emit(self, record: logging.LogRecord) -> None:
        is_muted = getattr(_this_thread, "is_muted", False) and record.levelno < logging.ERROR
        if is_muted or not self._streams:
            return
        record.tag = getattr(record, "tag", record.name)  # A line of metrics brings its own tag.
        line = self.format(record)
        if not self.brief_uses:
            if record.getMessage():  # A blank line only separates a brief log's paragraphs.
                self._show(line)
        elif record.levelno > logging.INFO or hasattr(record, "is_headline"):
            self._show(_for_terminal(record))
        if self.brief_uses and not self._files:
            self._unfiled.append(line)
        self._write_to_files(line)

    def _show(self, line: str) -> None:
        stream = self._streams[-1]
        encoding = getattr(stream, "encoding", None) or "utf-8"
        # tqdm writes above the progress bar. A closed pipe raises, which ends the command.
        tqdm.write(line.encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()

    def _write_to_files(self, line: str) -> None:
        for path, file in self._files.items():
            try:
                if not file.closed:
                    print(line, file=file, flush=True)
            except OSError:  # A full disk must not end a run over a copy of its log.
                with suppress(OSError):
                    file.close()
                logger.error("cannot write to %s any more", path)

    def regular_files(self) -> list[Path]:
        with self.lock:
            return list(filter(Path.is_file, map(Path, self._files)))

    @contextmanager
    def writing_to_stream(self, stream: TextIO) -> Iterator[None]:
        """The first stream takes over the package's logger, and the last one restores it."""
        with self.lock:
            if not self._streams:
                self._callers_settings = _package_logger.level, _package_logger.propagate
                _package_logger.setLevel(logging.INFO)
                _package_logger.propagate = False
                _package_logger.addHandler(self)
            self._streams.append(stream)
        try:
            yield
        finally:
            with self.lock:
                self._streams.remove(stream)
                if not self._streams:
                    level, _package_logger.propagate = self._callers_settings
                    _package_logger.setLevel(level)
                    _package_logger.removeHandler(self)
                    self._unfiled.clear()

    @contextmanager
    def writing_to_file(self, name: str | None) -> Iterator[None]:
        if not name or (path := os.path.abspath(name)) in self._files:
            yield
            return
        with _open_log_file(name) as file:
            with self.lock:
                self._files[path] = file
                if self.brief_uses:  # Its details hold samples of the corpus.
                    permissions.withdraw(Path(path))
                while self._unfiled:
                    self._write_to_files(self._unfiled.pop(0))
            try:
                yield
            finally:
                with self.lock:
                    self._files.pop(path, None)


_handler = _Handler()


@contextmanager
def logging_to(stream: TextIO, log_file: str | None = None) -> Iterator[None]:
    """Print the package's messages. Uses may nest, or overlap as XLA's replica threads do."""
    with _handler.writing_to_stream(stream), _handler.writing_to_file(log_file):
        yield


@contextmanager
def briefly(wanted: bool) -> Iterator[None]:
    """Show only warnings and headlines, as plain sentences. The log file still gets every line."""
    with _handler.lock:
        _handler.brief_uses += wanted
    try:
        yield
    finally:
        with _handler.lock:
            _handler.brief_uses -= wanted


def is_brief() -> bool:
    return _handler.brief_uses > 0


def restrict_log_files(sources: Sequence[str]) -> None:
    """Call this before logging text from `sources`, which may be private."""
    for path in _handler.regular_files():
        permissions.restrict(path, sources)


@contextmanager
def muted() -> Iterator[None]:
    """Within `logging_to`, drop this thread's messages below ERROR."""
    was_muted, _this_thread.is_muted = getattr(_this_thread, "is_muted", False), True
    try:
        yield
    finally:
        _this_thread.is_muted = was_muted


def _for_terminal(record: logging.LogRecord) -> str:
    """Wrap a message at words. One that starts with a space is a command, and stays whole."""
    text = record.getMessage()
    if record.levelno > logging.INFO:
        text = f"{record.levelname.lower()}: {text}"
    width = shutil.get_terminal_size().columns
    if len(text) <= width or text.startswith(" "):
        return text
    label = re.match(r"[\w ]{1,8}: +", text)
    indent = " " * (label.end() if label else 0)
    return textwrap.fill(
        text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _open_log_file(name: str) -> TextIO:
    if "://" in name:
        raise InputError("--log-file must be a local file.", "--metrics-file takes a URL.", name)
    try:
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        return open(name, "a", encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        problem = f"cannot write the log here: {error.strerror}."
        raise InputError(problem, "Choose another --log-file.", name) from None
