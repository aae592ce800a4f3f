"""--probe-layers: summaries of one update's batch, weights, layer outputs and gradients."""

from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from seqtrain.data.batch import Batch, Side
from seqtrain.io import files
from seqtrain.parity import layers
from seqtrain.parity.summaries import Summariser
from seqtrain.train.callbacks import Callback
from seqtrain.train.state import Due

if TYPE_CHECKING:
    from seqtrain.train.trainer import Trainer


class LayerProbe(Callback):
    """Watches the model during one update. Outside it, the model carries no hook."""

    def __init__(self, update: int) -> None:
        self._update = update
        self._handles: list[Any] = []
        self._batch: Batch | None = None
        """The batch of the forward pass in progress."""
        self._seen: list[tuple[str, str, Side, Tensor]] = []

    def on_train_start(self, trainer: "Trainer") -> None:
        self._watch_if_next(trainer)

    def on_step_end(self, trainer: "Trainer", due: Due) -> None:
        self._watch_if_next(trainer)

    def _watch_if_next(self, trainer: "Trainer") -> None:
        if trainer.state.num_updates != self._update - 1:
            return
        model = trainer.model
        self._handles += [
            model.register_forward_pre_hook(self._see_batch),
            model.register_forward_hook(self._forget_batch),
        ]
        for name, stack in (("encoder", model.encoder), ("decoder", model.decoder)):
            see = partial(self._see_states, f"{name}.embeddings")
            self._handles += [layer.register_forward_pre_hook(see) for layer in stack.layers[:1]]
            for index, layer in enumerate(stack.layers):
                see = partial(self._see_states, f"{name}.layers.{index}")
                self._handles.append(layer.register_forward_hook(see))
            if stack.layer_norm is not None:
                see = partial(self._see_states, f"{name}.layer_norm")
                self._handles.append(stack.register_forward_hook(see))

    def on_gradients(self, trainer: "Trainer", unscale: Tensor) -> None:
        """Every worker gets here, with the update's summed gradients and the weights before it."""
        if not self._handles:
            return
        while self._handles:
            self._handles.pop().remove()
        params, group = trainer.params, trainer.backend.group
        trainer.backend.mark_step()
        summariser = Summariser()
        for share in group.gather(self._own_tokens()):
            summariser.add_lists(share)
        values = params.gather_values()
        summed = params.gather({p.name: {"grad": p.dense_grad} for p in params.own})
        factor = float(unscale)
        if group.rank == 0:
            backward = [parameter.name for parameter in reversed(params.trained)]
            summariser.add_parameters("weight", values)
            summariser.add_parameters("gradient", {n: summed[n]["grad"] * factor for n in backward})
            path = files.join(trainer.cfg.checkpoint.save_dir, layers.FILE_NAME)
            layers.write_summaries(path, self._update, summariser.as_lists())

    def _see_batch(self, _: Any, arguments: tuple[Any, ...]) -> None:
        batch = self._batch = arguments[0]
        if not any(side is batch.source for _, _, side, _ in self._seen):  # R-Drop passes it twice
            self._seen.append(("batch", "source", batch.source, batch.source.tokens[..., None]))
            self._seen.append(("batch", "labels", batch.target, batch.labels[..., None]))

    def _forget_batch(self, *_: Any) -> None:
        self._batch = None  # --checkpoint-activations runs the layers again, which must not count

    def _see_states(self, name: str, _: Any, inputs: Any, output: Any = None) -> None:
        if self._batch is not None:
            side = self._batch.source if name.startswith("encoder") else self._batch.target
            # A copy, as a later kernel may work in place.
            states = (inputs[0] if output is None else output).detach().clone()
            self._seen.append(("output", name, side, states))

    def _own_tokens(self) -> dict[str, dict[str, list[float]]]:
        summariser = Summariser()
        for kind, name, on_device, values in self._seen:
            side = on_device.map(Tensor.cpu)
            real = side.segments > 0
            summariser.add_tokens(
                kind, name, values.cpu()[real], side.sentences[real], side.positions[real]
            )
        self._seen = []
        return summariser.as_lists()
