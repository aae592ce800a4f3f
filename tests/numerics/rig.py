"""The real Updater around a few bare tensors, whose gradients a test dictates."""

import torch
from torch import nn

from seqtrain.config.resolve import parse_train_settings
from seqtrain.model.embeddings import Embedding
from seqtrain.ops.dropout import step_key
from seqtrain.optim.precision import Precision
from seqtrain.optim.slots import MaskedSlot
from seqtrain.optim.updater import Updater
from seqtrain.optim.weights import Weights

SGD = "--optimizer sgd --lr 1"
OPTIMIZERS = {
    "adam": "--optimizer adam --lr 0.01 --weight-decay 0.1",
    "sgd": "--optimizer sgd --lr 0.1 --momentum 0.9 --weight-decay 0.1",
    "nag": "--optimizer nag --lr 0.1",
    "adagrad": "--optimizer adagrad --lr 0.1",
    "adafactor": "--optimizer adafactor --lr 0.01 --beta1 0.9",
    "muon": "--optimizer muon --lr 0.01",
}


class MaskedWeights(Weights):
    """Sparse tables as a traced device keeps them."""

    def _sparse_slot(self, name, parameter, master):
        return MaskedSlot(name, parameter, master)


class Rig:
    """`table` is sparse under --sparse-embed-grad; the other `values` are dense tensors.

    With `traced`, it takes the route of a device that the host never reads.
    """

    def __init__(self, flags, *, traced=False, device="cpu", **values):
        self.settings = parse_train_settings(["data", *flags.split()])
        self.device = torch.device(device)
        self.model, self.names = nn.Module(), {}
        self.model.stack = nn.ModuleDict({"layers": nn.Module()})
        for name, value in values.items():
            parameter = nn.Parameter(torch.as_tensor(value, dtype=torch.float32).clone())
            if name == "table":
                self.model.table = Embedding(*parameter.shape)
                self.model.table.weight = parameter
                self.model.table.sparse = self.settings.sparse_embed_grad
            else:
                self.model.stack.layers.register_parameter(name, parameter)
            self.names[name] = "table.weight" if name == "table" else f"stack.layers.{name}"
        precision = Precision.chosen(self.settings, "fp32")
        self.weights = (MaskedWeights if traced else Weights)(self.model, precision, self.device)
        self.updater = Updater(self.settings, self.weights, 1, traced)
        self._skips = 0

    def backward(self, **gradients):
        """A table's gradient is a list of (id, row)."""
        objective = 0
        for name, gradient in gradients.items():
            if name == "table":
                ids, gradient = zip(*gradient, strict=True)
                used = self.model.table(torch.tensor(ids, device=self.device), None)
            else:
                used = self.model.get_parameter(self.names[name])
            gradient = torch.as_tensor(gradient, dtype=torch.float32, device=self.device)
            objective = objective + (used.float() * gradient).sum()
        self.weights.backward(objective * self.updater.scale, True)

    def step(self, **gradients):
        if gradients:
            self.backward(**gradients)
        key = step_key(1, self.updater.attempts).to(self.device)
        outcome = self.updater.read(self.updater.step(self.settings.lr, self._skips, key))
        self._skips += not outcome.finite
        return outcome

    def __getitem__(self, name):
        """The most exact value."""
        return self.weights.gather_values()[self.names[name]]

    def in_model(self, name):
        return self.model.get_parameter(self.names[name]).detach().cpu()

    def states(self):
        return self.weights.gather_states(self.updater.states)


def assert_near(ours, expected, tolerance=1e-6):
    expected = torch.as_tensor(expected, dtype=ours.dtype)
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=0)


def assert_identical(ours, expected):
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)
