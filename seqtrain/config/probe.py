"""Options with which `check` looks into a run."""

from dataclasses import dataclass

from seqtrain.config.options import Options, option


@dataclass(kw_only=True)
class ProbeOptions(Options):
    """Looking into a run."""

    stop_at_update: int | None = option(
        None,
        "save and stop once this many updates are made; unlike --max-update, it leaves the"
        " schedule alone and adds no validation",
        at_least=0,
    )
    probe_layers: int | None = option(
        None,
        "write summaries of this update's batch, weights, layer outputs and gradients"
        " to SAVE_DIR/layers.json",
        at_least=1,
        metavar="UPDATE",
    )
