"""Subsets can be added to a data directory, but what its other files rely on must stay."""

from collections.abc import Iterator
from pathlib import Path

from seqtrain.config.preprocess import PreprocessSettings
from seqtrain.data import layout
from seqtrain.data.codec import Codec
from seqtrain.data.corpus.selection import inputs_by_subset
from seqtrain.data.dictionary import Dictionary
from seqtrain.errors import InputError

_REMEDY = "Choose another --destdir, or delete what is there."


def refuse_to_overwrite(
    settings: PreprocessSettings, given: list[Dictionary | None], codecs: list[Codec]
) -> None:
    folder = Path(settings.destdir)
    for language, dictionary, codec in zip(settings.languages, given, codecs, strict=False):
        path = folder / layout.dictionary_name(language)
        if path.exists() and (dictionary is None or dictionary != Dictionary.load(path)):
            remedy = f"{_REMEDY} To add subsets, pass its dictionaries as --srcdict and --tgtdict."
            raise InputError("this dictionary exists, and would be replaced.", remedy, path)
        if any(folder.glob("dict.*")):
            _require_same_codec(folder, str(language), codec, bool(settings.spm_vocab_size))
        for name, size in (("valid", settings.valid_size), ("test", settings.test_size)):
            if size and (path := folder / f"{name}.{language}").exists():
                raise InputError("the held-out text would replace this file.", _REMEDY, path)
    for path in _stranded_targets(settings):
        raise InputError("these targets would not belong to the new sources.", _REMEDY, path)


def _require_same_codec(folder: Path, language: str, codec: Codec, learns: bool) -> None:
    stored = layout.load_codec(folder, language)
    new_model = learns or codec.sentencepiece_model not in (None, stored.sentencepiece_model)
    if stored.sentencepiece_model and new_model:
        problem = "the data here was split by this model, which would be replaced."
        raise InputError(problem, _REMEDY, folder / layout.SENTENCEPIECE_MODEL)
    # A step that the flags leave out may have been applied to the text already.
    before = stored.to_state()
    if any(before.get(key, value) != value for key, value in codec.to_state().items()):
        raise InputError("the data here was split by another tokeniser.", _REMEDY, folder)


def _stranded_targets(settings: PreprocessSettings) -> Iterator[Path]:
    if settings.only_source and settings.target_lang and not settings.dict_only:
        pair = settings.source_lang, settings.target_lang
        for name in inputs_by_subset(settings):
            stem = layout.side_name(name, *pair, settings.target_lang)
            paths = (Path(settings.destdir, stem + suffix) for suffix in (".idx", ""))
            yield from filter(Path.exists, paths)
