"""Messages, in fairseq's line format."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from seqtrain.errors import InputError

_LOCK = threading.RLock()


class _Output(logging.Handler):
    """The package's one handler. Each line goes once to the newest stream and to each file."""

    def __init__(self) -> None:
        super().__init__()
        self.streams: list[TextIO] = []
        self.files: list[TextIO] = []
        self.muted_threads: list[int] = []
        self.users = 0
        line = "%(asctime)s | %(levelname)s | %(tag)s | %(message)s"
        self.setFormatter(logging.Formatter(line, "%Y-%m-%d %H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.ERROR and threading.get_ident() in self.muted_threads:
            return
        record.tag = getattr(record, "tag", record.name)
        line = self.format(record)
        for stream in self.streams[-1:]:
            encoding = getattr(stream, "encoding", None) or "utf-8"
            tqdm.write(line.encode(encoding, "backslashreplace").decode(encoding), file=stream)
            stream.flush()
        for file in {file.name: file for file in self.files}.values():
            try:
                print(line, file=file, flush=True)
            except OSError:
                # A full disk must not end a run for the sake of a copy of its log.
                self.files[:] = [other for other in self.files if other.name != file.name]
                logging.getLogger(__name__).error("cannot write to %s any more", file.name)


@contextmanager
def _output() -> Iterator[_Output]:
    """The handler, which stays installed while any thread uses it."""
    logger = logging.getLogger("seqtrain")
    with _LOCK:
        output = next((h for h in logger.handlers if isinstance(h, _Output)), None) or _Output()
        output.users += 1
        logger.addHandler(output)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    try:
        yield output
    finally:
        with _LOCK:
            output.users -= 1
            if not output.users:
                logger.removeHandler(output)
                logger.setLevel(logging.NOTSET)
                logger.propagate = True


@contextmanager
def logging_to(stream: TextIO, log_file: str | None = None) -> Iterator[None]:
    """Print the package's messages. Uses may nest, and may overlap across threads."""
    with _output() as output, ExitStack() as undo:
        if log_file:
            file = _open_log(log_file)
            output.files.append(file)
            undo.callback(_close_log, output, file)
        output.streams.append(stream)
        undo.callback(_forget_newest, output.streams, stream)
        yield


@contextmanager
def muted() -> Iterator[None]:
    """Silence this thread's messages below ERROR."""
    with _output() as output:
        output.muted_threads.append(threading.get_ident())
        try:
            yield
        finally:
            output.muted_threads.remove(threading.get_ident())


def _forget_newest(streams: list[TextIO], stream: TextIO) -> None:
    with _LOCK:
        del streams[max(i for i, other in enumerate(streams) if other is stream)]


def _open_log(name: str) -> TextIO:
    if "://" in name:
        raise InputError("--log-file must be a local file.", "--metrics-file takes a URL.", name)
    try:
        path = Path(name).absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("a", encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        problem = f"cannot write the log here: {error.strerror}."
        raise InputError(problem, "Choose another --log-file.", name) from None


def _close_log(output: _Output, file: TextIO) -> None:
    output.acquire()
    try:
        if file in output.files:
            output.files.remove(file)
        file.close()
    except OSError:
        pass  # reported when the write failed
    finally:
        output.release()
