"""Criterions. `--criterion NAME` selects the one that the module NAME or a plug-in defines."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib import import_module
from inspect import isabstract
from typing import TypeVar

from torch import Tensor

from seqtrain.config.optim import CRITERIONS, CROSS_ENTROPIES, CriterionOptions
from seqtrain.data.batch import Batch
from seqtrain.errors import InputError
from seqtrain.model.transformer import Transformer

logger = logging.getLogger(__name__)

_CriterionT = TypeVar("_CriterionT", bound="Criterion")
_BY_MODULE: dict[str, type["Criterion"]] = {}
_REGISTERED: dict[str, type["Criterion"]] = {}


class Criterion(ABC):
    sums: tuple[str, ...] = ("loss", "nll_loss")
    """The keys of the returned sums. Any key beyond these two is logged per target token.

    If there is also a sum NAME_count, NAME is divided by that instead.
    """

    def __init_subclass__(cls) -> None:
        _BY_MODULE[cls.__module__] = cls

    def __init__(self, options: CriterionOptions) -> None:
        self.options = options

    @abstractmethod
    def __call__(
        self, model: Transformer, batch: Batch, key: Tensor | None, loss_scale: Tensor | float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss to backpropagate, and the sums to report.

        All are fp32 sums over the real tokens, in nats. `key` is the model's dropout key, and is
        None in validation. The trainer multiplies the loss by `loss_scale` and divides it by the
        update's tokens, so most criterions need neither number.
        """


def register_criterion(name: str) -> Callable[[type[_CriterionT]], type[_CriterionT]]:
    """Return a decorator that makes a subclass of Criterion available as `--criterion NAME`."""

    def register(criterion: type[_CriterionT]) -> type[_CriterionT]:
        if name in CRITERIONS and name not in _REGISTERED:
            raise InputError(
                f"seqtrain has a built-in criterion named {name}.", "Choose another name."
            )
        is_criterion = isinstance(criterion, type) and issubclass(criterion, Criterion)
        if not is_criterion or isabstract(criterion) or {*Criterion.sums} - {*criterion.sums}:
            raise InputError(
                f"the criterion {name} cannot be registered.",
                "Derive it from seqtrain.Criterion, define __call__, and keep loss and nll_loss "
                "among its `sums`.",
            )
        if name not in CRITERIONS:
            CRITERIONS.append(name)
        _REGISTERED[name] = criterion
        return criterion

    return register


def build_criterion(options: CriterionOptions) -> Criterion:
    """Build the criterion. An unknown name from a checkpoint falls back to cross-entropy."""
    name = options.criterion
    if name in _REGISTERED:
        return _REGISTERED[name](options)
    if name not in CRITERIONS:
        logger.warning(
            f"no --user-dir registers the criterion {name}, so the cross-entropy is used instead"
        )
    has_module = name in CRITERIONS and name not in CROSS_ENTROPIES
    module = import_module(f"{__name__}.{name if has_module else 'cross_entropy'}")
    return _BY_MODULE[module.__name__](options)
