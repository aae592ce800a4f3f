"""The `export` command, which writes a model for fairseq, transformers or CTranslate2."""

import dataclasses
import logging
from pathlib import Path

from seqtrain.checkpoint.files import checkpoint_at, load_checkpoint
from seqtrain.checkpoint.restore import LoadedModel, load_model, require_known_task
from seqtrain.config.checkpoint import ExportSettings
from seqtrain.config.data import DataOptions
from seqtrain.data.directory import DataDirectory
from seqtrain.data.text_profile import TextProfile
from seqtrain.errors import InputError
from seqtrain.interop.ctranslate2 import MODEL_FILE, VOCABULARY_FILES, write_ctranslate2
from seqtrain.interop.exporting import warn_of_missing_preprocessing
from seqtrain.interop.fairseq.write import write_fairseq
from seqtrain.interop.huggingface.folder import CONFIG, OPTIONAL_FILES, write_huggingface
from seqtrain.interop.huggingface.weights import SAFETENSORS
from seqtrain.interop.languages_file import LANGUAGES_FILE
from seqtrain.interop.model_card import CARD_FILE, ModelCard, is_unedited_card
from seqtrain.interop.snippet import Snippet, snippet_for
from seqtrain.interop.usage_file import CALLER_MUST_SPLIT, USAGE_FILE, longest_output, write_usage
from seqtrain.io import files, outputs
from seqtrain.text.byte_bpe import ENCODER_FILE
from seqtrain.text.tokenizer import BPE_CODES, SENTENCEPIECE_MODEL
from seqtrain.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_WEIGHT_FILES = {MODEL_FILE, SAFETENSORS}
_EXPORTED_FILES = {
    CARD_FILE,
    *(*_WEIGHT_FILES, CONFIG, *OPTIONAL_FILES, *VOCABULARY_FILES, LANGUAGES_FILE, ENCODER_FILE),
    *(
        side + name
        for side in ("", "source.", "target.")
        for name in (SENTENCEPIECE_MODEL, BPE_CODES)
    ),
}


def export(settings: ExportSettings) -> None:
    settings = dataclasses.replace(settings, path=checkpoint_at(settings.path))
    with outputs.exclusive(settings.output, sources=[settings.path]) as output:
        write = _export_file if settings.format == "fairseq" else _export_folder
        next_step = write(settings, output)
    logger.info(f"wrote {settings.output}")
    logger.info(f"to use it, {next_step}")


def _export_file(settings: ExportSettings, output: str) -> str:
    """Write fairseq's checkpoint, and return how to use it."""
    if files.list_names(output) or output.endswith("/"):
        remedy = "Name a file, such as model.pt."
        raise InputError("this is a folder, but fairseq's format is a file.", remedy, output)
    if files.exists(output) and not settings.overwrite:
        raise InputError("this file exists already.", "Add --overwrite to replace it.", output)
    checkpoint = load_checkpoint(settings.path, "weights")
    require_known_task(settings.task or checkpoint.settings.get("task"), settings.path)
    write_fairseq(checkpoint, output)
    if TextProfile.from_state(checkpoint.parts.get("data", {})).needs_splitting():
        logger.info(CALLER_MUST_SPLIT)
    return "give it to fairseq-generate or fairseq-interactive as --path, with the data directory"


def _export_folder(settings: ExportSettings, output: str) -> str:
    """Write the folder, and return how to use it."""
    _require_replaceable(output, overwrite=settings.overwrite)
    data = DataOptions.from_dict({**vars(settings), "task": "translation"})
    data.given = settings.given & {"task"}
    data_vocabulary = DataDirectory(data).vocabulary if settings.data else None
    loaded = load_model(settings.path, vocabulary=data_vocabulary, flags=data)
    model, profile = loaded.model.requires_grad_(False), loaded.text_profile
    vocabulary = loaded.vocabulary.with_tokenizer_flags(settings)
    with outputs.replace_directory(output, _WEIGHT_FILES.__contains__) as folder:
        if settings.format == "ctranslate2":
            write_ctranslate2(model, vocabulary, folder, settings.quantization)
            limit = longest_output(model.options, profile)
            logger.info(f"give CTranslate2 max_decoding_length={limit}, as {USAGE_FILE} says")
        else:
            write_huggingface(model, vocabulary, profile, folder)
        vocabulary.save_tokenizers(folder)
        write_usage(model.options, profile, folder)
        snippet = snippet_for(settings.format, model.options, vocabulary, profile, folder)
        _write_card(settings, loaded, vocabulary, snippet, folder)
    warn_of_missing_preprocessing(vocabulary)
    card = files.join(settings.output, CARD_FILE)
    return f"run `pip install {' '.join(snippet.packages)}`, and then the Python snippet in {card}"


def _write_card(
    settings: ExportSettings,
    loaded: LoadedModel,
    vocabulary: Vocabulary,
    snippet: Snippet,
    folder: Path,
) -> None:
    # The scores do not describe a model to which the flags have given another tokenizer.
    is_as_scored = vocabulary == loaded.vocabulary
    ModelCard(
        runtime=settings.format,
        quantization=settings.quantization,
        model=loaded.model,
        vocabulary=vocabulary,
        profile=loaded.text_profile,
        settings=loaded.settings,
        base=loaded.parts.get("base", {}),
        updates=loaded.progress.num_updates,
        scores=loaded.parts.get("scores", []) if is_as_scored else [],
        snippet=snippet,
    ).write(folder)


def _require_replaceable(output: str, *, overwrite: bool) -> None:
    """An export may replace an empty folder, or under --overwrite an earlier export."""
    if not files.is_remote(output) and files.local_path(output).is_file():
        problem = "this is a file, but the format is a folder."
        raise InputError(problem, "Choose another name.", output)
    names = set(files.list_names(output))
    if others := sorted(names - _EXPORTED_FILES if names & _WEIGHT_FILES else names):
        problem = f"this folder holds {others[0]}, which is not part of an export."
        raise InputError(problem, "Choose a new or empty folder.", output)
    if CARD_FILE in names and not is_unedited_card(files.read_bytes(files.join(output, CARD_FILE))):
        problem = f"this folder's {CARD_FILE} was written or edited by hand, and would be lost."
        raise InputError(problem, "Move that file away, or choose another folder.", output)
    if names and not overwrite:
        problem = "this folder holds an earlier export."
        raise InputError(problem, "Add --overwrite to replace it.", output)
