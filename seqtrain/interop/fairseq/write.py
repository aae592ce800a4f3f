"""Writes a checkpoint that fairseq 0.12.2 can decode with and fine-tune."""

import argparse
import logging
from collections.abc import Mapping
from dataclasses import asdict
from itertools import takewhile
from typing import Any

from seqtrain.config.conditions import flag_of
from seqtrain.config.declarations import names_in
from seqtrain.config.model import ModelOptions, NgramOptions, T5Options
from seqtrain.config.multilingual import MBART_TASK, MULTILINGUAL_TASK, LanguageTokenOptions
from seqtrain.data.text_profile import TextProfile
from seqtrain.errors import InputError
from seqtrain.interop.exporting import trained_directions, unsupported
from seqtrain.interop.fairseq.read import PROFILE_KEY
from seqtrain.io.archive import write_archive
from seqtrain.model.checkpoint import Checkpoint, stored_once
from seqtrain.model.state import is_marker, markers
from seqtrain.text.languages import SPELLINGS, Languages
from seqtrain.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


def write_fairseq(checkpoint: Checkpoint, output: str) -> None:
    settings, vocabulary = checkpoint.settings, checkpoint.vocabulary
    options = ModelOptions.from_dict(settings)
    arguments = {
        **_model_arguments(options),
        **(_task_arguments(vocabulary) if vocabulary else _stored_task_arguments(settings)),
        "arch": "transformer",  # Every size is given, and fairseq lacks some of our architectures.
        "left_pad_source": settings.get("left_pad_source", True),
        "left_pad_target": settings.get("left_pad_target", False),
        # This changes no result. It keeps fairseq from using its fused encoder, which fails on
        # padded batches since torch 2.
        "checkpoint_activations": True,
    }
    weights = {name: tensor for name, tensor in checkpoint.model.items() if not is_marker(name)}
    history = {"lr_scheduler_state": {}, "num_updates": checkpoint.progress.num_updates}
    payload = {
        "args": argparse.Namespace(**arguments),
        "model": stored_once(markers(options) | weights),
        "optimizer_history": [history],
        "extra_state": {
            "train_iterator": {"version": 2, "epoch": 1, "iterations_in_epoch": 0},
            PROFILE_KEY: asdict(TextProfile.from_state(checkpoint.parts.get("data", {}))),
        },
    }
    write_archive(payload, output)


def _model_arguments(options: ModelOptions) -> dict[str, Any]:
    if options.encoder_char_ngrams:
        raise unsupported("fairseq", "--encoder-char-ngrams")
    if options.output_bias or options.sinusoid_layout != "fairseq":
        raise unsupported("fairseq", "--output-bias or --sinusoid-layout, which Marian models have")
    for name in ("t5_layers", "share_input_embeddings", "no_pad_token"):
        if getattr(options, name):
            raise unsupported("fairseq", flag_of(name))
    if options.activation_fn == "swish":
        raise InputError("fairseq 0.12.2 crashes on this model's --activation-fn swish.")
    only_ours = {*names_in(NgramOptions, T5Options), "output_bias", "sinusoid_layout"}
    only_ours |= {"share_input_embeddings", "no_pad_token", "search_defaults"}
    return {name: value for name, value in options.to_dict().items() if name not in only_ours}


def _stored_task_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint that came from fairseq has no vocabulary, so its settings are passed on."""
    arguments = {name: settings.get(name) for name in ("source_lang", "target_lang")}
    if settings.get("task") not in (MULTILINGUAL_TASK, MBART_TASK):
        return arguments | {"task": "translation"}
    kept = {"task", "lang_pairs", "langtoks", "prepend_bos", *names_in(LanguageTokenOptions)}
    return arguments | {name: settings[name] for name in kept & settings.keys()}


def _task_arguments(vocabulary: Vocabulary) -> dict[str, Any]:
    # Language tokens may start the decoder, because the task's arguments can express them.
    if not vocabulary.follows_fairseq:
        raise unsupported("fairseq", "special tokens")
    if vocabulary.target_tokenizer.covers_all_text:
        logger.warning(
            "fairseq's --bpe sentencepiece leaves byte pieces such as <0xE2> in its output: "
            "join the pieces with spm_decode"
        )
    _warn_of_added_symbols(vocabulary)
    direction, languages = vocabulary.default_direction, vocabulary.languages
    task = _multilingual_arguments(vocabulary, languages) if languages else {"task": "translation"}
    return {"source_lang": direction[0], "target_lang": direction[1], **task}


def _multilingual_arguments(vocabulary: Vocabulary, languages: Languages) -> dict[str, Any]:
    directions = languages.directions or [vocabulary.default_direction]
    style = {spelling: style for style, spelling in SPELLINGS.items()}.get(languages.spelling)
    placement, names = languages.placement, ",".join(languages.names)
    if placement.after_target and style == "mbart":
        arguments = {"task": MBART_TASK, "langs": names, "prepend_bos": "bos" in placement}
    elif style and (token_flags := placement.to_flags()):
        arguments = {
            "task": MULTILINGUAL_TASK,
            "lang_pairs": ",".join(map("-".join, directions)),
            "langs": names,
            "lang_tok_style": style,
            **token_flags,
        }
    else:
        raise unsupported("fairseq", "language tokens")
    shown = dict(arguments)
    if "lang_pairs" in shown and not trained_directions(vocabulary):
        shown["lang_pairs"] = "SOURCE-TARGET"
    flags = (flag_of(k) if v is True else f"{flag_of(k)} {v}" for k, v in shown.items() if v)
    logger.warning(f"give fairseq's commands {' '.join(flags)}")
    return arguments


def _warn_of_added_symbols(vocabulary: Vocabulary) -> None:
    """Training appends language tokens and tags to a dictionary. fairseq appends no tags."""
    language_tokens = vocabulary.languages.symbols if vocabulary.languages else []
    is_added = {*language_tokens, *vocabulary.tags}.__contains__
    added = list(takewhile(is_added, reversed(vocabulary.source.symbols)))[::-1]
    if added != [token for token in language_tokens if token in added]:
        which = "each" if vocabulary.source == vocabulary.target else "the source"
        lines = "\n".join(f"{symbol} 0" for symbol in added)
        logger.warning(f"fairseq needs these lines at the end of {which} dictionary:\n{lines}")
