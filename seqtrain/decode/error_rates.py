"""WER, CER and exact match, in percent. jiwer counts the edits.

They implement sacreBLEU's Metric, so they are summed, resampled and signed as BLEU is. jiwer is
imported on first use, as most commands never need it.
"""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, ClassVar

from sacrebleu.metrics.base import Metric, Score, Signature


class _JiwerSignature(Signature):
    def __init__(self, args: dict[str, Any]) -> None:
        super().__init__(args)
        self.info |= {"case": "mixed", "version": f"jiwer-{version('jiwer')}"}


class _ExactSignature(Signature):
    def __init__(self, args: dict[str, Any]) -> None:
        super().__init__(args)
        self.info |= {"case": "mixed", "version": None}  # No library takes part.


class _Percentage(Metric):
    """A metric whose statistics are a count, and the total of which it is a share."""

    name: ClassVar[str]

    def _preprocess_segment(self, sent: str) -> str:
        return sent.strip()

    def _extract_reference_info(self, refs: Sequence[str]) -> dict[str, Any]:
        return {"references": refs}

    def _aggregate_and_compute(self, stats: list[list[Any]]) -> Score:
        return self._compute_score_from_stats([sum(column) for column in zip(*stats, strict=True)])

    def _compute_score_from_stats(self, stats: list[Any]) -> Score:
        count, total = stats
        return Score(self.name, 100 * count / max(total, 1))  # jiwer too divides by at least 1.


class WER(_Percentage):
    """With several references, a sentence is scored against the one that needs the fewest edits."""

    name = "WER"
    _SIGNATURE_TYPE = _JiwerSignature

    def _compute_segment_statistics(self, hypothesis: str, ref_kwargs: dict[str, Any]) -> list[int]:
        counts = (self._edits(hypothesis, reference) for reference in ref_kwargs["references"])
        # The longest wins a tie, so that the order of the references does not matter.
        return list(min(counts, key=lambda count: (count[0], -count[1])))

    def _edits(self, hypothesis: str, reference: str) -> tuple[int, int]:
        """Return the number of edits, and the length of the reference."""
        found = self._align(hypothesis, reference)
        missed = found.substitutions + found.deletions
        return missed + found.insertions, missed + found.hits

    def _align(self, hypothesis: str, reference: str) -> Any:
        import jiwer

        return jiwer.process_words(reference, hypothesis)


class CER(WER):
    name = "CER"

    def _align(self, hypothesis: str, reference: str) -> Any:
        import jiwer

        return jiwer.process_characters(reference, hypothesis)


class ExactMatch(_Percentage):
    """The share of the sentences that equal a reference, apart from white space at the ends."""

    name = "Exact"
    _SIGNATURE_TYPE = _ExactSignature

    def _compute_segment_statistics(self, hypothesis: str, ref_kwargs: dict[str, Any]) -> list[int]:
        return [int(hypothesis in ref_kwargs["references"]), 1]
