"""What a GPU needs before it trains: that it runs at all, and which fast forms hold on it."""

import logging
from functools import partial
from importlib import import_module

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from seqtrain.config.train import TrainConfig
from seqtrain.data.batch import Batch
from seqtrain.errors import InputError, RunError, is_out_of_memory
from seqtrain.model.embeddings import DTYPES
from seqtrain.model.transformer import Transformer
from seqtrain.ops import check
from seqtrain.ops.cuda.torch_ops import CudaOps
from seqtrain.ops.fast_forms import FastForms, fault_of
from seqtrain.optim.precision import Precision

logger = logging.getLogger(__name__)

AMPERE = 8
"""The first generation with bf16 and flash attention."""
_WIDEST_FLASH_HEAD = 256


def open_device(device: torch.device) -> None:
    """torch counts GPUs that it has no kernels or no driver for, so run one kernel."""
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, AssertionError) as error:
        if is_out_of_memory(error):
            remedy = "See with nvidia-smi who uses it, or choose another by CUDA_VISIBLE_DEVICES."
            raise RunError(f"GPU {device.index} has no free memory.", remedy) from None
        raise InputError(
            f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use GPU "
            f"{device.index}: {str(error).strip().splitlines()[0]}",
            "Builds for CUDA 13 need driver 580, and a GPU from Turing on. For an older driver "
            "or a V100, install torch's cu126 wheel, as pytorch.org shows. Or train with --cpu.",
        ) from None


def generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


def warn_of_slow_precision(device: torch.device, precision: Precision) -> None:
    if precision.name == "bf16" and generation(device) < AMPERE:
        name = torch.cuda.get_device_name(device)
        logger.warning(f"{name} has no tensor cores for bf16. --fp16 is several times faster on it")


def checked_ops(
    model: Transformer,
    precision: Precision,
    device: torch.device,
    forms: FastForms,
    *,
    portable_attention_dropout: bool,
    rdrop: bool,
) -> CudaOps:
    """With every fast form that suits the model, and agrees with its reference on all workers."""
    options, dtype = model.options, DTYPES[precision.name]
    stacks = check.sizes_of(options, len(model.vocabulary.target), rdrop=rdrop)
    ops = CudaOps(portable_attention_dropout)
    if forms.admit("triton", partial(import_module, "seqtrain.ops.cuda.triton_ops")):
        from seqtrain.ops.cuda.triton_ops import TritonOps

        ops = TritonOps(portable_attention_dropout, dtype)
    ops.fast_forms = forms
    for name in check.OPERATIONS if "triton" in forms else ():
        if name != "attention":
            forms.admit(name, partial(check.check, name, ops, device, dtype, *stacks))

    def check_attention() -> None:
        check.check("attention", ops, device, dtype, *stacks)
        if options.attention_dropout:
            check.check_attention_dropout(ops, device, dtype, stacks[0])

    heads = [sizes.width // sizes.heads for sizes in stacks]
    has_flash = (
        generation(device) >= AMPERE
        and dtype != torch.float32
        and all(head % 8 == 0 and head <= _WIDEST_FLASH_HEAD for head in heads)
        and not (options.attention_dropout and portable_attention_dropout)
    )
    if forms.holds_everywhere(has_flash):
        forms.admit("attention", check_attention)
    return ops


def require_sound_context(device: torch.device) -> None:
    """After some faults, such as a bad address, CUDA refuses all further work of the process."""
    if fault := fault_of(lambda: torch.ones(1, device=device).item()):
        raise RunError(
            f"a fast form has broken the GPU's context ({fault}).",
            "Add --no-gpu-kernels --no-cuda-graphs.",
        )


def wants_graphs(cfg: TrainConfig) -> bool:
    """Unless the user says, wherever shapes are fixed and a step needs nothing of the host."""
    if "cuda_graphs" in cfg.explicit:
        return cfg.speed.cuda_graphs
    has_fixed_shapes = cfg.batch.pack or bool(cfg.batch.input_shapes)
    needs_host = cfg.flat["sparse_embed_grad"] or cfg.distributed.fully_sharded
    return has_fixed_shapes and not (needs_host or cfg.speed.compile)


def to_device(batch: Batch, device: torch.device) -> Batch:
    """As one copy from pinned memory, which waits for nothing."""
    leaves, structure = tree_flatten(batch)
    # Those of odd sizes come last, so that the others start at aligned addresses.
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    places.sort(key=lambda i: leaves[i].dim() == 1)
    joined = torch.cat([leaves[i].flatten() for i in places]).pin_memory()
    parts = joined.to(device, non_blocking=True).split([leaves[i].numel() for i in places])
    for i, part in zip(places, parts, strict=True):
        leaves[i] = part.view(leaves[i].shape)
    moved: Batch = tree_unflatten(leaves, structure)
    return moved
