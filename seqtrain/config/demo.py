"""The settings of `demo`."""

from dataclasses import dataclass

from seqtrain.config.options import Options, option


@dataclass(kw_only=True)
class DemoOptions(Options):
    """The demo."""

    output: str | None = option(
        None, "keep the text, data and model in this new or empty folder", metavar="DIR"
    )
    max_update: int = option(800, "updates to train for", at_least=1)
    target_correct: float = option(
        0.9, "exit 3 unless this share of the translations is exactly right", at_least=0, at_most=1
    )
    seed: int = option(1, "decides the corpus and the training run", at_least=0)


@dataclass(kw_only=True)
class DemoSettings(DemoOptions):
    """Preprocess, train and translate on the CPU, with a synthetic English-German corpus."""
