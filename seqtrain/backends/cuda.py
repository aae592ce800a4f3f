"""The CUDA backend, which checks each fused kernel on the GPU before it trains with it."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from seqtrain.backends.base import ProcessGroup, Step
from seqtrain.backends.cuda_graphs import CudaGraphs, check_graphs
from seqtrain.backends.eager import EagerBackend
from seqtrain.config.devices import DeviceOptions
from seqtrain.config.train import TrainConfig
from seqtrain.data.batch import Batch
from seqtrain.data.flat import flatten
from seqtrain.errors import InputError, RunError, is_out_of_memory
from seqtrain.model.embeddings import DTYPES
from seqtrain.model.transformer import Transformer
from seqtrain.ops import check
from seqtrain.ops.cuda.torch_ops import CudaOps
from seqtrain.ops.fused_kernels import FusedKernels, fault_of
from seqtrain.optim.parameters import GPU_BUFFER_BYTES, Parameters
from seqtrain.optim.precision import Precision

logger = logging.getLogger(__name__)

# These are major compute capabilities. Volta brought tensor cores for fp16, and Ampere brought
# bf16 and flash attention.
_VOLTA, _AMPERE = 7, 8
_WIDEST_FLASH_HEAD = 256


class CudaBackend(EagerBackend):
    def __init__(self, device: torch.device, group: ProcessGroup, options: DeviceOptions) -> None:
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision(options.matmul_precision)
        self._generation = generation = torch.cuda.get_device_capability(device)[0]
        fastest = "bf16" if generation >= _AMPERE else "fp16" if generation == _VOLTA else "fp32"
        super().__init__(device, group, CudaOps(options.portable_attention_dropout), fastest)
        self._uses_graphs = False

    def prepare(self, model: Transformer, precision: Precision, num_sums: int) -> Parameters:
        cfg, fused = self._cfg, FusedKernels(self.group.gather)
        if precision.name == "bf16" and self._generation < _AMPERE:
            gpu = torch.cuda.get_device_name(self.device)
            logger.warning(f"{gpu} has no tensor cores for bf16. --fp16 is several times faster")
        if cfg.speed.compile:
            self._compile(model)
        elif not cfg.speed.no_gpu_kernels:
            self.ops = self._checked_ops(model, DTYPES[precision.name], fused)
        self.ops.fused_kernels = fused
        if _wants_graphs(cfg):
            self._uses_graphs = fused.admit("graphs", partial(check_graphs, self.device))
        # After some faults, such as a bad address, CUDA refuses all further work of the process.
        if fault := fault_of(lambda: torch.ones(1, device=self.device).item()):
            raise RunError(
                f"a fused kernel has broken the GPU's context ({fault}).",
                "Add --no-gpu-kernels --no-cuda-graphs.",
            )
        params = self._parameters(model, precision, num_sums)
        if self._uses_graphs and cfg.speed.cuda_graphs:
            params.exchanges_in_backward = False
        return params

    def _checked_ops(self, model: Transformer, dtype: torch.dtype, fused: FusedKernels) -> CudaOps:
        """Enable each fused kernel that suits the model and passes its check on all workers."""
        options, device, portable = model.options, self.device, self.ops.portable_attention_dropout
        rdrop = bool(self._cfg.criterion.rdrop_alpha)
        stacks = check.sizes_of(options, len(model.vocabulary.target), rdrop=rdrop)
        ops = CudaOps(portable)
        if fused.admit("triton", partial(_check_triton, device)):
            from seqtrain.ops.cuda.triton_ops import TritonOps

            ops = TritonOps(portable, dtype)
        ops.fused_kernels = fused
        for name in check.OPERATIONS if "triton" in fused else ():
            if name != "attention":
                fused.admit(name, partial(check.check, name, ops, device, dtype, *stacks))

        def check_attention() -> None:
            check.check("attention", ops, device, dtype, *stacks)
            if options.attention_dropout:
                check.check_attention_dropout(ops, device, dtype, stacks[0])

        head_widths = [sizes.width // sizes.heads for sizes in stacks]
        has_flash = (
            self._generation >= _AMPERE
            and dtype != torch.float32
            and all(width % 8 == 0 and width <= _WIDEST_FLASH_HEAD for width in head_widths)
            and not (options.attention_dropout and portable)
        )
        if all(self.group.gather(has_flash)):
            fused.admit("attention", check_attention)
        return ops

    def _single_worker_parameters(
        self, model: Transformer, precision: Precision, num_sums: int
    ) -> Parameters:
        return Parameters(model, precision, self.device, num_sums, GPU_BUFFER_BYTES)

    def capture(self, step: Step) -> Step:
        if not self._uses_graphs:
            return step
        return cast(Step, CudaGraphs(step, compiles_shapes=self.compilations() is not None))

    def transfer(self, batches: Sequence[Batch]) -> Batch:
        (batch,) = batches
        if "attention" in self.ops.fused_kernels:
            batch = flatten(batch, few_sizes=self._uses_graphs)
        return _to_device(batch, self.device)

    def debug_report(self) -> str:
        return torch.cuda.memory_summary(self.device, abbreviated=True)


def open_device(device: torch.device) -> None:
    """Run one kernel, because torch also counts GPUs for which it has no kernels or no driver."""
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, AssertionError) as error:
        if is_out_of_memory(error):
            remedy = "See what uses it with nvidia-smi, or set CUDA_VISIBLE_DEVICES to another."
            raise RunError(f"GPU {device.index} has no free memory.", remedy) from None
        raise InputError(
            f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use GPU "
            f"{device.index}: {str(error).strip().splitlines()[0]}",
            "Builds for CUDA 13 need driver 580, and a GPU from Turing on. For an older driver "
            "or a V100, install torch's cu126 wheel, as pytorch.org shows. Or train with --cpu.",
        ) from None


def _check_triton(device: torch.device) -> None:
    from seqtrain.ops.cuda.triton_ops import check_toolchain

    check_toolchain(device)


def _wants_graphs(cfg: TrainConfig) -> bool:
    """By default, use CUDA graphs if shapes are fixed and a step needs nothing from the host."""
    if "cuda_graphs" in cfg.speed.given:
        return cfg.speed.cuda_graphs
    has_fixed_shapes = cfg.batch.pack or bool(cfg.batch.input_shapes)
    needs_host = cfg.parameters.sparse_embed_grad or cfg.distributed.fully_sharded
    return has_fixed_shapes and not (needs_host or cfg.speed.compile)


def _to_device(batch: Batch, device: torch.device) -> Batch:
    """Move a batch in one asynchronous copy from pinned memory."""
    leaves, structure = tree_flatten(batch)
    # The 1-d tensors have odd sizes. They go last, so that the others start at aligned addresses.
    indices = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    indices.sort(key=lambda i: leaves[i].dim() == 1)
    joined = torch.cat([leaves[i].flatten() for i in indices]).pin_memory()
    parts = joined.to(device, non_blocking=True).split([leaves[i].numel() for i in indices])
    for i, part in zip(indices, parts, strict=True):
        leaves[i] = part.view(leaves[i].shape)
    moved: Batch = tree_unflatten(leaves, structure)
    return moved
