"""Scores files of translations, and tests systems against each other."""

import json
import logging
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from sacrebleu.metrics import CHRF
from sacrebleu.significance import PairedTest

from seqtrain.config.score import ScoreSettings
from seqtrain.errors import InputError
from seqtrain.search.metrics import Score, Scorer
from seqtrain.text.accents import HOW_TO_COMPOSE, has_loose_accents
from seqtrain.text.lines import read_lines

logger = logging.getLogger(__name__)

SIGNIFICANCE_LEVEL = 0.05
Lines = list[str]


def score_files(settings: ScoreSettings) -> Iterator[str]:
    """The lines that `score` prints."""
    texts = _read_aligned([*settings.ref, *settings.sys])
    references = [texts[path] for path in settings.ref]
    scorer = Scorer(settings, settings.target_lang or _language_of(settings.ref[0]), settings.order)
    scorer.suggest_tokenizer(references[0])
    systems = [(path, texts[path]) for path in settings.sys]
    if settings.sentence_bleu:
        rows = _sentence_scores(scorer, systems[0][1], references)
    elif len(systems) == 1:
        rows = _corpus_scores(scorer, *systems[0], references)
    else:
        rows = _paired_scores(scorer, systems, references, settings.resamples)
    for text, facts in rows:
        yield json.dumps(facts, ensure_ascii=False) if settings.json else text


Rows = Iterator[tuple[str, dict[str, Any]]]
"""Each result twice: for people, and for programs."""


def _facts(system: str, score: Score) -> dict[str, Any]:
    return {
        "system": system,
        "metric": score.name,
        "score": score.value,
        "signature": score.signature,
    }


def _corpus_scores(scorer: Scorer, system: str, lines: Lines, references: list[Lines]) -> Rows:
    for score in (scorer.bleu(lines, references), scorer.chrf(lines, references)):
        yield str(score), _facts(system, score)


def _sentence_scores(scorer: Scorer, lines: Lines, references: list[Lines]) -> Rows:
    metric = scorer.bleu_metric(one_sentence=True)
    for index, (line, *its_references) in enumerate(zip(lines, *references, strict=True)):
        result = metric.sentence_score(line, its_references)
        yield f"{index} {result}", {"id": index, "metric": "BLEU", "score": result.score}
    logger.info(f"BLEU|{scorer.signed(str(metric.get_signature()))}")


def _paired_scores(
    scorer: Scorer, systems: list[tuple[str, Lines]], references: list[Lines], resamples: int
) -> Rows:
    """Paired bootstrap resampling of each system against the first."""
    metrics = {"BLEU": scorer.bleu_metric(), "chrF": CHRF()}
    test: Any = PairedTest(list(systems), metrics, references, "bs", n_samples=resamples)
    signatures, results = test()
    for name, signature in signatures.items():
        signed = scorer.signed(str(signature)) if name == "BLEU" else str(signature)
        baseline = results[name][0]
        for (system, _), result in zip(systems, results[name], strict=True):
            score = Score(name, result.score, signed, f"± {result.ci:.2f}")
            # sacreBLEU's test calls a difference of exactly 0 significant.
            tied = result is not baseline and result.score == baseline.score
            p_value = 1.0 if tied else result.p_value
            facts = {**_facts(system, score), "ci95": float(result.ci), "p_value": p_value}
            yield f"{system}: {score} ({_verdict(result.score - baseline.score, p_value)})", facts


def _verdict(gain: float, p_value: float | None) -> str:
    if p_value is None:
        return "baseline"
    significant = "significant" if p_value < SIGNIFICANCE_LEVEL else "not significant"
    return f"{gain:+.2f}, p = {p_value:.4f}, {significant} at {SIGNIFICANCE_LEVEL}"


def _read_aligned(paths: list[str]) -> dict[str, Lines]:
    texts = {path: list(read_lines(path)) for path in dict.fromkeys(paths)}
    first, count = _shown(paths[0]), len(texts[paths[0]])
    if not any(line.strip() for line in texts[paths[0]]):
        raise InputError("holds no references.", path=first)
    for path, lines in texts.items():
        _check_is_plain(_shown(path), lines)
        if len(lines) != count:
            shared, longer = min(len(lines), count), path if len(lines) > count else paths[0]
            raise InputError(
                f"{_shown(path)} has {len(lines)} lines, but {first} has {count}.",
                "Each file needs one line for each sentence, in the same order."
                if "".join(texts[longer][shared:]).strip()
                else f"{_shown(longer)} ends in blank lines, from line {shared + 1}; delete them "
                "if they are strays.",
            )
    return texts


def _check_is_plain(name: str, lines: Lines) -> None:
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


def _language_of(path: str) -> str | None:
    """`zh` for test.zh, test.zh.txt and test.zh.gz."""
    containers = (".txt", ".ref", ".gz", ".xz", ".bz2", ".zst")
    suffixes = [suffix for suffix in PurePath(path).suffixes if suffix not in containers]
    # A suffix such as .zh-en names a pair, and not the language of this file.
    return suffixes[-1][1:] if suffixes and "-" not in suffixes[-1] else None
