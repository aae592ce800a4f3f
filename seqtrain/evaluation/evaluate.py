"""The `evaluate` command."""

import logging
from contextlib import nullcontext

from seqtrain.config.evaluate import EvaluateSettings
from seqtrain.config.preprocess import FormatOptions
from seqtrain.corpus.rows import Occurrences
from seqtrain.decode.output import lines_to
from seqtrain.decode.scoring import Scorer
from seqtrain.evaluation.comparison import Comparison, compare
from seqtrain.evaluation.gates import check_targets, judge
from seqtrain.evaluation.model import Model
from seqtrain.evaluation.noise import rank_pairs
from seqtrain.evaluation.page import render_page
from seqtrain.evaluation.report import make_report
from seqtrain.evaluation.texts import Pair, ParallelText, find_texts
from seqtrain.metrics.ci_report import check_destination, check_destinations, conclude
from seqtrain.ops.cpu.hardware import keep_freed_memory

logger = logging.getLogger(__name__)


def evaluate(settings: EvaluateSettings) -> None:
    check_targets(settings)
    check_destinations(settings)
    for path in filter(None, (settings.html, settings.losses)):
        check_destination(path)
    keep_freed_memory()
    models = [Model(settings.for_model(path)) for path in settings.path]
    directions, options = models[0].directions(), settings.group(FormatOptions)
    tests = find_texts(settings.testpref, directions, options)
    corpora = find_texts(settings.trainpref, directions, options)
    for text in [*tests, *corpora]:
        for model in models:
            model.require(text.direction)
    sources = [path for text in [*tests, *corpora] for path in text.paths]

    test_pairs = [(text, list(text.pairs())) for text in tests]  # A bad file stops it at once.
    comparisons = [_test(models, text, pairs, settings) for text, pairs in test_pairs]
    with lines_to(settings.losses, sources) if settings.losses else nullcontext() as write:
        rankings = [rank_pairs(models[0], text, settings, write) for text in corpora]

    gates = [gate for comparison in comparisons for gate in judge(comparison, settings)]
    report = make_report(comparisons, rankings, gates)
    if settings.html:
        with lines_to(settings.html, sources) as write:
            write([render_page(report, comparisons)])
    conclude(report, settings, sources)


def _test(
    models: list[Model], text: ParallelText, pairs: list[Pair], settings: EvaluateSettings
) -> Comparison:
    scorer = Scorer(settings, text.direction[1], [target.metric for target in settings.targets])
    scorer.suggest_tokenizer([pair.reference for pair in pairs])
    _warn_of_blank_references(pairs)
    translations = [model.translate_pairs(pairs, text.direction) for model in models]
    return compare(text, pairs, translations, scorer, settings)


def _warn_of_blank_references(pairs: list[Pair]) -> None:
    blank = Occurrences()
    for pair in pairs:
        if pair.source.strip() and not pair.reference.strip():
            blank.add(pair.file, pair.line)
    if blank.count:
        logger.warning(
            f"{blank.count:,} source(s) have a blank reference ({blank.describe()}). As in "
            "sacreBLEU, they count in the scores. Fill them, or delete these pairs."
        )
