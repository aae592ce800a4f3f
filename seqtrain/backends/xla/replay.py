"""Trace a step once for each shape, and from then on run its compiled graph.

The graph's inputs are the step's arguments, its state (the tensors that it can reach through its
object), and scalar constants. Its outputs are the state that it changed, and its result. A replay
donates the old buffers of that state and points the tensors at the outputs, so the rest of the
program sees a change in place.

torch.compile runs its graphs by the same calls, but cannot trace the hooks of our backward pass.
"""

import gc
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import zip_longest
from types import FunctionType, ModuleType
from typing import Any
from weakref import ref

import torch
import torch_xla.core.xla_builder as builder
import torch_xla.core.xla_op_registry as registry
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch_xla import _XLAC

from seqtrain.backends.xla import runtime
from seqtrain.ops.xla import NarrowComparisons

logger = logging.getLogger(__name__)

# These are private to torch_xla, so another version may lack any of them.
_NEEDED_CALLS = (
    "_check_tensor_need_materialization",
    "_clear_pending_irs",
    "_get_graph_hash",
    "_get_tensors_handle",
    "_get_tensors_xla_device_data_node",
    "_run_cached_graph",
    "_set_buffer_donation",
    "_xla_get_tensor_id",
    "_xla_set_enable_alias_with_buffer_donor_config",
    "_xla_sync_multi",
    "_xla_warm_up_cache",
)

KeepLayout = Callable[[Tensor, Tensor | None], None]
"""Gives an output the sharding of the input that it replaces, if it replaces one."""

_depending_on = registry.register(
    "depending_on", lambda first, *_: builder.Op.scalar(first.builder(), 0, builder.Type.PRED)
)


class _Graph:
    """A compiled graph. Weak references tell it when `load_state_dict` has replaced its state."""

    def __init__(
        self,
        digest: bytes,
        inputs: Sequence[Tensor | int],
        constants: list[Tensor],
        changed: Sequence[Sequence[Tensor]],
    ) -> None:
        """An int in `inputs` is an argument's index. `changed` lists each output's tensors."""
        self._digest, self._constants, self._result = digest, constants, len(changed)
        self.lost: list[ref[Tensor]] = []
        """References to the state tensors that no longer exist."""
        lose = self.lost.append
        self._state = [ref(item, lose) for item in inputs if not isinstance(item, int)]
        self._arguments = [(i, item) for i, item in enumerate(inputs) if isinstance(item, int)]
        self._changed = [(ref(t, lose), i) for i, aliases in enumerate(changed) for t in aliases]

    def replay(self, arguments: Sequence[Tensor]) -> Tensor | None:
        inputs: list[Any] = [tensor() for tensor in self._state]
        if any(_XLAC._check_tensor_need_materialization(inputs)):
            runtime.mark_step()  # Something outside the step has changed the state.
        # This also waits until the last graph has been launched, and lets other threads run.
        _XLAC._xla_sync_multi([*arguments, *inputs[:1]], [], wait=False, sync_xla_data=False)
        for index, number in self._arguments:
            inputs.insert(index, arguments[number])
        return self.run(inputs)

    def run(self, inputs: list[Tensor]) -> Tensor | None:
        outputs: list[Tensor] = _XLAC._run_cached_graph(self._digest, inputs)
        for tensor, index in self._changed:
            tensor().data = outputs[index]  # type: ignore[union-attr]
        return outputs[self._result] if len(outputs) > self._result else None


class Replay:
    """Wraps a step of the kind that `Backend.capture` describes."""

    def __init__(
        self,
        step: Callable[..., Tensor | None],
        device: torch.device,
        keep_layout: KeepLayout = lambda output, replaced: None,
    ) -> None:
        self._step, self._device, self._keep_layout = step, device, keep_layout
        self._graphs: dict[Hashable, _Graph] = {}
        self._replays = True
        if missing := [name for name in _NEEDED_CALLS if not hasattr(_XLAC, name)]:
            self._disable_replay(f"this torch_xla lacks {', '.join(missing)}")

    def __call__(self, *arguments: Any) -> Tensor | None:
        if not self._replays:
            return self._step(*arguments)
        tensors = [leaf for leaf in tree_leaves(arguments) if leaf is not None]
        shapes = tuple(tensor.shape for tensor in tensors)
        if (graph := self._graphs.get(shapes)) and not graph.lost:
            return graph.replay(tensors)
        return self._trace(arguments, tensors, shapes)

    def _trace(self, arguments: Any, tensors: list[Tensor], shapes: Hashable) -> Tensor | None:
        """Trace the step, compile it, and run it for the first time."""
        state = _reachable_tensors(self._step, self._device)
        _separate_buffers([*tensors, *state])
        buffers = {id(tensor): _buffer(tensor) for tensor in state}
        # A buffer is identified by its address. Keep it alive, or a constant could reuse that.
        _, in_use = _XLAC._get_tensors_xla_device_data_node(state)
        holders: dict[int, Tensor | int] = {buffers[id(tensor)]: tensor for tensor in state}
        holders |= {_buffer(tensor): number for number, tensor in enumerate(tensors)}

        fallbacks = runtime.fallbacks()
        torch.clear_autocast_cache()  # A cached cast would become an input that never changes.
        with NarrowComparisons():
            result = self._step(*arguments)
        torch.clear_autocast_cache()
        if runtime.fallbacks() != fallbacks:
            self._disable_replay("the step reads from the device, or has an operation XLA lacks")
            return result

        # A tensor that the step stored on its object is changed state too: replays overwrite it.
        changed = _by_identity(
            tensor
            for tensor in _reachable_tensors(self._step, self._device)
            if id(tensor) not in buffers
            or _is_pending(tensor)
            or _buffer(tensor) != buffers[id(tensor)]
        )
        results = [] if result is None else [_copy(result)]
        anchor, inputs = _ordered_inputs([*(_output(first) for first, *_ in changed), *results])
        by_buffer = {_buffer(tensor): tensor for tensor in inputs}
        constants = [tensor for buffer, tensor in by_buffer.items() if buffer not in holders]
        if any(tensor.dim() for tensor in constants):
            self._disable_replay("the step uses a tensor that is neither an argument nor its state")
            return result

        del in_use
        # XLA assigns donated buffers of one size to the outputs in order, and copies any tensor
        # that gets another's buffer. So the outputs take the order of the inputs they replace.
        order = {buffer: index for index, buffer in enumerate(by_buffer)}
        changed.sort(key=lambda aliases: order.get(buffers.get(id(aliases[0]), 0), len(order)))
        outputs = [anchor, *(_output(first) for first, *_ in changed), *results]
        replaced = [None, *(by_buffer.get(buffers.get(id(first), 0)) for first, *_ in changed)]
        for output, old in zip_longest(outputs, replaced):
            self._keep_layout(output, old)
        digest = runtime.compile_graph(outputs, [old for old in replaced if old is not None])
        sources = [holders.get(buffer, tensor) for buffer, tensor in by_buffer.items()]
        graph = self._graphs[shapes] = _Graph(digest, sources, constants, [[], *changed])
        runtime.drop_trace(self._device)
        return graph.run(inputs)

    def _disable_replay(self, reason: str) -> None:
        self._replays = False
        logger.warning("a step is traced at every call, which keeps a TPU waiting: %s", reason)


def _reachable_tensors(root: object, device: torch.device) -> list[Tensor]:
    """Find tensors through attributes, containers and closures, but not classes and modules."""
    found, seen, waiting = [], set(), [root]
    while waiting:
        item = waiting.pop()
        if id(item) in seen or issubclass(type(item), type | ModuleType):
            continue
        seen.add(id(item))
        if type(item) is FunctionType:
            waiting += item.__closure__ or ()
        elif not issubclass(type(item), Tensor):
            waiting += filter(gc.is_tracked, gc.get_referents(item))
        elif isinstance(item, Tensor) and item.device == device:
            found.append(item)
    return found


def _by_identity(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Group the tensors that are one tensor to XLA, as a weight and its `detach()` are."""
    groups = defaultdict(list)
    for tensor in tensors:
        groups[_XLAC._xla_get_tensor_id(tensor)].append(tensor)
    return list(groups.values())


def _separate_buffers(tensors: list[Tensor]) -> None:
    """Give each tensor its own buffer. XLA lets a copy share one, and would see a single input."""
    groups, taken = _by_identity(tensors), set()
    runtime.mark_step()
    runtime.wait_for_device()
    for aliases in groups:
        if (buffer := _buffer(aliases[0])) in taken:
            copy = _copy(aliases[0])
            for tensor in aliases:
                tensor.data = copy
        taken.add(buffer)
    runtime.mark_step()
    runtime.wait_for_device()


def _ordered_inputs(outputs: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return a constant that uses all inputs, and their order if it is the graph's first output.

    A graph takes its inputs in the order of first use, which depends on the order of its outputs.
    """
    anchor = _depending_on(*_XLAC._get_tensors_xla_device_data_node(outputs)[1])
    return anchor, _XLAC._get_tensors_xla_device_data_node([anchor])[1]


def _output(tensor: Tensor) -> Tensor:
    return tensor if _is_pending(tensor) else _copy(tensor)


def _copy(tensor: Tensor) -> Tensor:
    """Copy by an operation, whose result can be a graph's output. A clone's cannot."""
    return torch.maximum(tensor.detach(), tensor.detach())


def _is_pending(tensor: Tensor) -> bool:
    return bool(_XLAC._check_tensor_need_materialization([tensor])[0])


def _buffer(tensor: Tensor) -> int:
    return int(_XLAC._get_tensors_handle([tensor])[0])
