"""Scores a run's result on the validation and test text, and stores the scores in it."""

import logging
from dataclasses import replace

import torch

from seqtrain.checkpoint.files import checkpoint_in, store_part
from seqtrain.checkpoint.names import is_checkpoint
from seqtrain.checkpoint.restore import load_model
from seqtrain.data.dataset import Dataset
from seqtrain.data.layout import TEST_SUBSET
from seqtrain.io import files
from seqtrain.metrics.entries import FinalScores
from seqtrain.train.trainer import Trainer

logger = logging.getLogger(__name__)


def score_result(trainer: Trainer) -> list[FinalScores]:
    """All workers call this together. A fairseq command gets no scores, as it asks for none."""
    settings = trainer.plan.settings
    is_wanted = (settings.recipe and settings.eval_bleu) or settings.testpref
    if not is_wanted or settings.no_save or trainer.triggers.reason_to_pause():
        return []
    if (url := _result_on_all_workers(trainer)) is None:
        return []
    trainer.discard_optimizer()
    scores = _scores_of(url, trainer)
    if trainer.directory is not None and scores:
        store_part(url, "scores", [entry.as_stored() for entry in scores])
    return scores


def _scores_of(url: str, trainer: Trainer) -> list[FinalScores]:
    from seqtrain.decode.eval_bleu import BleuValidator  # sacreBLEU is slow to import.

    settings, backend = trainer.plan.settings, trainer.backend
    loaded = load_model(url, vocabulary=trainer.plan.data.vocabulary, flags=settings)
    options = trainer.cfg.validation
    scores: list[FinalScores] = []
    for dataset in reversed(_held_out(trainer)):  # The test text needs the unrounded weights.
        subset = (dataset.drawn_from or dataset).name
        # The validation text is translated as in training, and the test text as `translate` would.
        search, dtype = options.eval_bleu_args, trainer.precision.dtype
        if subset == TEST_SUBSET:
            search, dtype = loaded.model.options.search_defaults, torch.float32
        model = loaded.model.for_inference(backend.device, dtype).bind(backend.ops)
        direction = dataset.direction or trainer.task.vocabulary.default_direction
        validator = BleuValidator(
            replace(options, eval_bleu_args=search, eval_bleu_print_samples=False),
            trainer.task.vocabulary.in_direction(*direction),
            fits_limit=True,
        )
        with trainer.may_wait(compiles=True):
            if entry := validator.review(model, backend, dataset, trainer.cfg.valid_batch):
                scores.insert(0, entry)
    return scores


def _result_on_all_workers(trainer: Trainer) -> str | None:
    group, save_dir = trainer.backend.group, trainer.cfg.checkpoint.save_dir
    with trainer.may_wait():
        group.gather(None)  # Rank 0 arrives once its last save is complete.
        is_there = any(map(is_checkpoint, files.list_names(save_dir)))
        urls = group.gather(checkpoint_in(save_dir) if is_there else None)
    if len(set(urls)) > 1:
        logger.warning(f"the result is not scored, because some hosts cannot see {save_dir}")
        return None
    return urls[0]


def _held_out(trainer: Trainer) -> list[Dataset]:
    task, options = trainer.task, trainer.cfg.validation
    names = [] if options.disable_validation else options.valid_subset.split(",")[:1]
    if task.data.directory.directions_with(TEST_SUBSET):
        names.append(TEST_SUBSET)
    if not names:
        return []
    chosen = replace(options, valid_subset=",".join(dict.fromkeys(names)))
    datasets = task.data.validation_sets(chosen)
    return [task.held_out(dataset) for dataset in datasets if dataset.target is not None]
