"""Criterions. `--criterion NAME` takes the subclass of Criterion that the module NAME defines."""

from abc import ABC, abstractmethod
from importlib import import_module

from torch import Tensor

from seqtrain.config.optim import CROSS_ENTROPIES, CriterionOptions, criterion_names
from seqtrain.data.batch import Batch
from seqtrain.model.transformer import Transformer

_BY_MODULE: dict[str, type["Criterion"]] = {}


class Criterion(ABC):
    sums: tuple[str, ...] = ("loss", "nll_loss")
    """The keys of the sums that it returns. Any beyond these two are logged per target token."""

    def __init_subclass__(cls) -> None:
        _BY_MODULE[cls.__module__] = cls

    def __init__(self, options: CriterionOptions) -> None:
        self.options = options

    @abstractmethod
    def __call__(
        self, model: Transformer, batch: Batch, key: Tensor | None, loss_scale: Tensor | float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss to backpropagate, and the sums to report: fp32 sums over real tokens, in nats.

        `key` is the model's, for dropout, and None in validation. The trainer multiplies the loss
        by `loss_scale` and divides by the update's tokens, so most criterions ignore both.
        """


def build_criterion(options: CriterionOptions) -> Criterion:
    """A name that only fairseq has, from one of its checkpoints, gets the cross-entropy."""
    has_module = options.criterion in {*criterion_names()} - {*CROSS_ENTROPIES}
    module = import_module(f"{__name__}.{options.criterion if has_module else 'cross_entropy'}")
    return _BY_MODULE[module.__name__](options)
