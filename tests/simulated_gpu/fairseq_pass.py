"""Run by fairseq's Python: prices its passes, and its update with Adam, on the meta device.

It reads the settings and the batches' shapes as JSON, and prints the costs as JSON. The update is
that of fairseq as pip installs it, without apex.
"""

import json
import sys
from argparse import Namespace
from dataclasses import asdict

import torch
import torch.nn.functional as F
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.data import Dictionary
from fairseq.dataclass.configs import FairseqConfig
from fairseq.models.transformer import TransformerModel
from fairseq.optim import FP16Optimizer, build_optimizer
from fairseq.optim.adam import FairseqAdamConfig
from omegaconf import OmegaConf
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated_gpu.cost_model import Cost, price


class Pricing(TorchDispatchMode):
    def __init__(self, answer):
        """`answer` is the value of every condition: a batch has padding, and nothing overflows."""
        super().__init__()
        self.total, self._answer = Cost(), answer

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if name == "_local_scalar_dense" and args[0].is_meta:
            self.total += Cost(host_waits=1)
            return self._answer if args[0].dtype == torch.bool else 1.0
        if name == "_to_copy" and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            return args[0].clone()  # On a GPU, fairseq would leave its gradients' norms there.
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


def adam_for(model, is_half, weight_decay):
    adam = FairseqAdamConfig(_name="adam", lr=[1e-3], tpu=False, weight_decay=weight_decay)
    cfg = OmegaConf.structured(FairseqConfig(optimizer=adam))
    # fairseq 0.12.2 also steps unused copies of the encoder's weights. It is not charged for them.
    used = [parameter for parameter in model.parameters() if parameter.grad is not None]
    if not is_half:
        return build_optimizer(cfg.optimizer, used)
    torch.cuda.current_device = lambda: None  # This is the meta device's index.
    return FP16Optimizer.build_optimizer(cfg, used)


def main(model_settings, smoothing, weight_decay, clip_norm, dtype, types, shapes):
    dictionary = Dictionary()
    for number in range(types - len(dictionary)):
        dictionary.add_symbol(str(number))
    task = Namespace(source_dictionary=dictionary, target_dictionary=dictionary)
    with torch.device("meta"):
        model = TransformerModel.build_model(Namespace(**model_settings), task)
    model.to("meta", getattr(torch, dtype))
    criterion = LabelSmoothedCrossEntropyCriterion(task, False, smoothing)
    F.scaled_dot_product_attention = memory_efficient_sdpa

    def loss(rows, *lengths):
        source, target = (torch.empty(rows, n, dtype=torch.int64, device="meta") for n in lengths)
        inputs = {"src_tokens": source, "src_lengths": None, "prev_output_tokens": target}
        return criterion(model, {"net_input": inputs, "target": target, "ntokens": 1})[0]

    # The first pass makes the position embeddings and the causal mask.
    longest = max(max(shape[1:]) for batches in shapes for shape in batches)
    with Pricing(answer=True):
        loss(1, longest, longest).backward()
    optimizer = adam_for(model, dtype != "float32", weight_decay)

    def update(batches):
        with Pricing(answer=True) as passes:
            for shape in batches:
                optimizer.backward(loss(*shape))
        with Pricing(answer=False) as step:
            optimizer.multiply_grads(0.5)
            optimizer.clip_grad_norm(clip_norm)
            optimizer.step()
            optimizer.zero_grad()
        return {"passes": asdict(passes.total), "update": asdict(step.total)}

    update([[1, 2, 2]])  # This makes Adam's state.
    print(json.dumps([update(batches) for batches in shapes]))


if __name__ == "__main__":
    main(**json.load(sys.stdin))
