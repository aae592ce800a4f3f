"""What the model's modules share: their operations and their seeded initialisation."""

import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor, nn

from seqtrain.ops.reference import Ops

_skips_init = ContextVar("skips_init", default=False)
# XLA replicas may be threads of one process, and then they share torch's generator.
_global_generator = threading.Lock()


class UsesOps:
    """A module that computes through `ops`, which `Transformer.bind` sets to the device's."""

    ops = Ops()


class Init:
    """Draws initial values from torch's global generator, as any module does when it is built."""

    def normal(self, tensor: Tensor, deviation: float) -> None:
        if not _skips_init.get():
            nn.init.normal_(tensor, std=deviation)

    def uniform(self, tensor: Tensor, bound: float) -> None:
        if not _skips_init.get():
            nn.init.uniform_(tensor, -bound, bound)


class SeededInit(Init):
    """Draws from numpy's generator, which gives the same numbers on every CPU and torch."""

    def __init__(self, seed: int, name: str) -> None:
        self.generator = np.random.default_rng([seed, zlib.crc32(name.encode())])

    def normal(self, tensor: Tensor, deviation: float) -> None:
        self.generator.standard_normal(dtype=np.float32, out=tensor.detach().numpy())
        tensor.detach().mul_(deviation)

    def uniform(self, tensor: Tensor, bound: float) -> None:
        self.generator.random(dtype=np.float32, out=tensor.detach().numpy())
        tensor.detach().sub_(0.5).mul_(2 * bound)


UNSEEDED = Init()


class Seedable:
    """A module whose `reset_parameters` takes its random numbers from an Init."""

    def reset_parameters(self, init: Init = UNSEEDED) -> None:
        raise NotImplementedError


@contextmanager
def skipping_init() -> Iterator[None]:
    """Build modules without initialising them, for when a seed or a checkpoint will fill them."""
    token = _skips_init.set(True)
    try:
        yield
    finally:
        _skips_init.reset(token)


def initialize(model: nn.Module, seed: int) -> None:
    """Initialise every module as a pure function of the seed and the module's name.

    Children come before their parent, so the parent can override their values.
    """
    for name, module in reversed(list(model.named_modules())):
        init = SeededInit(seed, name)
        if isinstance(module, Seedable):
            module.reset_parameters(init)
        elif reset_parameters := getattr(module, "reset_parameters", None):
            with _global_generator, torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(int(init.generator.integers(2**63)))
                reset_parameters()
