"""Patches that plant the faults which ports and rewrites tend to introduce.

None of them changes a setting, so only the computation can reveal it.
"""

import copy
from unittest.mock import patch

import torch.distributed as dist

from seqtrain.backends.data_parallel import DataParallel
from seqtrain.config.optim import CriterionOptions
from seqtrain.ops.mask import AttentionMask
from seqtrain.optim.optimizers import Optimizer
from seqtrain.optim.parameters import Parameters
from seqtrain.optim.schedules import Scheduler
from seqtrain.train.loader import TrainLoader
from seqtrain.train.metrics import SumLayout


def schedule_off_by_one():
    rate = Scheduler.learning_rate
    return patch.object(Scheduler, "learning_rate", lambda self, n, *rest: rate(self, n + 1, *rest))


def more_smoothing():
    return patch.object(CriterionOptions, "smoothing", property(lambda o: o.label_smoothing + 0.01))


def leaking_mask():
    causal = AttentionMask.causal

    def leaking(side):
        mask = causal(side)
        mask.first = (mask.first - 1).clamp(min=0)
        return mask

    return patch.object(AttentionMask, "causal", staticmethod(leaking))


def mean_of_means():
    """Each worker divides by its own token count. It takes one batch an update."""
    backward = DataParallel.backward

    def averaged(self, loss, *, is_last):
        own = self.sums[SumLayout.TOKENS].clamp(min=1)
        total = own.clone()
        dist.all_reduce(total)
        backward(self, loss * total / (own * dist.get_world_size()), is_last=is_last)

    return patch.object(DataParallel, "backward", averaged)


def dropped_last_batch():
    class Short:
        def __init__(self, plan):
            self._plan = plan

        def __len__(self):
            return len(self._plan) - 1

        def __getattr__(self, name):
            return getattr(self._plan, name)

    plan = TrainLoader._epoch

    def short_plan(self, epoch):
        sampler, batches = plan(self, epoch)
        return sampler, Short(batches)

    return patch.object(TrainLoader, "_epoch", short_plan)


def untied_embeddings():
    """A move to a device can leave two embedding matrices with the same initial values."""
    init = Parameters.__init__

    def untied(self, model, *rest, **named):
        decoder = model.decoder
        decoder.embed_tokens = decoder.output_projection = copy.deepcopy(decoder.embed_tokens)
        init(self, model, *rest, **named)

    return patch.object(Parameters, "__init__", untied)


def forgetful_adam():
    return patch.object(Optimizer, "load_state_dict", lambda *_, **__: None)
