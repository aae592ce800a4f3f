"""The hooks of --probe-layers and --stop-at-update, with which `check` looks into a run."""

import logging
from functools import partial
from typing import Any

from torch import Tensor

from seqtrain.data.batch import Batch, Side
from seqtrain.io import files
from seqtrain.parity import layers
from seqtrain.parity.summaries import Summariser
from seqtrain.train.ledger import Ledger
from seqtrain.train.loop import Hook
from seqtrain.train.run import Moment, Run

logger = logging.getLogger(__name__)


def stops_at_once(run: Run, save: Hook) -> bool:
    """Whether --stop-at-update is reached before any step. With 0, the first weights are saved."""
    update = run.settings.stop_at_update
    if update is None or run.progress.num_updates < update:
        return False
    if run.progress.num_updates == 0:
        save(Moment(run.progress.epoch, step_in_epoch=0, steps_in_epoch=1, saves=True))
    logger.info("nothing was trained: --stop-at-update %d is reached", update)
    return True


def stop_when_asked(run: Run, ledger: Ledger, moment: Moment) -> None:
    """Comes after validation, which must run only where it would have without the stop."""
    update = run.settings.stop_at_update
    if update is None or run.progress.num_updates < update:
        return
    ledger.settle()  # an overflow may have made the count too high
    if run.progress.num_updates >= update:
        moment.finish = moment.finish or f"--stop-at-update {update} is reached"
        moment.saves = True


class LayerProbe:
    """Watches the model during one update. Outside it, the model carries no hook."""

    def __init__(self, run: Run, ledger: Ledger) -> None:
        self._run, self._ledger = run, ledger
        self._handles: list[Any] = []
        self._batch: Batch | None = None
        """The batch of the forward pass in progress."""
        self._seen: list[tuple[str, str, Side, Tensor]] = []
        self._watch_if_due()

    def __call__(self, moment: Moment) -> None:
        self._watch_if_due()

    def _watch_if_due(self) -> None:
        run, update = self._run, self._run.settings.probe_layers
        if update is None:
            return
        if run.progress.num_updates <= update:
            self._ledger.settle()  # only an exact count tells which step makes that update
        if run.progress.num_updates != update - 1:
            return
        model = run.weights.model
        self._handles += [
            model.register_forward_pre_hook(self._see_batch),
            model.register_forward_hook(self._forget_batch),
        ]
        for stack, side in (("encoder", "source"), ("decoder", "target")):
            stacked = getattr(model, stack).layers
            see = partial(self._see_states, side, f"{stack}.embeddings")
            self._handles += [layer.register_forward_pre_hook(see) for layer in stacked[:1]]
            for index, layer in enumerate(stacked):
                see = partial(self._see_states, side, f"{stack}.layers.{index}")
                self._handles.append(layer.register_forward_hook(see))
            if getattr(model, stack).layer_norm is not None:
                see = partial(self._see_states, side, f"{stack}.layer_norm")
                self._handles.append(getattr(model, stack).register_forward_hook(see))
        run.updater.on_gradients = partial(self._finish, update)

    def _see_batch(self, _: Any, arguments: tuple[Any, ...]) -> None:
        batch = self._batch = arguments[0]
        self._seen.append(("batch", "source", batch.source, batch.source.tokens[..., None]))
        self._seen.append(("batch", "labels", batch.target, batch.labels[..., None]))

    def _forget_batch(self, *_: Any) -> None:
        self._batch = None  # --checkpoint-activations runs the layers again, which must not count

    def _see_states(self, side: str, name: str, _: Any, inputs: Any, output: Any = None) -> None:
        if self._batch is not None:
            # A copy, as a later kernel may work in place.
            states = (inputs[0] if output is None else output).detach().clone()
            self._seen.append(("output", name, getattr(self._batch, side), states))

    def _finish(self, update: int, unscale: Tensor) -> None:
        """Every worker gets here, with the update's summed gradients and the weights before it."""
        run, weights = self._run, self._run.weights
        for handle in self._handles:
            handle.remove()
        self._handles, run.updater.on_gradients = [], None
        run.backend.launch()
        summariser = Summariser()
        for share in run.backend.group.gather(self._own_tokens()):
            summariser.add_lists(share)
        values = weights.gather_values()
        summed = weights.gather_states({s.name: {"grad": s.whole_grad} for s in weights.stepped})
        factor = float(unscale)
        if run.backend.group.rank == 0:
            backward = [slot.name for slot in reversed(weights.slots)]
            summariser.add_parameters("weight", values)
            summariser.add_parameters("gradient", {n: summed[n]["grad"] * factor for n in backward})
            path = files.join(run.settings.save_dir, layers.FILE_NAME)
            layers.write_summaries(path, update, summariser.as_lists())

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
