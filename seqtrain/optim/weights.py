"""A model in training on one worker. Backends subclass this to sum over workers or to shard."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from seqtrain.model.embeddings import Embedding
from seqtrain.model.transformer import Transformer
from seqtrain.optim.precision import Precision
from seqtrain.optim.slots import Slot, SparseSlot, State

# The sums in `Weights.totals`.
LOSS, NLL, TOKENS, SENTENCES, TARGET_SLOTS, SOURCE_TOKENS = range(6)
TOTALS = 6


class Weights:
    """An update is `backward` for each batch, `reduce`, a step, `publish` and `clear`."""

    def __init__(self, model: Transformer, precision: Precision, device: torch.device) -> None:
        self.model, self.precision, self.device = model, precision, device
        self.frozen = {
            name: parameter.detach().clone()
            for name, parameter in model.named_parameters()
            if not parameter.requires_grad
        }
        """On the CPU in fp32, so that saving never rounds them."""
        self.slots = self._place()
        """Every trained parameter, a tied one once, in the model's order."""
        self.totals = torch.zeros(TOTALS, device=device)
        """This update's losses and counts, which are summed along with its gradients."""

    @property
    def stepped(self) -> list[Slot]:
        """The slots whose optimiser state this worker keeps."""
        return self.slots

    def _place(self) -> list[Slot]:
        """Move the model to the device and into its format, and wire its gradients to the slots."""
        self.model.to(self.device)
        slots = []
        for name, parameter in list(self.model.named_parameters()):
            owner_name, _, attribute = name.rpartition(".")
            owner = self.model.get_submodule(owner_name)
            table = owner if isinstance(owner, Embedding) else None
            exact = parameter.detach()
            dtype = (table and table.fixed_dtype) or self.precision.dtype
            if dtype != exact.dtype:
                parameter = torch.nn.Parameter(exact.to(dtype), parameter.requires_grad)
                setattr(owner, attribute, parameter)
            if not parameter.requires_grad:
                continue
            # The n-gram table's small updates would vanish in fp16, so it always has a master.
            has_master = self.precision.keeps_masters or (table and table.fixed_dtype)
            master = exact if has_master or dtype == exact.dtype else None
            if table and table.sparse:
                slot = self._sparse_slot(name, parameter, master)
            else:
                slot = Slot(name, parameter, master, is_table=table is not None)
            if table:
                table.sink = slot.add_rows
            parameter.register_post_accumulate_grad_hook(partial(self._take_gradient, slot))
            slots.append(slot)
        return slots

    def _sparse_slot(self, name: str, parameter: Tensor, master: Tensor | None) -> Slot:
        return SparseSlot(name, parameter, master)

    def _take_gradient(self, slot: Slot, parameter: Tensor) -> None:
        """Runs during the backward pass, as soon as autograd has finished a parameter."""
        if parameter.grad is not None:
            slot.grad.add_(parameter.grad)
            parameter.grad = None

    def backward(self, objective: Tensor, last: bool) -> None:
        """Add a batch's gradient. Only when it is the update's `last` may an exchange begin."""
        objective.backward()

    def can_start_over(self) -> bool:
        """Whether this worker may `clear` and redo the update's batches without the others."""
        return True

    def reduce(self) -> None:
        """Sum gradients and totals over the workers. Afterwards all hold the same."""
        for slot in self.slots:
            if isinstance(slot, SparseSlot):
                slot.coalesce()

    def norms(self, tensors: Sequence[Tensor], order: int) -> Tensor:
        """[len(tensors)]: the L1 or L2 norms of the whole tensors that these are the shards of."""
        return torch.stack(torch._foreach_norm(list(tensors), order))

    def bitcast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """The same bits, read as another type of their width."""
        return tensor.view(dtype)

    def publish(self) -> None:
        for slot in self.slots:
            slot.publish()

    def clear(self) -> None:
        self.totals.zero_()
        for slot in self.slots:
            slot.parameter.grad = None
            slot.clear()

    def place_state(self, slot: Slot, whole: Tensor) -> Tensor:
        """This worker's part of a whole tensor of optimiser state, on the device."""
        return whole.to(self.device, torch.float32, copy=True)

    def gather_states(self, states: Mapping[str, State]) -> dict[str, State]:
        """Whole CPU copies of all workers' `states`. All call this; only the leader's counts."""
        return {
            name: {key: cpu_copy(tensor) for key, tensor in state.items()}
            for name, state in states.items()
        }

    def gather_values(self) -> dict[str, Tensor]:
        """Every parameter's most exact value, in the same way."""
        states = self.gather_states({slot.name: {"value": slot.value} for slot in self.stepped})
        return {**self.frozen, **{name: state["value"] for name, state in states.items()}}

    @contextmanager
    def whole_model(self) -> Iterator[Transformer]:
        """The model for validation and decoding, which each worker may then run on its own."""
        yield self.model


def cpu_copy(tensor: Tensor) -> Tensor:
    copy = tensor.detach().cpu().float()
    return copy.clone() if tensor.is_cpu and tensor.dtype == torch.float32 else copy
