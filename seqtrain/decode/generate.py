"""`generate` and `interactive`: translation in fairseq's batches and lines."""

import dataclasses
import logging
import math
import time
from collections.abc import Iterator

from seqtrain.config.decode import (
    DecodingOptions,
    GenerateSettings,
    GenSubsetOptions,
    InteractiveSettings,
)
from seqtrain.config.options import declarations
from seqtrain.config.search import SearchOptions
from seqtrain.data.dataset import Dataset
from seqtrain.data.sampler import BatchSampler
from seqtrain.decode.output import Write, lines_to, progress_bar
from seqtrain.decode.pipeline import Pipeline, load_pipeline
from seqtrain.decode.references import ReferenceTexts
from seqtrain.decode.scoring import Scorer, fairseq_bleu
from seqtrain.decode.search import Hypothesis
from seqtrain.decode.tally import DecodingTally
from seqtrain.decode.text import Detokenizer, Source, buffers, sources_of
from seqtrain.errors import InputError
from seqtrain.io.files import join
from seqtrain.io.text import name_of
from seqtrain.ops.cpu.hardware import keep_freed_memory
from seqtrain.preprocess.sides import read_sources

logger = logging.getLogger(__name__)

_Ids = tuple[int, ...]
_Best = dict[int, list[int]]
"""Each translated sentence's best ids, by its number."""


def generate(settings: GenerateSettings) -> None:
    keep_freed_memory()
    pipeline = _load_as_fairseq(settings)
    scorer = Scorer(settings, pipeline.vocabulary.target_lang)
    dataset = _read_subset(pipeline, settings)
    results = "-"
    if settings.results_path:
        results = join(settings.results_path, f"generate-{settings.gen_subset}.txt")
    with lines_to(results) as write:
        best = _translate(pipeline, dataset, settings, write)
        if dataset.target is None or not best:
            return
        scores = list(_score_lines(pipeline, scorer, best, dataset, settings))
        write(scores)
    if settings.results_path:
        with lines_to("-") as write:
            write(scores)


def _load_as_fairseq(settings: DecodingOptions) -> Pipeline:
    """fairseq's --min-len counts a language token that the decoder is given."""
    pipeline = load_pipeline(settings).in_direction()
    if pipeline.vocabulary.languages is None:
        return pipeline
    min_len = max(0, settings.min_len - len(pipeline.vocabulary.forced_ids))
    options = dataclasses.replace(settings, min_len=min_len)
    generator = dataclasses.replace(pipeline.generator, options=options)
    return dataclasses.replace(pipeline, generator=generator)


def _read_subset(pipeline: Pipeline, settings: GenerateSettings) -> Dataset:
    """In the model's ids, whatever the data's dictionaries are."""
    directory, model = pipeline.directory, pipeline.vocabulary
    assert directory is not None
    data = directory.vocabulary
    tokenizer = data.source_tokenizer
    if not model.extends(data) and tokenizer.subwords and tokenizer != model.source_tokenizer:
        raise InputError(
            "its text was split into other subwords than the model was trained on.",
            "Give the raw text to `seqtrain translate`, or preprocess it as the model's was.",
            settings.data,
        )
    directory = directory.remapped_to(model)
    dataset = directory.subset(settings.gen_subset, pipeline.limits.max_source_positions)
    if dataset.target is None and (settings.score_reference or settings.prefix_size):
        flag = "--score-reference" if settings.score_reference else "--prefix-size"
        raise InputError(f"{flag} needs references, but {dataset.name} has no target side.")
    return dataset


def _translate(
    pipeline: Pipeline, dataset: Dataset, settings: GenerateSettings, write: Write
) -> _Best:
    epoch = BatchSampler(
        dataset,
        pipeline.vocabulary,
        settings.batch_options(),
        pipeline.limits,
        seed=settings.seed,
        training=False,
        static_shapes=False,
    ).batches(1)
    shard = [
        epoch.pair_indices(i) for i in range(settings.shard_id, len(epoch), settings.num_shards)
    ]
    generator, prefix_size = pipeline.generator, settings.prefix_size
    if pipeline.vocabulary.languages is not None:  # fairseq's count includes the language token
        prefix_size = max(0, prefix_size - len(pipeline.vocabulary.forced_ids))
    if settings.score_reference:
        # A reference is scored as the one translation that has all of it as its prefix.
        assert dataset.target is not None
        prefix_size = int(dataset.target.lengths.max(initial=1))
        only_one = SearchOptions(
            beam=1, max_len_b=len(pipeline.vocabulary.forced_ids) + prefix_size
        )
        generator = dataclasses.replace(generator, options=only_one)

    best: _Best = {}
    shown = _shown_tokens(pipeline, settings)
    tally = DecodingTally(pipeline.vocabulary, dataset.locate)
    started = time.perf_counter()
    batches = (
        # fairseq's order within a batch
        sorted(sources_of(dataset, indices, prefix_size), key=lambda source: -len(source.ids))
        for indices in shard
    )
    with progress_bar(sum(map(len, shard)), settings.hides_progress) as bar:
        for source, hypotheses in generator.decode_batches(batches):
            best[source.number] = hypotheses[0].tokens
            tally.add(source, [] if settings.score_reference else hypotheses)
            if not settings.quiet:
                write(_sentence_lines(pipeline, dataset, source, hypotheses, shown))
            bar.update()
    seconds, tokens = time.perf_counter() - started, sum(map(len, best.values()))
    tally.warn()
    logger.info("NOTE: hypothesis and token scores are output in base 2")
    logger.info(
        f"Translated {len(best):,} sentences ({tokens:,} tokens) in {seconds:.1f}s "
        f"({len(best) / seconds:.2f} sentences/s, {tokens / seconds:.2f} tokens/s)"
    )
    return best


def _shown_tokens(pipeline: Pipeline, settings: DecodingOptions) -> _Ids:
    """Those that are printed before each target."""
    return pipeline.vocabulary.forced_ids if settings.keep_inference_langtok else ()


def _sentence_lines(
    pipeline: Pipeline, dataset: Dataset, source: Source, hypotheses: list[Hypothesis], shown: _Ids
) -> Iterator[str]:
    yield f"S-{source.number}\t{pipeline.source.text(source.ids)}"
    if dataset.target is not None:
        reference = [*shown, *dataset.target[source.number]]
        yield f"T-{source.number}\t{pipeline.target.text(reference, '<<unk>>')}"
    yield from _hypothesis_lines(source.number, hypotheses, pipeline.target, shown)


def _score_lines(
    pipeline: Pipeline, scorer: Scorer, best: _Best, dataset: Dataset, settings: GenerateSettings
) -> Iterator[str]:
    """The signed scores, and last the line that scripts written for fairseq read."""
    assert dataset.target is not None
    target, reference_ids = pipeline.target, [dataset.target[number] for number in best]
    texts = ReferenceTexts(dataset, target)
    hypotheses = [target.text(ids) for ids in best.values()]
    references = [texts[number] for number in best]
    scorer.suggest_tokenizer(references)
    lossy = sum(target.dictionary.unk in ids for ids in reference_ids)
    if lossy and not texts.are_as_given:
        logger.info(f"{lossy:,} references hold words outside the dictionary, which never match")
    scores = scorer.scores([scorer.sums(hypotheses, [references])])
    bleu, chrf = scores.pop("bleu"), scores["chrf"]
    yield f"{bleu}; {texts.describe()}"
    yield from map(str, scores.values())

    knows_subwords = pipeline.vocabulary.target_tokenizer.subwords is not None
    scoring = settings.scoring or ("sacrebleu" if knows_subwords else "bleu")
    if scoring == "sacrebleu":
        result = f"BLEU = {bleu.value:.2f} {bleu.details}"
    elif scoring == "chrf":
        result = f"{chrf.name} = {chrf.value:.2f}"
    elif knows_subwords:
        result = fairseq_bleu(hypotheses, references)
    elif settings.post_process is not None:
        # fairseq has only the ids, in which an unknown subword has split its word.
        result = fairseq_bleu(hypotheses, [texts.from_ids(number) for number in best])
    else:
        # Without --remove-bpe, fairseq scores the model's own tokens, even if it detokenizes.
        result = fairseq_bleu(
            [target.tokens(ids) for ids in best.values()],
            [target.tokens(ids, "<<unk>>") for ids in reference_ids],
        )
    yield f"Generate {settings.gen_subset} with beam={settings.beam}: {result}"


def interact(settings: InteractiveSettings) -> None:
    pipeline = _load_as_fairseq(settings)
    for declaration in declarations(GenSubsetOptions):
        if declaration.name in settings.given:
            logger.warning(f"{declaration.flag} has no effect in interactive")
    logger.info("NOTE: hypothesis and token scores are output in base 2")
    if settings.input == "-":
        logger.info("ready: one sentence a line, and Ctrl-D to end")
    name, shown = name_of(settings.input), _shown_tokens(pipeline, settings)
    languages = pipeline.vocabulary.source_lang, pipeline.vocabulary.target_lang
    lines = read_sources(settings.input, *languages, settings.encoding)
    tally = DecodingTally(pipeline.vocabulary, lambda number: f"{name}, line {number + 1}")
    with lines_to("-") as write:
        for buffer in buffers(lines, max(settings.buffer_size, 1)):
            read = (pipeline.reader.read(line, number, name) for number, line in buffer)
            write(_translated(pipeline, [source for source in read if source], tally, shown))
            tally.warn(is_final=False)
    tally.warn()


def _translated(
    pipeline: Pipeline, sources: list[Source], tally: DecodingTally, shown: _Ids
) -> Iterator[str]:
    started = time.perf_counter()
    found = {
        source.number: hypotheses for source, hypotheses in pipeline.generator.decode_each(sources)
    }
    seconds = (time.perf_counter() - started) / max(len(sources), 1)
    for source in sources:
        tally.add(source, found[source.number])
        yield f"S-{source.number}\t{pipeline.source.tokens(source.ids)}"
        yield f"W-{source.number}\t{seconds:.3f}\tseconds"
        yield from _hypothesis_lines(source.number, found[source.number], pipeline.target, shown)


def _hypothesis_lines(
    number: int, hypotheses: list[Hypothesis], target: Detokenizer, shown: _Ids
) -> Iterator[str]:
    """H, D and P lines, with scores in base 2."""
    for hypothesis in hypotheses:
        score, ids = hypothesis.score / math.log(2), [*shown, *hypothesis.tokens]
        yield f"H-{number}\t{score}\t{target.tokens(ids)}"
        yield f"D-{number}\t{score}\t{target.text(ids)}"
        yield f"P-{number}\t" + " ".join(f"{s / math.log(2):.4f}" for s in hypothesis.token_scores)
