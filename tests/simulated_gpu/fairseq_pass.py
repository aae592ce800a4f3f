"""Run by fairseq's Python: prices its forward and backward pass on the meta device.

It reads the settings and the batch's size as JSON, and prints the cost as JSON.
"""

import json
import sys
from argparse import Namespace
from dataclasses import asdict

import torch
import torch.nn.functional as F
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.data import Dictionary
from fairseq.models.transformer import TransformerModel
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated_gpu.cost_model import Cost, price


class Pricing(TorchDispatchMode):
    total, waits = Cost(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if name == "_local_scalar_dense" and args[0].is_meta:
            self.waits += 1
            return True if args[0].dtype == torch.bool else 1.0
        result = operator(*args, **kwargs)
        if not operator.is_view and any(
            getattr(each, "is_meta", False) for each in (result, *args)
        ):
            self.total += price(name, args, kwargs, result)
        return result


def memory_efficient_sdpa(query, key, value, mask=None, dropout_p=0.0, is_causal=False):
    """The meta device would take attention apart."""
    if any(stride % 8 for stride in mask.stride()[:-1]):
        mask = F.pad(mask, (0, 8 - mask.shape[-1] % 8))[..., : mask.shape[-1]]
    mask = mask.expand(*query.shape[:3], key.shape[2])
    operator = torch.ops.aten._scaled_dot_product_efficient_attention
    return operator(query, key, value, mask, True, dropout_p)[0]


def main(model_settings, smoothing, dtype, types, rows, length):
    dictionary = Dictionary()
    for number in range(types - len(dictionary)):
        dictionary.add_symbol(str(number))
    task = Namespace(source_dictionary=dictionary, target_dictionary=dictionary)
    with torch.device("meta"):
        model = TransformerModel.build_model(Namespace(**model_settings), task)
        tokens, lengths = torch.empty(rows, length).long(), torch.empty(rows).long()
    model.to("meta", getattr(torch, dtype))
    criterion = LabelSmoothedCrossEntropyCriterion(task, False, smoothing)
    inputs = {"src_tokens": tokens, "src_lengths": lengths, "prev_output_tokens": tokens}
    F.scaled_dot_product_attention = memory_efficient_sdpa
    for _ in range(2):  # the first pass makes the position embeddings and the causal mask
        model.zero_grad()
        with Pricing() as pricing:
            criterion(model, {"net_input": inputs, "target": tokens, "ntokens": 1})[0].backward()
    print(json.dumps({"cost": asdict(pricing.total), "waits": pricing.waits}))


if __name__ == "__main__":
    main(**json.load(sys.stdin))
