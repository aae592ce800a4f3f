"""Checkpoint files: their names, reading and writing."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from seqtrain.checkpoint.archive import DamagedCheckpoint, read_archive, skim_archive, write_archive
from seqtrain.checkpoint.contents import Checkpoint, from_payload, is_from_seqtrain, to_payload
from seqtrain.checkpoint.fairseq import from_fairseq, is_from_fairseq, updates_in
from seqtrain.config.checkpoint import LAST
from seqtrain.errors import InputError, RunError
from seqtrain.io import files

# fairseq's names for the files of a save directory.
BEST = "checkpoint_best.pt"
BY_EPOCH = r"checkpoint(\d+)\.pt"
BY_UPDATE = r"checkpoint_\d+_(\d+)\.pt"


def by_score(metric: str = "") -> str:
    return rf"checkpoint\.best_{re.escape(metric) or '.+'}_(-?\d+\.\d{{3}})\d+\.pt"


def is_checkpoint(name: str) -> bool:
    """Whether training gives this name to its checkpoints."""
    patterns = (BY_EPOCH, BY_UPDATE, by_score())
    return name in (LAST, BEST) or any(re.fullmatch(pattern, name) for pattern in patterns)


def numbered(names: Iterable[str], pattern: str) -> list[tuple[float, str]]:
    """The names that match, each with the number in it, the largest first."""
    matches = (re.fullmatch(pattern, name) for name in names)
    return sorted(((float(match[1]), match[0]) for match in matches if match), reverse=True)


def load_checkpoint(url: files.Location) -> Checkpoint:
    """Ours or fairseq's. The error for a damaged one names the newest good one beside it."""
    try:
        return _load(str(url))
    except DamagedCheckpoint as error:
        directory, name = posixpath.split(str(url))
        if not is_checkpoint(name):
            raise
        good = next(good_checkpoints(directory or ".", without=name), None)
        if good is None:
            remedy = "There is no good checkpoint beside it. To start afresh, remove it."
        else:
            remedy = (
                f"The newest good checkpoint there is {good[0]}, at update "
                f"{good[1].progress.num_updates}. To go on from that one, copy it over {name}."
            )
        raise DamagedCheckpoint(error.problem, remedy, url) from error


def good_checkpoints(directory: str, without: str = "") -> Iterator[tuple[str, Checkpoint]]:
    """The checkpoints of a save directory that load, each after its URL, the newest first."""
    found = [n for n in files.list_names(directory) if is_checkpoint(n) and n != without]
    # Among copies of one save, a numbered name comes first: it says the most.
    found.sort(key=lambda name: name in (BEST, LAST))
    for url in sorted((files.join(directory, name) for name in found), key=_recency, reverse=True):
        try:
            yield url, _load(url)
        except InputError:
            continue


def write_checkpoint(checkpoint: Checkpoint, url: files.Location) -> None:
    """Whole or not at all, and never with a number that is not finite."""
    for name, tensor in _tensors_of(checkpoint):
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise RunError(
                f"not written, because {name} is not finite at update "
                f"{checkpoint.progress.num_updates}.",
                "The earlier checkpoints are untouched. Go on from one with a lower rate, or "
                "with --clip-norm.",
                url,
            )
    write_archive(to_payload(checkpoint), url)


def _tensors_of(checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    yield from checkpoint.model.items()
    for name, tensor in (checkpoint.ema or {}).items():
        yield f"the moving average of {name}", tensor
    for name, state in (checkpoint.optimizer.tensors if checkpoint.optimizer else {}).items():
        for kind, tensor in state.items():
            yield f"the optimiser's {kind} of {name}", tensor


def _load(url: str) -> Checkpoint:
    with files.open_for_reading(url) as file:
        payload = read_archive(file, url)
    try:
        if is_from_seqtrain(payload):
            return from_payload(payload, url)
        if is_from_fairseq(payload):
            return from_fairseq(payload, url)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        problem = f"a part of this checkpoint is missing or malformed ({error!r})."
        raise InputError(problem, path=url) from error
    raise InputError("this torch file is not a checkpoint of seqtrain or fairseq.", path=url)


def _recency(url: str) -> tuple[float, int]:
    """Larger is newer. From inside the file, because copying a directory changes its dates."""

    def skim(system: Any, path: str) -> Any:
        with system.open(path, "rb", block_size=1 << 20) as file:
            return skim_archive(file, url)

    try:
        if files.is_remote(url):
            payload = files.call_remote(url, skim)
        else:
            with files.open_for_reading(url) as file:
                payload = skim_archive(file, url)
        if is_from_fairseq(payload):
            return 0.0, updates_in(payload)
        return payload["saved_at"], 0
    except (InputError, OSError, KeyError, TypeError):
        return -1.0, 0
