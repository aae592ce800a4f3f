"""`generate` and `interactive`: translation in fairseq's batches and lines."""

import dataclasses
import logging
import time
from collections.abc import Iterator

from seqtrain.config.decode import GenerateSettings, GenSubsetOptions, InteractiveSettings
from seqtrain.config.options import declarations
from seqtrain.config.search import SearchOptions
from seqtrain.data.dataset import Dataset, Sentences
from seqtrain.data.dictionary import UNK
from seqtrain.data.sampler import BatchSampler
from seqtrain.decode.beams import Hypothesis
from seqtrain.decode.loading import System, load_system
from seqtrain.decode.output import Write, hypothesis_lines, lines_to, progress_bar
from seqtrain.decode.scoring import Scorer, fairseq_bleu
from seqtrain.decode.text import Source, buffers, sources_of
from seqtrain.errors import InputError
from seqtrain.io.files import join
from seqtrain.io.text import name_of, read_lines
from seqtrain.ops.cpu.hardware import keep_freed_memory

logger = logging.getLogger(__name__)

Best = dict[int, list[int]]
"""Each translated sentence's best ids, by its number."""


def generate(settings: GenerateSettings) -> None:
    keep_freed_memory()
    system = load_system(settings)
    scorer = Scorer(settings, system.vocabulary.target_lang)
    pairs = _read_subset(system, settings)
    results = "-"
    if settings.results_path:
        results = join(settings.results_path, f"generate-{settings.gen_subset}.txt")
    with lines_to(results) as write:
        best = _translate(system, pairs, settings, write)
        if pairs.target is None or not best:
            return
        scores = list(_score_lines(system, scorer, best, pairs.target, settings))
        write(scores)
    if settings.results_path:
        with lines_to("-") as write:
            write(scores)


def _read_subset(system: System, settings: GenerateSettings) -> Dataset:
    """In the model's ids, whatever the data's dictionaries are."""
    directory, model = system.directory, system.vocabulary
    assert directory is not None
    data = directory.vocabulary
    if (data.source, data.target) != (model.source, model.target):
        if data.source_tokenizer.joins_subwords and data.source_tokenizer != model.source_tokenizer:
            raise InputError(
                "its text was split into other subwords than the model was trained on.",
                "Give the raw text to `seqtrain translate`, or preprocess it as the model's was.",
                settings.data,
            )
        directory = directory.remapped_to(model)
    pairs = directory.subset(settings.gen_subset, system.limits.max_source_positions)
    if pairs.target is None and (settings.score_reference or settings.prefix_size):
        flag = "--score-reference" if settings.score_reference else "--prefix-size"
        raise InputError(f"{flag} needs references, but {pairs.name} has no target side.")
    return pairs


def _translate(system: System, pairs: Dataset, settings: GenerateSettings, write: Write) -> Best:
    plan = BatchSampler(
        pairs,
        settings.batch_options(),
        system.limits,
        seed=settings.seed,
        training=False,
        static_shapes=False,
    ).plan(1)
    shard = [plan.pair_indices(i) for i in range(settings.shard_id, len(plan), settings.num_shards)]
    decoder, prefix_size = system.decoder, settings.prefix_size
    if settings.score_reference:
        # A reference is scored as the one translation that has all of it as its prefix.
        assert pairs.target is not None
        prefix_size = int(pairs.target.lengths.max(initial=1))
        only_one = SearchOptions(beam=1, max_len_b=prefix_size)
        decoder = dataclasses.replace(decoder, options=only_one)

    best: Best = {}
    started = time.perf_counter()
    batches = (
        # fairseq's order within a batch
        sorted(sources_of(pairs, indices, prefix_size), key=lambda source: -len(source.ids))
        for indices in shard
    )
    with progress_bar(sum(map(len, shard)), settings.hides_progress) as bar:
        for source, hypotheses in decoder.decode_batches(batches):
            best[source.number] = hypotheses[0].tokens
            if not settings.quiet:
                write(_sentence_lines(system, pairs, source, hypotheses))
            bar.update()
    seconds, tokens = time.perf_counter() - started, sum(map(len, best.values()))
    logger.info("NOTE: hypothesis and token scores are output in base 2")
    logger.info(
        f"Translated {len(best):,} sentences ({tokens:,} tokens) in {seconds:.1f}s "
        f"({len(best) / seconds:.2f} sentences/s, {tokens / seconds:.2f} tokens/s)"
    )
    return best


def _sentence_lines(
    system: System, pairs: Dataset, source: Source, hypotheses: list[Hypothesis]
) -> Iterator[str]:
    yield f"S-{source.number}\t{system.source.text(source.ids)}"
    if pairs.target is not None:
        yield f"T-{source.number}\t{system.target.text(pairs.target[source.number], '<<unk>>')}"
    yield from hypothesis_lines(source.number, hypotheses, system.target)


def _score_lines(
    system: System, scorer: Scorer, best: Best, targets: Sentences, settings: GenerateSettings
) -> Iterator[str]:
    """The signed scores, and last the line that scripts written for fairseq read."""
    target, reference_ids = system.target, [targets[number] for number in best]
    hypotheses = [target.text(ids) for ids in best.values()]
    references = [target.reference(ids) for ids in reference_ids]
    scorer.suggest_tokenizer(references)
    if lossy := sum(UNK in ids for ids in reference_ids):
        logger.info(f"{lossy:,} references hold words outside the dictionary, which never match")
    bleu, chrf = scorer.bleu(hypotheses, [references]), scorer.chrf(hypotheses, [references])
    yield f"{bleu}; {target.describe()}"
    yield str(chrf)

    knows_subwords = system.vocabulary.target_tokenizer.joins_subwords
    scoring = settings.scoring or ("sacrebleu" if knows_subwords else "bleu")
    if scoring == "sacrebleu":
        result = f"BLEU = {bleu.value:.2f} {bleu.details}"
    elif scoring == "chrf":
        result = f"{chrf.name} = {chrf.value:.2f}"
    elif settings.post_process is not None or knows_subwords:
        result = fairseq_bleu(hypotheses, references)
    else:
        # Without --remove-bpe, fairseq scores the model's own tokens, even if it detokenises.
        result = fairseq_bleu(
            [target.tokens(ids) for ids in best.values()],
            [target.tokens(ids, "<<unk>>") for ids in reference_ids],
        )
    yield f"Generate {settings.gen_subset} with beam={settings.beam}: {result}"


def interact(settings: InteractiveSettings) -> None:
    system = load_system(settings)
    for declaration in declarations(GenSubsetOptions):
        if declaration.name in settings.given:
            logger.warning(f"{declaration.flag} has no effect in interactive")
    logger.info("NOTE: hypothesis and token scores are output in base 2")
    if settings.input == "-":
        logger.info("ready: one sentence a line, and Ctrl-D to end")
    name = name_of(settings.input)
    lines = read_lines(settings.input, encoding=settings.encoding)
    with lines_to("-") as write:
        for buffer in buffers(lines, max(settings.buffer_size, 1)):
            read = (system.reader.read(line, number, name) for number, line in buffer)
            write(_translated(system, [source for source in read if source]))


def _translated(system: System, sources: list[Source]) -> Iterator[str]:
    started = time.perf_counter()
    found = {
        source.number: hypotheses for source, hypotheses in system.decoder.decode_each(sources)
    }
    seconds = (time.perf_counter() - started) / max(len(sources), 1)
    for source in sources:
        yield f"S-{source.number}\t{system.source.tokens(source.ids)}"
        yield f"W-{source.number}\t{seconds:.3f}\tseconds"
        yield from hypothesis_lines(source.number, found[source.number], system.target)
