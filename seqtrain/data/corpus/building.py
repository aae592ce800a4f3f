"""The steps from text to the files of a data directory."""

import dataclasses
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from seqtrain.config.preprocess import PreprocessSettings
from seqtrain.data import indexed, layout
from seqtrain.data.codec import Codec
from seqtrain.data.corpus.dictionaries import build_dictionaries, given_dictionaries
from seqtrain.data.corpus.guards import refuse_to_overwrite
from seqtrain.data.corpus.learning import learn_sentencepiece
from seqtrain.data.corpus.progress import Progress
from seqtrain.data.corpus.report import Side, subset_report
from seqtrain.data.corpus.selection import Subset, select_subsets
from seqtrain.data.corpus.spool import Corpus
from seqtrain.data.corpus.staging import staged
from seqtrain.data.corpus.tokens import END, Tokens, tokenise
from seqtrain.data.dictionary import Dictionary
from seqtrain.data.shape_advice import suggest_shapes
from seqtrain.data.subwords import sentencepiece_state
from seqtrain.data.symbols import EOS


def build_directory(settings: PreprocessSettings) -> list[str]:
    """Returns the lines of the report. After a failure, nothing has changed."""
    destination = Path(settings.destdir)
    given, codecs = given_dictionaries(settings), _given_codecs(settings)
    refuse_to_overwrite(settings, given, codecs)
    with staged(destination) as (output, scratch):
        report = list(_write_directory(settings, given, codecs, output, scratch))
        if (destination / layout.REPORT).exists():
            shutil.copy(destination / layout.REPORT, output)
        with open(output / layout.REPORT, "a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(f"{line}\n" for line in report)
    return report


def _write_directory(
    settings: PreprocessSettings,
    given: list[Dictionary | None],
    codecs: list[Codec],
    output: Path,
    scratch: Path,
) -> Iterator[str]:
    """Yields the report as it goes."""
    progress = Progress(sys.stderr.isatty() and not settings.no_progress_bar)
    subsets = select_subsets(settings, scratch, output, progress)
    codecs = codecs[: subsets[0].corpus.side_count] if subsets else codecs
    model = None
    if settings.spm_vocab_size:
        model = learn_sentencepiece(subsets[0].corpus, codecs, settings)
        codecs = [Codec({**codec.to_state(), **sentencepiece_state(model)}) for codec in codecs]
    tokens = [tokenise(s.corpus, codecs, settings.workers, scratch, progress) for s in subsets]
    dictionaries = build_dictionaries(settings, given, tokens[0] if tokens else [], model)
    for language, dictionary, codec in zip(settings.languages, dictionaries, codecs, strict=False):
        name = layout.dictionary_name(language)
        dictionary.save(output / name)
        yield f"{name}: {len(dictionary):,} entries; text is split by {codec.describe()}"
    by_language = dict(zip(map(str, settings.languages), codecs, strict=False))
    layout.save_codecs(output, by_language, earlier=Path(settings.destdir))
    for subset, parts in zip(subsets, tokens, strict=True):
        sides = list(map(_side, settings.languages, parts, dictionaries))
        if not settings.dict_only:
            _write_subset(subset, sides, codecs, settings, output)
        yield from subset_report(subset, sides, settings)
    if settings.trainpref and not settings.only_source:
        yield from suggest_shapes(*(part.lengths for part in tokens[0])).splitlines()


def _given_codecs(settings: PreprocessSettings) -> list[Codec]:
    # A model that is about to be learned satisfies --bpe sentencepiece.
    options = dataclasses.replace(settings, bpe=None) if settings.spm_vocab_size else settings
    languages = (settings.source_lang, settings.target_lang)
    return [Codec.from_options(options, language or "en", Codec()) for language in languages]


def _side(language: str | None, tokens: Tokens, dictionary: Dictionary) -> Side:
    ids = np.array(dictionary.indices(tokens.symbols), np.int32)
    ids[END] = EOS
    return Side(language, tokens, dictionary, ids)


def _write_subset(
    subset: Subset,
    sides: Sequence[Side],
    codecs: Sequence[Codec],
    settings: PreprocessSettings,
    output: Path,
) -> None:
    corpus, pair = subset.corpus, (settings.source_lang, settings.target_lang)
    for index, side in enumerate(sides):
        stem = output / layout.side_name(corpus.name, *pair, side.language)
        chunks = map(side.ids.take, side.tokens.chunks())
        if settings.dataset_impl == "mmap":
            indexed.write_mmap(stem, chunks, side.tokens.lengths, len(side.dictionary))
        elif settings.dataset_impl == "raw":
            _write_text(stem, corpus, index, codecs[index])
        else:
            indexed.write_legacy(stem, chunks, side.tokens.lengths)
        if subset.held_out:
            _write_text(output / f"{corpus.name}.{side.language}", corpus, index, Codec())
    corpus.origins().save(output / layout.origins_name(corpus.name, *pair))


def _write_text(path: Path, corpus: Corpus, side: int, codec: Codec) -> None:
    with open(path, "wb") as file:
        for sides in corpus.blocks():
            lines = sides[side]
            if codec != Codec():
                lines = list(map(" ".join, codec.encode_all(lines)))
            file.write("".join(f"{line}\n" for line in lines).encode())
