"""Checkpoints to and from files."""

import dataclasses
import json
import posixpath
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from seqtrain.checkpoint import names
from seqtrain.checkpoint.archive import DamagedCheckpoint, read_archive, skim_archive
from seqtrain.checkpoint.contents import Checkpoint, OptimizerState, Progress
from seqtrain.checkpoint.fairseq import from_fairseq, is_from_fairseq, updates_in
from seqtrain.checkpoint.keys import TABLES
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.errors import InputError, RunError
from seqtrain.io import files

FORMAT = "seqtrain"
VERSION = 1


def load_checkpoint(url: files.Location) -> Checkpoint:
    """Ours or fairseq's. The error for a damaged one names the newest good one beside it."""
    try:
        return _load(str(url))
    except DamagedCheckpoint as error:
        directory, name = posixpath.split(str(url))
        if not names.is_checkpoint(name):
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
    found = [n for n in files.list_names(directory) if names.is_checkpoint(n) and n != without]
    # Among copies of one save, a numbered name comes first: it says the most.
    found.sort(key=lambda name: name in (names.BEST, names.LAST))
    for url in sorted((files.join(directory, name) for name in found), key=_age, reverse=True):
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
    write_archive(_to_payload(checkpoint), url)


def write_archive(payload: Mapping[str, Any], url: files.Location) -> None:
    with files.write_atomically(url) as file:
        try:
            torch.save(payload, file)
        except RuntimeError as error:
            # After a failed write torch trips over its own archive, which hides the cause.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def stored_once(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights with equal tables as one tensor, which torch.save then writes once."""
    stored = {name: _compact(tensor) for name, tensor in weights.items()}
    tables = [name for name in TABLES if name in stored]
    for index, name in enumerate(tables):
        twins = (stored[t] for t in tables[:index] if torch.equal(stored[t], stored[name]))
        stored[name] = next(twins, stored[name])
    return stored


def _compact(tensor: Tensor) -> Tensor:
    """torch.save would write all of the buffer that a view looks into."""
    tensor = tensor.detach().cpu()
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor


def _tensors_of(checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    yield from checkpoint.model.items()
    for name, tensor in (checkpoint.ema or {}).items():
        yield f"the moving average of {name}", tensor
    for name, state in (checkpoint.optimizer.tensors if checkpoint.optimizer else {}).items():
        for kind, tensor in state.items():
            yield f"the optimiser's {kind} of {name}", tensor


def _to_payload(checkpoint: Checkpoint) -> dict[str, Any]:
    vocabulary, optimizer = checkpoint.vocabulary, checkpoint.optimizer
    plain = {
        "format": FORMAT,
        "version": VERSION,
        "saved_at": time.time(),
        "run_id": checkpoint.run_id,
        "settings": checkpoint.settings,
        "vocabulary": None if vocabulary is None else vocabulary.to_state(),
        "progress": dataclasses.asdict(checkpoint.progress),
        "parts": checkpoint.parts,
    }
    # By way of JSON, so that nothing gets in that torch.load(weights_only=True) would refuse.
    payload = json.loads(json.dumps(plain))
    payload["model"] = stored_once(checkpoint.model)
    payload["ema"] = None if checkpoint.ema is None else stored_once(checkpoint.ema)
    payload["optimizer"] = optimizer and {
        "name": optimizer.name,
        "steps": int(optimizer.steps),
        "tensors": {name: stored_once(state) for name, state in optimizer.tensors.items()},
    }
    return payload


def _load(url: str) -> Checkpoint:
    with files.open_for_reading(url) as file:
        payload = read_archive(file, url)
    try:
        if isinstance(payload, dict) and payload.get("format") == FORMAT:
            return _from_payload(payload, url)
        if is_from_fairseq(payload):
            return from_fairseq(payload, url)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        problem = f"a part of this checkpoint is missing or malformed ({error!r})."
        raise InputError(problem, path=url) from error
    raise InputError("this torch file is not a checkpoint of seqtrain or fairseq.", path=url)


def _from_payload(payload: dict[str, Any], url: str) -> Checkpoint:
    if payload["version"] > VERSION:
        raise InputError(
            f"this checkpoint has format version {payload['version']}, and this seqtrain reads "
            f"up to version {VERSION}.",
            "Upgrade seqtrain.",
            url,
        )
    # People drop the optimiser state by hand, to get a smaller file.
    vocabulary, optimizer = payload["vocabulary"], payload.get("optimizer")
    return Checkpoint(
        model={name: tensor.detach() for name, tensor in payload["model"].items()},
        settings=payload["settings"],
        vocabulary=None if vocabulary is None else Vocabulary.from_state(vocabulary),
        progress=Progress(**payload["progress"]),
        optimizer=None if optimizer is None else OptimizerState(**optimizer),
        parts=payload["parts"],
        ema=payload.get("ema"),
        run_id=payload["run_id"],
    )


def _age(url: str) -> tuple[float, int]:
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
