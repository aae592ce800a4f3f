"""The GPU's baseline: the same model in plain PyTorch, with each layer and the loss compiled.

It has our dropout and no more, fused Adam, a cache for decoding, and fairseq's batches.
"""

import json
import math
import sys
import time
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqtrain.config.data import BatchOptions, DataOptions
from seqtrain.config.model import PositionLimits
from seqtrain.data.batch import Batch
from seqtrain.data.directory import DataDirectory
from seqtrain.data.sampler import BatchSampler, load_steps

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_DROPOUT, _SMOOTHING, _PAD, _POSITIONS = 0.3, 0.1, 1, 1024

KeysValues = tuple[Tensor, Tensor]


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.keys_values, self.norm = nn.Linear(width, 2 * width), nn.LayerNorm(width)

    def project(self, x: Tensor) -> KeysValues:
        keys, values = self.keys_values(x).unflatten(-1, (2, -1, 64)).permute(2, 0, 3, 1, 4)
        return keys, values

    def forward(self, x: Tensor, seen: KeysValues, mask: Tensor | None, causal: bool) -> Tensor:
        query = self.query(x).unflatten(-1, (-1, 64)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(query, *seen, mask, is_causal=causal)
        out = self.out(mixed.transpose(1, 2).flatten(2))
        return self.norm(x + F.dropout(out, _DROPOUT, self.training))


class Layer(nn.Module):
    def __init__(self, width: int, *, decodes: bool) -> None:
        super().__init__()
        self.own, self.cross = Attention(width), Attention(width) if decodes else None
        self.ffn = nn.Sequential(
            nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )
        self.norm = nn.LayerNorm(width)

    def forward(
        self, x: Tensor, mask: Tensor, memory: Any = None, past: KeysValues | None = None
    ) -> tuple[Tensor, KeysValues]:
        """`mask` [B, 1, 1, S] is the source's. In a search, x is [B * K, 1, D] and has a `past`."""
        seen = self.own.project(x)
        if past is not None:
            seen = torch.cat([past[0], seen[0]], 2), torch.cat([past[1], seen[1]], 2)
        if self.cross is None:
            x = self.own(x, seen, mask, False)
        else:
            x = self.own(x, seen, None, past is None)
            # A sentence's hypotheses share its memory.
            x = self.cross(x.view(len(mask), -1, x.shape[2]), memory, mask, False).view(x.shape)
        return self.norm(x + F.dropout(self.ffn(x), _DROPOUT, self.training)), seen


class Plain(nn.Module):
    def __init__(self, types: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(types, width)
        nn.init.normal_(self.tokens.weight, std=width**-0.5)
        self.positions = nn.Buffer(torch.randn(_POSITIONS, width))
        self.encoder: Any = nn.ModuleList(Layer(width, decodes=False) for _ in range(layers))
        self.decoder: Any = nn.ModuleList(Layer(width, decodes=True) for _ in range(layers))
        for layer in (*self.encoder, *self.decoder):
            layer.compile(dynamic=True)

    def embed(self, ids: Tensor, first: int = 0) -> Tensor:
        x = self.tokens(ids) * math.sqrt(self.tokens.embedding_dim)
        return F.dropout(x + self.positions[first : first + ids.shape[1]], _DROPOUT, self.training)

    def encode(self, source: Tensor) -> tuple[Tensor, list[KeysValues]]:
        x, mask = self.embed(source), (source != _PAD)[:, None, None]
        for layer in self.encoder:
            x, _ = layer(x, mask)
        return mask, [layer.cross.project(x) for layer in self.decoder]

    def forward(self, source: Tensor, target: Tensor, labels: Tensor) -> Tensor:
        (mask, memories), x = self.encode(source), self.embed(target)
        for layer, memory in zip(self.decoder, memories, strict=True):
            x, _ = layer(x, mask, memory)
        return _loss(x.flatten(0, 1), self.tokens.weight, labels.flatten())


@torch.compile(dynamic=True)
def _loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    logits = F.linear(hidden, weight)
    return F.cross_entropy(logits, labels, ignore_index=_PAD, label_smoothing=_SMOOTHING)


def _open(data: str, width: int, layers: int, sizes: BatchOptions) -> tuple[Plain, BatchSampler]:
    torch.backends.cuda.enable_cudnn_sdp(False)  # its plan for each shape would be unfair to it
    torch._dynamo.config.recompile_limit = 64
    directory, limits = DataDirectory(DataOptions(data=data)), PositionLimits()
    pairs, vocabulary = directory.subset("train"), directory.vocabulary
    sampler = BatchSampler(
        pairs, vocabulary, sizes, limits, seed=1, training=True, static_shapes=False
    )
    return Plain(len(vocabulary.target), width, layers).to(DEVICE), sampler


def _batches(sampler: BatchSampler, epoch: int) -> Iterator[Batch]:
    steps = load_steps(
        sampler.batches(epoch), start=0, world_size=1, ranks=range(1), update_freq=1, ahead=4
    )
    return (step.batches[0][0] for step in steps)


def _inputs(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    return batch.source.tokens, batch.target.tokens, batch.labels


def _send(ids: Tensor) -> Tensor:
    return (ids.long().pin_memory() if DEVICE == "cuda" else ids.long()).to(
        DEVICE, non_blocking=True
    )


def train(
    data: str, width: int, layers: int, fp16: bool, max_tokens: int, interval: int, updates: int
) -> None:
    model, sampler = _open(data, width, layers, BatchOptions(max_tokens=max_tokens))
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    scaler, tokens = torch.amp.GradScaler(DEVICE, init_scale=128, enabled=fp16), 0

    def batches() -> Iterator[Batch]:
        return islice((batch for epoch in count(1) for batch in _batches(sampler, epoch)), updates)

    def forward_backward(batch: Batch) -> Tensor:
        with torch.autocast(DEVICE, torch.float16 if fp16 else torch.bfloat16):
            loss: Tensor = model(*map(_send, _inputs(batch)))
        scaler.scale(loss).backward()
        return loss

    # Any new shape may compile again, which must not fall into the timed updates.
    for batch in {tuple(t.shape for t in _inputs(batch)): batch for batch in batches()}.values():
        forward_backward(batch)
    optimizer.zero_grad()
    for update, batch in enumerate(batches(), 1):
        loss = forward_backward(batch)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        tokens += int((batch.target.segments > 0).sum())
        if update % interval == 0:
            log = {"num_updates": update, "loss": loss.item(), "wpb": tokens / interval}
            print("train_inner", json.dumps(log))
            tokens = 0


def _search(model: Plain, source: Tensor, beam: int, steps: int) -> Tensor:
    (mask, memories), rows = model.encode(source), len(source)
    tokens = source.new_full((rows * beam, 1), 2)
    scores = F.pad(torch.zeros(rows, 1, device=DEVICE), (0, beam - 1), value=-math.inf)
    empty = memories[0][0][:, :, :0].repeat(beam, 1, 1, 1)
    pasts, firsts = [(empty, empty)] * len(memories), torch.arange(rows, device=DEVICE) * beam
    for step in range(steps):
        x = model.embed(tokens[:, -1:], step)
        for index, layer in enumerate(model.decoder):
            x, pasts[index] = layer(x, mask, memories[index], pasts[index])
        log_probs = F.linear(x, model.tokens.weight).float().log_softmax(-1).view(rows, beam, -1)
        scores, places = (log_probs + scores[:, :, None]).flatten(1).topk(beam)
        parents = (firsts[:, None] + places // log_probs.shape[2]).flatten()
        tokens = torch.cat([tokens[parents], places.view(-1, 1) % log_probs.shape[2]], 1)
        pasts = [(keys[parents], values[parents]) for keys, values in pasts]
    return tokens.cpu()


@torch.no_grad()
def decode(data: str, width: int, layers: int, rows: int, beam: int, steps: int) -> None:
    """Prints sentences a second. The first round compiles, and is not timed."""
    model, sampler = _open(data, width, layers, BatchOptions(batch_size=rows))
    model.half().eval()
    sources = [batch.source.tokens for batch in _batches(sampler, 1)]
    for _ in range(2):
        began = time.perf_counter()
        for source in sources:
            _search(model, _send(source), beam, steps)
    print(sum(map(len, sources)) / (time.perf_counter() - began))


if __name__ == "__main__":
    job = json.loads(sys.argv[2])
    train(**job) if sys.argv[1] == "train" else decode(**job)
