"""fairseq-train with a probe like --probe-layers. It runs in fairseq's interpreter:

python -m seqtrain.parity.fairseq_probe UPDATE OUTPUT FAIRSEQ_FLAGS...
"""

import sys
from functools import partial
from typing import Any

from torch import Tensor

from seqtrain.data.dictionary import PAD
from seqtrain.parity.layers import write_summaries
from seqtrain.parity.summaries import Summariser


class _Probe:
    def __init__(self, trainer: Any, update: int, output: str) -> None:
        self._model, self._update, self._output = trainer.get_model(), update, output
        self._summariser = Summariser()
        self._batch: dict[str, Tensor] = {}
        self._sentences = Tensor()
        trainer.criterion.register_forward_pre_hook(self._see_batch)
        trainer.clip_grad_norm = self._finish  # called with the update's final gradients
        for side in ("encoder", "decoder"):
            layers = getattr(self._model, side).layers
            layers[0].register_forward_pre_hook(partial(self._see, side, "embeddings"))
            for index, layer in enumerate(layers):
                layer.register_forward_hook(partial(self._see, side, f"layers.{index}"))
            if (norm := getattr(self._model, side).layer_norm) is not None:
                norm.register_forward_hook(partial(self._see, side, "layer_norm"))

    def _see_batch(self, _: Any, arguments: tuple[Any, ...]) -> None:
        sample = arguments[1]
        self._sentences = sample["id"].cpu()
        source, labels = sample["net_input"]["src_tokens"].cpu(), sample["target"].cpu()
        self._batch = {"encoder": source, "decoder": labels}
        self._add("batch", "source", "encoder", source[..., None])
        self._add("batch", "labels", "decoder", labels[..., None])

    def _see(self, side: str, name: str, *passed: Any) -> None:
        """The last of `passed` is a layer's arguments or its results; states come first in both."""
        states = passed[-1][0] if isinstance(passed[-1], tuple) else passed[-1]
        self._add("output", f"{side}.{name}", side, states.transpose(0, 1))  # from [L, B, D]

    def _add(self, kind: str, name: str, side: str, values: Tensor) -> None:
        real = self._batch[side] != PAD
        sentences, positions = self._sentences[:, None].expand_as(real), real.cumsum(1) - 1
        values = values.detach().cpu()[real]
        self._summariser.add_tokens(kind, name, values, sentences[real], positions[real])

    def _finish(self, _: float) -> None:
        # fairseq's encoder layers also hold copies for fast inference, which are never trained.
        parameters = {n: p for n, p in self._model.named_parameters() if p.grad is not None}
        weights = {name: p.detach().cpu() for name, p in parameters.items()}
        gradients = {name: p.grad.cpu() for name, p in reversed(parameters.items())}
        self._summariser.add_parameters("weight", weights)
        self._summariser.add_parameters("gradient", gradients)
        write_summaries(self._output, self._update, self._summariser.as_lists())
        sys.exit(0)


def main() -> None:
    from fairseq.trainer import Trainer
    from fairseq_cli.train import cli_main

    update, output = int(sys.argv.pop(1)), sys.argv.pop(1)
    train_step = Trainer.train_step

    def probed_step(trainer: Any, samples: Any) -> Any:
        if trainer.get_num_updates() == update - 1:
            _Probe(trainer, update, output)
        return train_step(trainer, samples)

    Trainer.train_step = probed_step
    cli_main()


if __name__ == "__main__":
    main()
