import pytest
import torch

from seqtrain.config.model import ModelOptions, architecture_defaults
from seqtrain.model.transformer import Transformer
from seqtrain.train.local_init import local_init
from tests.support.decoding import word_vocabulary


@pytest.mark.parametrize("layout", ["fairseq", "marian"])
def test_each_local_head_looks_at_its_neighbour(layout):
    sizes = architecture_defaults({"arch": "transformer_small"})
    model = Transformer(ModelOptions(**sizes, sinusoid_layout=layout), word_vocabulary(), 1)
    local_init(model)
    for stack, offsets in ((model.encoder, (-1, 1, -2)), (model.decoder, (-1, -2))):
        attention, x = stack.layers[-1].self_attn, stack.embed_positions(torch.arange(40))
        queries, keys = (
            (x @ p.weight.T).view(40, 4, -1) for p in (attention.q_proj, attention.k_proj)
        )
        favourite = torch.einsum("hd,khd->hk", queries[20], keys).argmax(1)
        assert favourite[: len(offsets)].tolist() == [20 + offset for offset in offsets]
