"""Runs the search on batches of sources, in the shapes that the backend wants."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from seqtrain.backends.memory import is_out_of_memory
from seqtrain.backends.protocol import Backend
from seqtrain.config.search import SearchOptions
from seqtrain.data.symbols import EOS
from seqtrain.errors import RunError
from seqtrain.model.transformer import Transformer
from seqtrain.search.beams import Hypothesis, Request
from seqtrain.search.ensemble import Ensemble
from seqtrain.search.search import search
from seqtrain.search.sources import Source

_SHORTEST_FIXED_SOURCE = 16


@dataclass(frozen=True)
class Decoder:
    """Models that are on the backend's device. One of the two limits on a batch must be set."""

    models: Sequence[Transformer]
    options: SearchOptions
    backend: Backend
    max_tokens: int | None
    batch_size: int | None

    def decode_batch(self, sources: Sequence[Source]) -> list[list[Hypothesis]]:
        """Each source's n best. As in fairseq, --max-len-a counts the batch's longest source."""
        longest = self._longest_for(max(len(source.ids) for source in sources))
        return self._decode(sources, [longest] * len(sources))

    def decode_each(self, sources: Sequence[Source]) -> Iterator[tuple[Source, list[Hypothesis]]]:
        """Each source's n best, whatever the other sources are; in order of length."""
        ranked = sorted(sources, key=lambda source: -len(source.ids))
        start = 0
        while start < len(ranked):
            batch = ranked[start : start + self._rows_for(len(ranked[start].ids))]
            limits = [self._longest_for(len(source.ids)) for source in batch]
            yield from zip(batch, self._decode(batch, limits), strict=True)
            start += len(batch)

    def _longest_for(self, source_length: int) -> int:
        positions = min(model.options.max_target_positions for model in self.models)
        return self.options.longest_translation(source_length, positions)

    def _rows_for(self, source_length: int) -> int:
        slots = source_length
        if self.backend.traces:
            # Here the cache is as long as a translation can get, so that counts too.
            slots = max(_fixed_length(slots), self._longest_for(_fixed_length(slots)) + 1)
        limits = [self.batch_size, self.max_tokens and max(1, self.max_tokens // slots)]
        return min(limit for limit in limits if limit)

    def _decode(self, sources: Sequence[Source], limits: list[int]) -> list[list[Hypothesis]]:
        requests = [Request(s.number, n, s.prefix) for s, n in zip(sources, limits, strict=True)]
        length = max(len(source.ids) for source in sources)
        try:
            if self.backend.traces:
                found = list(self._search_in_fixed_shapes(sources, requests, length))
            else:
                found = self._search(sources, requests, length)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(
                f"decoding {len(sources):,} sentence(s) of up to {length:,} tokens with a beam of "
                f"{self.options.beam:,} ran out of memory.",
                "Lower --max-tokens, --batch-size or the beam.",
            ) from None
        for source, hypotheses in zip(sources, found, strict=True):
            if not hypotheses:
                raise RunError(
                    f"no translation of sentence {source.number + 1} has a finite score.",
                    "The weights may have diverged, or overflow in fp16; or the search flags "
                    "ban every token.",
                )
        return [hypotheses[: self.options.nbest] for hypotheses in found]

    def _search_in_fixed_shapes(
        self, sources: Sequence[Source], requests: list[Request], length: int
    ) -> Iterator[list[Hypothesis]]:
        """One shape for each power of two of the source length. Filler rows end at once."""
        rows = self._rows_for(length)
        filler = dataclasses.replace(sources[0], ids=[EOS], words=sources[0].words and [])
        for start in range(0, len(sources), rows):
            real = sources[start : start + rows]
            missing = rows - len(real)
            found = self._search(
                [*real, *[filler] * missing],
                [*requests[start : start + rows], *[Request(0, longest=0)] * missing],
                _fixed_length(length),
            )
            yield from found[: len(real)]

    @torch.no_grad()
    def _search(
        self, sources: Sequence[Source], requests: list[Request], length: int
    ) -> list[list[Hypothesis]]:
        most_steps = self._longest_for(length) + 1
        steps = Ensemble(self.models, sources, length, most_steps, self.options, self.backend)
        self.backend.launch()  # so that the first step is the same graph as the others
        return search(steps, requests, self.options, self.backend)


def _fixed_length(length: int) -> int:
    return max(_SHORTEST_FIXED_SOURCE, 1 << (length - 1).bit_length())
