"""One model or several, as the step function that the search asks for."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from seqtrain.backends.base import Backend
from seqtrain.config.search import SearchOptions
from seqtrain.data.batch import source_side
from seqtrain.decode.text import Source
from seqtrain.model.incremental import IncrementalDecoder
from seqtrain.model.transformer import Transformer


class Ensemble:
    """Averages the probabilities of its models, which share their dictionaries."""

    def __init__(
        self,
        models: Sequence[Transformer],
        projections: Sequence[Callable[[Tensor], Tensor]],
        sources: Sequence[Source],
        source_length: int,
        most_steps: int,
        options: SearchOptions,
        backend: Backend,
    ) -> None:
        self._projections, self._backend = projections, backend
        self._temperature = options.temperature
        self.vocabulary_size = len(models[0].output_weight)
        self.most_steps = most_steps
        side = source_side([s.ids for s in sources], length=source_length, left_pad=False)
        side = side.map(lambda tensor: tensor.to(backend.device))
        self._decoders = []
        for model in models:
            spelled = _spelled(model, sources, source_length)
            spelled = None if spelled is None else spelled.to(backend.device)
            encoded = model.encoder(side, spelled=spelled)
            fixed_steps = most_steps if backend.traces else None
            self._decoders.append(
                IncrementalDecoder(model.decoder, side, encoded, options.beam, fixed_steps)
            )

    def step(self, parents: Tensor, tokens: Tensor) -> Iterator[Tensor]:
        states = [decoder.step(parents, tokens) for decoder in self._decoders]  # [B, K, D]
        count, width = tokens.shape
        rows = self._backend.ops.search_block_rows(count * width, self.vocabulary_size)
        size = count if self._backend.traces else -(-rows // width)
        for blocks in zip(*(hidden.split(size) for hidden in states), strict=True):
            each = list(map(self._log_probs, self._projections, blocks))
            yield (
                each[0] if len(each) == 1 else torch.stack(each).logsumexp(0) - math.log(len(each))
            )

    def drop(self, holes: Tensor, movers: Tensor, count: int) -> None:
        for decoder in self._decoders:
            decoder.drop(holes, movers, count)

    def _log_probs(self, project: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        logits = project(hidden).float()
        if self._temperature != 1:
            logits /= self._temperature
        return self._backend.ops.log_softmax(logits)


def _spelled(model: Transformer, sources: Sequence[Source], length: int) -> Tensor | None:
    """[B, S, n-grams]: the buckets of the words as they were written, unknown ones included."""
    bags = model.encoder.embed_ngrams
    if bags is None or sources[0].words is None:
        return None
    rows = ([*(source.words or ()), *["<pad>"] * length][:length] for source in sources)
    return bags.spell([word for row in rows for word in row]).unflatten(0, (-1, length))
