"""The cross-entropy, with label smoothing and R-Drop where the options ask for them."""

import torch
from torch import Tensor

from seqtrain.data.batch import Batch
from seqtrain.model.transformer import Transformer
from seqtrain.ops.dropout import scramble
from seqtrain.ops.loss import linear_cross_entropy
from seqtrain.train.criterions import Criterion


class CrossEntropy(Criterion):
    def __call__(
        self, model: Transformer, batch: Batch, key: Tensor | None, loss_scale: Tensor | float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        hidden = model(batch, key).flatten(0, 1)  # [B * T, D]
        if self.options.rdrop_alpha and key is not None:
            hidden = torch.stack([hidden, model(batch, scramble(key + 1)).flatten(0, 1)])
        losses = linear_cross_entropy(
            hidden,
            model.output_weight,
            batch.labels.flatten().to(model.ops.index_dtype),
            (batch.target.segments > 0).flatten().float(),
            model.ops,
            smoothing=self.options.smoothing,
            rdrop_alpha=self.options.rdrop_alpha,
            loss_scale=loss_scale,
        )
        return losses.objective, {"loss": losses.loss, "nll_loss": losses.nll}
