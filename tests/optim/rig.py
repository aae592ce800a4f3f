"""A real Trainer around a few bare tensors, whose gradients a test dictates."""

from types import SimpleNamespace

import torch
from torch import nn

from seqtrain.backends.base import SingleProcess
from seqtrain.backends.cpu import CpuBackend
from seqtrain.config.sources import parse_train_settings
from seqtrain.config.train import TrainConfig
from seqtrain.model.base import UsesOps
from seqtrain.model.embeddings import Embedding
from seqtrain.optim.master import MaskedParameter
from seqtrain.optim.parameters import Parameters
from seqtrain.train.loader import TrainBatches
from seqtrain.train.state import TrainState
from seqtrain.train.trainer import Trainer

SGD = "--optimizer sgd --lr 1"
OPTIMIZERS = {
    "adam": "--optimizer adam --lr 0.01 --weight-decay 0.1",
    "sgd": "--optimizer sgd --lr 0.1 --momentum 0.9 --weight-decay 0.1",
    "nag": "--optimizer nag --lr 0.1",
    "adagrad": "--optimizer adagrad --lr 0.1",
    "adafactor": "--optimizer adafactor --lr 0.01 --beta1 0.9",
    "muon": "--optimizer muon --lr 0.01",
}


NO_BATCHES = TrainBatches(
    [], epoch=1, step=1, steps_in_epoch=2, update_freq=1, start=0, end=1, batches_in_epoch=2
)


class TracedParameters(Parameters):
    """As a device that traces keeps them."""

    has_fused_kernels = False

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.reads_are_free = False

    def _sparse_parameter(self, name, weight, master):
        return MaskedParameter(name, weight, master)

    def _flatten(self, buffer_bytes):
        return self.trained


class BareBackend(CpuBackend):
    """Puts the parameters on any device, and leaves the model its own operations."""

    def __init__(self, device, options, traced):
        super().__init__(device, SingleProcess(), options)
        self._kind = TracedParameters if traced else Parameters

    def fastest_precision(self):
        return "fp32"

    def prepare(self, model, precision, num_sums):
        return self._kind(model, precision, self.device, num_sums)


class BareModel(UsesOps, nn.Module):
    def flops_per_token(self):
        return 0, 0


class Rig:
    """`embedding` is sparse under --sparse-embed-grad; the other `values` are dense tensors.

    With `traced`, it takes the route of a device that the host never reads.
    """

    def __init__(self, flags, *, traced=False, device="cpu", **values):
        self.settings = parse_train_settings(["data", "--disable-validation", *flags.split()])
        self.device = torch.device(device)
        self.model, self.names = BareModel(), {}
        self.model.stack = nn.ModuleDict({"layers": nn.Module()})
        for name, value in values.items():
            parameter = nn.Parameter(torch.as_tensor(value, dtype=torch.float32).clone())
            if name == "embedding":
                self.model.embedding = Embedding(*parameter.shape)
                self.model.embedding.weight = parameter
                self.model.embedding.sparse = self.settings.sparse_embed_grad
            else:
                self.model.stack.layers.register_parameter(name, parameter)
            self.names[name] = "embedding.weight" if name == "embedding" else f"stack.layers.{name}"
        backend = BareBackend(self.device, self.settings, traced)
        task = SimpleNamespace(vocabulary=None)
        plan = SimpleNamespace(config=TrainConfig.of(self.settings, "data"), settings=self.settings)
        self.trainer = Trainer(plan, backend, task, self.model, TrainState())
        self.params = self.trainer.params

    def backward(self, **gradients):
        """An embedding's gradient is a list of (id, row)."""
        objective = 0
        for name, gradient in gradients.items():
            if name == "embedding":
                ids, gradient = zip(*gradient, strict=True)
                used = self.model.embedding(torch.tensor(ids, device=self.device), None)
            else:
                used = self.model.get_parameter(self.names[name])
            gradient = torch.as_tensor(gradient, dtype=torch.float32, device=self.device)
            objective = objective + (used.float() * gradient).sum()
        self.params.backward(self.trainer.scaler.scaled(objective), is_last=True)

    def start_step(self, **gradients):
        """A step whose result the host does not read."""
        if gradients:
            self.backward(**gradients)
        self.trainer.buffer.add(self.trainer.train_step(NO_BATCHES), NO_BATCHES, wall=0)
        self.trainer.state.advance(NO_BATCHES)

    def step(self, **gradients):
        self.start_step(**gradients)
        (metrics,) = self.trainer.buffer.flush()
        self.trainer.state.confirm_step(skipped=not metrics.is_finite)
        return metrics

    def __getitem__(self, name):
        """The most exact value."""
        return self.params.gather_values()[self.names[name]]

    def in_model(self, name):
        return self.model.get_parameter(self.names[name]).detach().cpu()

    def states(self):
        return self.trainer.optimizer.state_dict()


def assert_near(ours, expected, tolerance=1e-6):
    expected = torch.as_tensor(expected, dtype=ours.dtype)
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=0)


def assert_identical(ours, expected):
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)
