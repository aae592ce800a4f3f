"""The `score` command. It scores a system or its sentences, or compares several systems."""

import dataclasses
import json
import logging
from collections.abc import Iterator
from typing import Any

from seqtrain.config.search import ScoreSettings
from seqtrain.corpus.names import language_in_name
from seqtrain.corpus.sides import TextReader
from seqtrain.decode.scoring import CorpusMetric, CorpusScore, Scorer
from seqtrain.decode.significance import SIGNIFICANCE_LEVEL, Estimate, paired_bootstrap
from seqtrain.errors import InputError
from seqtrain.io.text import HOW_TO_COMPOSE, has_loose_accents
from seqtrain.urls import redact

logger = logging.getLogger(__name__)

_Lines = list[str]
_Rows = Iterator[tuple[str, dict[str, Any]]]
"""Each result as a line of text and as the fields for --json."""


def score_files(settings: ScoreSettings) -> Iterator[str]:
    """Yield the lines that `score` prints."""
    read = TextReader(settings.target_lang, settings.encoding).read
    named_references = [text for path in settings.ref for text in read(path, "target").items()]
    systems = [text for path in settings.sys for text in read(path, "system").items()]
    _check_aligned([*named_references, *systems])
    if settings.sentence_bleu and len(systems) > 1:
        raise InputError("--sentence-bleu takes one system.", f"Name one, as in {systems[0][0]!r}.")
    _warn_of_blank_lines(named_references, systems)
    references = [lines for _, lines in named_references]
    language = settings.target_lang or language_in_name(settings.ref[0])
    scorer = Scorer(
        settings, language, order=settings.order, single_sentences=settings.sentence_bleu
    )
    scorer.suggest_tokenizer(references[0])
    if settings.sentence_bleu:
        shown = [scorer.metrics[name] for name in dict.fromkeys(["bleu", *settings.add_metrics])]
        rows = _sentence_scores(shown, systems[0][1], references)
    elif len(systems) == 1:
        rows = _corpus_scores(scorer, *systems[0], references)
    else:
        rows = _paired_scores(scorer, systems, references, settings.resamples)
    for text, fields in rows:
        yield redact(json.dumps(fields, ensure_ascii=False) if settings.json else text)


def _fields(system: str, score: CorpusScore) -> dict[str, Any]:
    return {
        "system": system,
        "metric": score.name,
        "score": score.value,
        "signature": score.signature,
    }


def _corpus_scores(scorer: Scorer, system: str, lines: _Lines, references: list[_Lines]) -> _Rows:
    for score in scorer.scores([scorer.sums(lines, references)]).values():
        yield str(score), _fields(system, score)


def _sentence_scores(metrics: list[CorpusMetric], lines: _Lines, references: list[_Lines]) -> _Rows:
    columns = [map(metric.result, metric.statistics(lines, references)) for metric in metrics]
    for index, results in enumerate(zip(*columns, strict=True)):
        for result in results:
            yield f"{index} {result}", {"id": index, "metric": result.name, "score": result.score}
    for metric, result in zip(metrics, results, strict=True):
        logger.info(f"{result.name}|{metric.signature()}")


def _paired_scores(
    scorer: Scorer, systems: list[tuple[str, _Lines]], references: list[_Lines], resamples: int
) -> _Rows:
    """Compare each system with the first by paired bootstrap resampling, drawn as in sacreBLEU."""
    for metric in scorer.metrics.values():
        statistics = [metric.statistics(lines, references) for _, lines in systems]
        estimates = paired_bootstrap(metric, statistics, resamples)
        for (system, _), estimate in zip(systems, estimates, strict=True):
            score = dataclasses.replace(estimate.score, details=f"± {estimate.ci95:.2f}")
            fields = {**_fields(system, score), "ci95": estimate.ci95, "p_value": estimate.p_value}
            yield f"{system}: {score} ({_verdict(estimate)})", fields


def _verdict(estimate: Estimate) -> str:
    if estimate.p_value is None:
        return "baseline"
    significant = "significant" if estimate.is_significant else "not significant"
    return f"{estimate.difference}, {significant} at {SIGNIFICANCE_LEVEL}"


def _warn_of_blank_lines(
    references: list[tuple[str, _Lines]], systems: list[tuple[str, _Lines]]
) -> None:
    """Warn of lines that are blank in some files but not in all."""
    files = [*references, *systems]
    rows = zip(*(lines for _, lines in files), strict=True)
    has_text = [any(map(str.strip, row)) for row in rows]
    for index, (name, lines) in enumerate(files):
        blank = [n for n, line in enumerate(lines, 1) if has_text[n - 1] and not line.strip()]
        if not blank:
            continue
        if index >= len(references):
            effect = "They are scored as empty translations."
        else:
            effect = (
                "As in sacreBLEU, each counts as a reference of length 0, which can lift BLEU's "
                "brevity penalty. Fill them, or delete these lines from every file."
            )
        logger.warning(
            f"{_shown(name)} has {len(blank):,} blank line(s) where another file has text, from "
            f"line {blank[0]}. {effect}"
        )


def _check_aligned(texts: list[tuple[str, _Lines]]) -> None:
    first_path, references = texts[0]
    first, count = _shown(first_path), len(references)
    if not any(line.strip() for line in references):
        raise InputError("this file holds no references.", path=first)
    for path, lines in texts:
        _check_is_plain(_shown(path), lines)
        if len(lines) != count:
            shared = min(len(lines), count)
            longer, surplus = (path, lines) if len(lines) > count else texts[0]
            raise InputError(
                f"{_shown(path)} has {len(lines)} lines, but {first} has {count}.",
                "Each file needs one line for each sentence, in the same order."
                if "".join(surplus[shared:]).strip()
                else f"{_shown(longer)} ends in blank lines, from line {shared + 1}; delete them "
                "if they do not belong there.",
            )


def _check_is_plain(name: str, lines: _Lines) -> None:
    for number, line in enumerate(lines, 1):
        tag, tab, _ = line.partition("\t")
        if tab and tag[:2] in ("S-", "H-", "D-") and tag[2:].isdigit():
            raise InputError(
                "this looks like the output of `generate`, not plain text.",
                "Use `seqtrain translate`, or: grep ^D- FILE | sort -V | cut -f 3-",
                name,
                number,
            )
    if sum("@@ " in line or "\u2581" in line for line in lines) > len(lines) / 4:
        logger.warning(f"{name} seems to hold subwords. They are scored as they are, not joined.")
    if decomposed := [n for n, line in enumerate(lines, 1) if has_loose_accents(line)]:
        logger.warning(
            f"{name} has accents as separate characters in {len(decomposed):,} lines, from line "
            f"{decomposed[0]}. They do not match composed letters. {HOW_TO_COMPOSE}"
        )


def _shown(path: str) -> str:
    return "standard input" if path == "-" else path
