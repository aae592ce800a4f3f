"""The attention weights that alignments are made of."""

from concurrent.futures import ThreadPoolExecutor

import torch

from seqtrain.decode.alignment import source_attention
from tests.model.pairs import one_by_one, trainable_model


@torch.no_grad()
def test_another_thread_may_use_the_model_meanwhile():
    model = trainable_model()
    ours, other = one_by_one([([5, 9, 7, 2], [6, 11, 4, 8, 2]), ([8, 2], [7, 5, 2])])
    arguments = model.decoder, ours.target, model.encoder(ours.source), ours.source, None
    alone = source_attention(*arguments)
    assert alone.shape == (1, 5, 4)
    torch.testing.assert_close(alone.sum(-1), torch.ones(1, 5))

    def interrupt(*_):
        hook.remove()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(model, other).result()

    hook = model.decoder.layers[0].register_forward_pre_hook(interrupt)
    assert torch.equal(source_attention(*arguments), alone)
