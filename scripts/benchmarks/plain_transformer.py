"""The GPU's baseline: torch.nn.Transformer under bf16 autocast, on batches without any padding."""

import json
import math
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LENGTH = 32


class Plain(nn.Module):
    def __init__(self, types: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(types, width), nn.Embedding(LENGTH, width)
        nn.init.normal_(self.tokens.weight, std=width**-0.5)
        self.core = nn.Transformer(width, width // 64, layers, layers, 4 * width, batch_first=True)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        scale = math.sqrt(self.tokens.embedding_dim)
        embedded = (self.tokens(ids) * scale + self.positions.weight for ids in (source, target))
        causal = nn.Transformer.generate_square_subsequent_mask(LENGTH, source.device)
        hidden = self.core(*embedded, tgt_mask=causal, tgt_is_causal=True)
        return F.linear(hidden, self.tokens.weight)


def main(types: int, width: int, layers: int, tokens: int, interval: int, updates: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Plain(types, width, layers).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    for update in range(1, updates + 1):
        source, target, labels = torch.randint(types, (3, tokens // LENGTH, LENGTH), device=device)
        with torch.autocast(device, torch.bfloat16):
            logits = model(source, target).flatten(0, 1)
            loss = F.cross_entropy(logits, labels.flatten(), label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if update % interval == 0:
            log = {"num_updates": update, "loss": loss.item(), "wpb": labels.numel()}
            print("train_inner", json.dumps(log))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
