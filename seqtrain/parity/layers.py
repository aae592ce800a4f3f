"""Reads and writes the file of --probe-layers, and finds the first layer where two files differ."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from seqtrain.errors import InputError
from seqtrain.io import files
from seqtrain.metrics.metrics_file import strict

_FORMAT = 1
FILE_NAME = "layers.json"
# Softmax ignores a shift of all keys, so this bias has no effect and its gradient is rounding
# noise. Adam scales that noise up, and equal runs end with unequal values.
KEY_BIAS = "k_proj.bias"

Summaries = Mapping[str, Mapping[str, list[float]]]
"""Summaries are keyed by kind (batch, weight, output, gradient), then by name in computation order.

A summary is a tensor's sum of squares, then its sums under several fixed patterns of signs.
"""


def write_summaries(path: str, update: int, summaries: Summaries) -> None:
    content = {"format": _FORMAT, "update": update, "summaries": strict(summaries)}
    files.write_bytes(path, json.dumps(content).encode())


def read_summaries(path: Path) -> Summaries:
    content = json.loads(files.read_bytes(path))
    if content["format"] != _FORMAT:
        problem = f"this file has format {content['format']}, and seqtrain reads {_FORMAT}."
        raise InputError(problem, "Run `seqtrain check` from the newer checkout.", path)
    return {
        kind: {name: list(map(float, summary)) for name, summary in named.items()}
        for kind, named in content["summaries"].items()
    }


@dataclass(frozen=True)
class LayerGap:
    """The distance between two runs in one summarised tensor."""

    kind: str
    name: str
    distance: float

    def __str__(self) -> str:
        size = f"by {self.distance:.2g} of its norm"
        if math.isinf(self.distance):
            size = "missing or not finite in one run"
        return f"the {self.kind} of {self.name} ({size})"


def first_layer(a: Summaries, b: Summaries, tolerance: float) -> LayerGap | None:
    """Search the outputs in forward order, and then the gradients in backward order."""
    layers = [*_gaps(a, b, "output"), *_gaps(a, b, "gradient")]
    return next((layer for layer in layers if layer.distance > tolerance), None)


def explain(a: Summaries, b: Summaries, tolerance: float) -> str:
    """Name the first layer that differs, and say if the batches or the weights already differed."""
    layer = first_layer(a, b, tolerance)
    if layer is None:
        return f"no layer's output or gradient differs by more than {tolerance:g} of its norm"
    causes = []
    if any(side.distance > 1e-9 for side in _gaps(a, b, "batch")):
        causes.append("the batches differ")
    weight = max(_gaps(a, b, "weight"), key=lambda gap: gap.distance)
    if weight.distance > tolerance:
        causes.append(f"the weights differ before it starts, most of all {weight}")
    return "; ".join([*causes, f"the first layer to differ is {layer}"])


def _gaps(a: Summaries, b: Summaries, kind: str) -> list[LayerGap]:
    return [
        LayerGap(kind, name, distance(a[kind].get(name), b[kind].get(name)))
        for name in {**a[kind], **b[kind]}
        if not name.endswith(KEY_BIAS)
    ]


def distance(a: list[float] | None, b: list[float] | None) -> float:
    """Estimate the norm of two tensors' difference, divided by the larger of their norms.

    A sum under random signs has the tensor's squared norm as its variance, and is linear.
    """
    if a is None or b is None or not all(map(math.isfinite, [*a, *b])):
        return math.inf
    difference = math.dist(a[1:], b[1:]) / math.sqrt(len(a) - 1)
    return difference and difference / math.sqrt(max(a[0], b[0]))
