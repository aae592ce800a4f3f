"""The `export` command: a checkpoint for fairseq, or a folder that is written atomically."""

import argparse
import dataclasses
import logging
from typing import Any

from seqtrain.checkpoint.files import checkpoint_at, load_checkpoint
from seqtrain.checkpoint.restore import load_model, require_known_task
from seqtrain.config.checkpoint import ExportSettings
from seqtrain.config.data import DataOptions
from seqtrain.config.model import ModelOptions, NgramOptions
from seqtrain.data.directory import DataDirectory
from seqtrain.errors import InputError
from seqtrain.interop.ctranslate2 import write_ctranslate2
from seqtrain.interop.languages import LANGUAGES_FILE, fairseq_task
from seqtrain.interop.read_huggingface_tokenizers import TOKENIZER_FILES
from seqtrain.interop.write_huggingface import write_huggingface
from seqtrain.io import files, outputs
from seqtrain.io.archive import write_archive
from seqtrain.model.checkpoint import Checkpoint, stored_once
from seqtrain.model.state import is_marker, markers
from seqtrain.text.byte_bpe import ENCODER_FILE
from seqtrain.text.tokenizer import BPE_CODES, SENTENCEPIECE_MODEL, SubwordNmt
from seqtrain.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_WEIGHT_FILES = {"model.bin", "model.safetensors"}
_EXPORTED_FILES = _WEIGHT_FILES | {
    LANGUAGES_FILE,
    "config.json",
    "generation_config.json",
    "shared_vocabulary.json",
    "source_vocabulary.json",
    "target_vocabulary.json",
    *TOKENIZER_FILES,
    ENCODER_FILE,
    *(
        side + name
        for side in ("", "source.", "target.")
        for name in (SENTENCEPIECE_MODEL, BPE_CODES)
    ),
}


def export(settings: ExportSettings) -> None:
    settings = dataclasses.replace(settings, path=checkpoint_at(settings.path))
    if files.same_place(settings.path, settings.output):
        raise InputError("--output would replace --path.", "Choose another name.", settings.path)
    with outputs.exclusive(settings.output) as output:
        write = _export_file if settings.format == "fairseq" else _export_folder
        write(dataclasses.replace(settings, output=output))
    logger.info(f"wrote {settings.output}")


def _export_file(settings: ExportSettings) -> None:
    if files.list_names(settings.output) or settings.output.endswith("/"):
        remedy = "Name a file, such as model.pt."
        raise InputError("is a folder, but fairseq's format is a file.", remedy, settings.output)
    if files.exists(settings.output) and not settings.overwrite:
        raise InputError("exists already.", "Add --overwrite to replace it.", settings.output)
    checkpoint = load_checkpoint(settings.path, "weights")
    require_known_task(settings.task or checkpoint.settings.get("task"), settings.path)
    export_fairseq(checkpoint, settings.output)


def _export_folder(settings: ExportSettings) -> None:
    _check_is_free(settings.output, overwrite=settings.overwrite)
    data = DataOptions.from_dict({**vars(settings), "task": "translation"})
    data.given = settings.given & {"task"}
    fallback = DataDirectory(data).vocabulary if settings.data else None
    loaded = load_model(settings.path, vocabulary=fallback, flags=data)
    model = loaded.model.requires_grad_(False)
    vocabulary = loaded.vocabulary.with_tokenizer_flags(settings)
    with outputs.replace_directory(settings.output, _holds_weights) as folder:
        if settings.format == "ctranslate2":
            write_ctranslate2(model, vocabulary, folder, settings.quantization)
        else:
            write_huggingface(model, vocabulary, folder)
        vocabulary.save_tokenizers(folder)
    _warn_of_what_is_left_to_the_user(vocabulary)


def _warn_of_what_is_left_to_the_user(vocabulary: Vocabulary) -> None:
    """Each step that `translate` takes with a text, and the export does not."""
    tokenizer = vocabulary.source_tokenizer
    if isinstance(tokenizer.subwords, SubwordNmt):
        logger.warning("the export takes and gives subwords: apply bpe.codes with subword-nmt")
    if tokenizer.words:
        logger.warning("the export holds no Moses tokenizer: tokenize and detokenize around it")
    if tokenizer.sentencepiece_model and tokenizer.subwords:
        pieces = tokenizer.subwords.encode("a\tb\u00a0c")
        if pieces != " ".join(pieces).split():
            logger.warning(
                "this SentencePiece model makes tokens of tabs and other white space, which "
                "seqtrain drops: remove them from the export's input"
            )
    if vocabulary.composes_source and tokenizer.encode("e\u0301") != tokenizer.encode("\u00e9"):
        logger.warning("the export does not compose accents: give it text in Unicode NFC")


def _holds_weights(name: str) -> bool:
    return name in _WEIGHT_FILES


def _check_is_free(output: str, *, overwrite: bool) -> None:
    if not files.is_remote(output) and files.local_path(output).is_file():
        raise InputError("is a file, but this format is a folder.", "Choose another name.", output)
    names = set(files.list_names(output))
    if foreign := sorted(names - _EXPORTED_FILES if names & _WEIGHT_FILES else names):
        problem = f"holds {foreign[0]}, which is no part of an export."
        raise InputError(problem, "Choose a new or empty folder.", output)
    if names and not overwrite:
        raise InputError("holds an earlier export.", "Add --overwrite to replace it.", output)


def export_fairseq(checkpoint: Checkpoint, output: str) -> None:
    """Weights and settings, for fairseq 0.12.2's decoding and --finetune-from-model."""
    arguments = _fairseq_arguments(checkpoint)
    weights = {name: t for name, t in checkpoint.model.items() if not is_marker(name)}
    history = {"lr_scheduler_state": {}, "num_updates": checkpoint.progress.num_updates}
    payload = {
        "args": argparse.Namespace(**arguments),
        "model": stored_once({**markers(ModelOptions.from_dict(checkpoint.settings)), **weights}),
        "optimizer_history": [history],
        "extra_state": {"train_iterator": {"version": 2, "epoch": 1, "iterations_in_epoch": 0}},
    }
    write_archive(payload, output)


def _fairseq_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    settings = checkpoint.settings
    model = ModelOptions.from_dict(settings).to_dict()
    if model.get("encoder_char_ngrams"):
        raise InputError("fairseq has nothing like this model's --encoder-char-ngrams.")
    if model["output_bias"] or model["sinusoid_layout"] != "fairseq":
        raise InputError("fairseq has nothing like Marian's --output-bias and --sinusoid-layout.")
    if model["activation_fn"] == "swish":
        raise InputError("fairseq 0.12.2 crashes on this model's --activation-fn swish.")
    ours_alone = {*NgramOptions().to_dict(), "output_bias", "sinusoid_layout", "search_defaults"}
    arguments = {name: value for name, value in model.items() if name not in ours_alone}
    source_lang, target_lang = settings.get("source_lang"), settings.get("target_lang")
    if vocabulary := checkpoint.vocabulary:
        # Where language tokens start the decoder, the task's arguments say so.
        start = () if vocabulary.placement.decoder_start else vocabulary.decoder_start
        if not dataclasses.replace(vocabulary, decoder_start=start).follows_fairseq:
            raise InputError("fairseq cannot express this model's special tokens.")
        if vocabulary.target_tokenizer.covers_all_text:
            logger.warning(
                "fairseq's --bpe sentencepiece leaves byte pieces such as <0xE2> in its output: "
                "join the pieces with spm_decode"
            )
        source_lang, target_lang = vocabulary.source_lang, vocabulary.target_lang
    return {
        **arguments,
        "source_lang": source_lang,
        "target_lang": target_lang,
        **fairseq_task(vocabulary, settings),
        "arch": "transformer",  # Every size is spelt out, and fairseq lacks some of our names.
        "left_pad_source": settings.get("left_pad_source", True),
        "left_pad_target": settings.get("left_pad_target", False),
        # This keeps fairseq off its fused encoder, which fails on padded batches since torch 2.
        # It changes no result.
        "checkpoint_activations": True,
    }
