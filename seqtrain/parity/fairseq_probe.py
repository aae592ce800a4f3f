"""Runs fairseq-train with the equivalent of --probe-layers, in fairseq's interpreter:

python -m seqtrain.parity.fairseq_probe UPDATE OUTPUT FAIRSEQ_FLAGS...
"""

import sys
from functools import partial
from typing import Any

from torch import Tensor

from seqtrain.parity.layers import write_summaries
from seqtrain.parity.summaries import Summarizer


class _FairseqProbe:
    """Hooks fairseq's trainer for its next update, under the names that LayerProbe uses."""

    def __init__(self, trainer: Any, update: int, output: str) -> None:
        self._model, self._update, self._output = trainer.get_model(), update, output
        self._summarizer = Summarizer()
        self._batch: dict[str, Tensor] = {}
        self._sentences = Tensor()
        trainer.criterion.register_forward_pre_hook(self._capture_batch)
        trainer.clip_grad_norm = self._write_and_exit  # By then the gradients are final.
        for side, stack in (("encoder", self._model.encoder), ("decoder", self._model.decoder)):
            capture = partial(self._capture_states, side)
            stack.layers[0].register_forward_pre_hook(partial(capture, "embeddings"))
            for index, layer in enumerate(stack.layers):
                layer.register_forward_hook(partial(capture, f"layers.{index}"))
            if stack.layer_norm is not None:
                stack.layer_norm.register_forward_hook(partial(capture, "layer_norm"))

    def _capture_batch(self, _: Any, arguments: tuple[Any, ...]) -> None:
        sample = arguments[1]
        self._sentences = sample["id"].cpu()
        source, labels = sample["net_input"]["src_tokens"].cpu(), sample["target"].cpu()
        self._batch = {"encoder": source, "decoder": labels}
        self._add("batch", "source", "encoder", source[..., None])
        self._add("batch", "labels", "decoder", labels[..., None])

    def _capture_states(self, side: str, name: str, *hook_args: Any) -> None:
        """A hook's last argument is the layer's inputs or outputs. Both start with the states."""
        states = hook_args[-1][0] if isinstance(hook_args[-1], tuple) else hook_args[-1]
        self._add("output", f"{side}.{name}", side, states.transpose(0, 1))  # from [L, B, D]

    def _add(self, kind: str, name: str, side: str, values: Tensor) -> None:
        real = self._batch[side] != self._model.encoder.padding_idx
        sentences, positions = self._sentences[:, None].expand_as(real), real.cumsum(1) - 1
        values = values.detach().cpu()[real]
        self._summarizer.add_tokens(kind, name, values, sentences[real], positions[real])

    def _write_and_exit(self, _: float) -> None:
        # fairseq's encoder layers also hold copies for fast inference, which are never trained.
        parameters = {n: p for n, p in self._model.named_parameters() if p.grad is not None}
        weights = {name: p.detach().cpu() for name, p in parameters.items()}
        gradients = {name: p.grad.cpu() for name, p in reversed(parameters.items())}
        self._summarizer.add_parameters("weight", weights)
        self._summarizer.add_parameters("gradient", gradients)
        write_summaries(self._output, self._update, self._summarizer.as_lists())
        sys.exit(0)


def main() -> None:
    from fairseq.trainer import Trainer
    from fairseq_cli.train import cli_main

    update, output = int(sys.argv.pop(1)), sys.argv.pop(1)
    train_step = Trainer.train_step

    def probed_step(trainer: Any, samples: Any) -> Any:
        if trainer.get_num_updates() == update - 1:
            _FairseqProbe(trainer, update, output)
        return train_step(trainer, samples)

    Trainer.train_step = probed_step
    cli_main()


if __name__ == "__main__":
    main()
