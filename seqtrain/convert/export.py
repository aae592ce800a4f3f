"""`export`: picks the format's writer, and puts its folder in place whole or not at all."""

import logging

from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.checkpoint.restore import load_model
from seqtrain.config.convert import ExportSettings
from seqtrain.config.data import DataOptions
from seqtrain.convert.ctranslate2 import write_ctranslate2
from seqtrain.convert.fairseq import export_fairseq
from seqtrain.convert.huggingface import write_huggingface
from seqtrain.convert.parts import write_text_tools
from seqtrain.data.directory import DataDirectory
from seqtrain.errors import InputError
from seqtrain.io import files

logger = logging.getLogger(__name__)

_WEIGHT_FILES = {"model.bin", "model.safetensors"}
_EXPORTED_FILES = _WEIGHT_FILES | {
    *("config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"),
    *("shared_vocabulary.json", "source_vocabulary.json", "target_vocabulary.json", "vocab.json"),
    *("sentencepiece.model", "source.spm", "target.spm", "bpe.codes"),
}


def export(settings: ExportSettings) -> None:
    if files.same_place(settings.path, settings.output):
        raise InputError("--output would replace --path.", "Choose another name.", settings.path)
    if settings.format == "fairseq":
        _export_file(settings)
    else:
        _export_folder(settings)
    logger.info(f"wrote {settings.output}")


def _export_file(settings: ExportSettings) -> None:
    if files.list_names(settings.output) or settings.output.endswith("/"):
        remedy = "Name a file, such as model.pt."
        raise InputError("is a folder, but fairseq's format is a file.", remedy, settings.output)
    if files.exists(settings.output) and not settings.overwrite:
        raise InputError("exists already.", "Add --overwrite to replace it.", settings.output)
    export_fairseq(load_checkpoint(settings.path), settings.output)


def _export_folder(settings: ExportSettings) -> None:
    _check_is_free(settings.output, settings.overwrite)
    fallback = None
    if settings.data:
        fallback = DataDirectory(DataOptions.from_dict(vars(settings))).vocabulary
    loaded = load_model(settings.path, vocabulary=fallback)
    model = loaded.model.requires_grad_(False)
    vocabulary = loaded.vocabulary.with_tokenizer_flags(settings)
    with files.write_directory_atomically(settings.output, _holds_weights) as folder:
        if settings.format == "ctranslate2":
            write_ctranslate2(model, vocabulary, folder, settings.quantization)
        else:
            write_huggingface(model, vocabulary, folder)
        write_text_tools(vocabulary, folder)


def _holds_weights(name: str) -> bool:
    return name in _WEIGHT_FILES


def _check_is_free(output: str, overwrite: bool) -> None:
    if not files.is_remote(output) and files.local_path(output).is_file():
        raise InputError("is a file, but this format is a folder.", "Choose another name.", output)
    names = set(files.list_names(output))
    if foreign := sorted(names - _EXPORTED_FILES if names & _WEIGHT_FILES else names):
        problem = f"holds {foreign[0]}, which is no part of an export."
        raise InputError(problem, "Choose a new or empty folder.", output)
    if names and not overwrite:
        raise InputError("holds an earlier export.", "Add --overwrite to replace it.", output)
