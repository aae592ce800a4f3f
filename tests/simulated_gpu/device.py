"""Tensors on the simulated device, and the rules of CUDA that their operations must keep."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.simulated_gpu.memory import MEMORY

aten = torch.ops.aten
CPU, META = torch.device("cpu"), torch.device("meta")

# Their result is a Python value, or has a shape that depends on values.
_READS = {
    *("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero"),
    *("masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_COPIES = {"_to_copy", "copy_"}

CUDA_ONLY = {}
"""Operators that the CPU lacks or runs under other rules, and what runs in their place."""


class BrokenRule(BaseException):
    """What a real GPU would refuse, or stall on. No handler of the product's may take it."""


class Launch(NamedTuple):
    """An operation on the device, with the tensors that hold its operands' numbers."""

    name: str
    function: Callable
    args: tuple
    kwargs: dict
    written: list
    read: list | None = None
    """Only a Triton kernel says."""
    in_graph: str | None = None
    """In a replay: the phase in which it was captured."""


@dataclass
class Gpu:
    index: int = 0
    capability: tuple = (9, 0)
    has_values: bool = True
    """False keeps only the shapes of floating-point tensors, which is enough for counting."""
    phase: str = "other"
    """The innermost `record_function`."""
    waits: int = 0
    forbids_waits: str | None = None
    """Where the program is, if the host must not wait there."""
    capturing: object = None
    observers: list = field(default_factory=list)
    """Each is called with every launch that runs, and its result."""

    def wait(self, cause):
        if place := "a graph's capture" if self.capturing else self.forbids_waits:
            raise BrokenRule(f"{cause} makes the host wait for the device inside {place}")
        self.waits += 1

    @contextmanager
    def without_waits(self, place):
        before, self.forbids_waits = self.forbids_waits, place
        try:
            yield
        finally:
            self.forbids_waits = before

    def launch(self, launch):
        if self.capturing:
            return self.capturing.record(launch)
        result = launch.function(*launch.args, **launch.kwargs)
        for observer in self.observers:
            observer(launch, result)
        return result


GPU = Gpu()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            held.shape,
            held.stride(),
            held.storage_offset(),
            dtype=held.dtype,
            device=torch.device("cuda", GPU.index),
        )
        self.held, self.block = held, MEMORY.block_of(held)
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.held, self.block = other.held, other.block

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnDevice({self.held})"


class Factories(TorchDispatchMode):
    """Also sees the operations that have no operand on the device yet."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if torch.is_inference_mode_enabled() and operator.has_kernel_for_dispatch_key(composite):
            with self:  # elsewhere autograd has taken these apart
                return operator._op_dk(composite, *args, **(kwargs or {}))
        return dispatch(operator, args, kwargs or {})


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found


def unwrap(value):
    if isinstance(value, OnDevice):
        return value.held
    return type(value)(map(unwrap, value)) if type(value) in (list, tuple) else value


def dispatch(operator, args, kwargs):
    name, operands = operator.overloadpacket.__name__, tensors_in(*args, *kwargs.values())
    on_device = [tensor for tensor in operands if isinstance(tensor, OnDevice)]
    target = kwargs.get("device")
    ends_on_device = bool(on_device) if target is None else target.type == "cuda"
    if not on_device and not ends_on_device:
        return operator(*args, **kwargs)
    _check(operator, name, args, kwargs, operands)

    args, kwargs = unwrap(args), {key: unwrap(value) for key, value in kwargs.items()}
    if target is not None:
        kwargs["device"] = CPU
    if operator.is_view or name == "_unsafe_view":
        with torch.inference_mode(on_device[0].is_inference()):
            return tree_map_only(torch.Tensor, OnDevice, operator(*args, **kwargs))
    if name in _COPIES and len(on_device) < max(len(operands), 1 + (not ends_on_device)):
        name = "memcpy"
    function = CUDA_ONLY.get(operator.overloadpacket, operator)
    if "empty" in name:
        function = _poisoned(operator)
    if not GPU.has_values:
        function = _shapes_only(operator, function)
    result = GPU.launch(Launch(name, function, args, kwargs, _written(operator, args, kwargs)))
    if operator._schema.is_mutable or operator.namespace == "c10d":
        wrappers = {id(tensor.held): tensor for tensor in on_device}
        return tree_map_only(torch.Tensor, lambda held: wrappers.get(id(held), held), result)
    return tree_map_only(torch.Tensor, OnDevice, result) if ends_on_device else result


def _check(operator, name, args, kwargs, operands):
    on_host = [tensor for tensor in operands if not isinstance(tensor, OnDevice)]
    if name in _COPIES:
        leaves = name == "_to_copy" and kwargs.get("device") == CPU
        if not (on_host or leaves):
            return
        if GPU.capturing:
            raise BrokenRule("a graph would copy from or to the same host memory at each replay")
        arrives = not leaves and (name == "_to_copy" or isinstance(args[0], OnDevice))
        if not (arrives and (kwargs.get("non_blocking") or args[2:] == (True,))):
            GPU.wait("a blocking copy" if arrives else "a copy to the host")
    elif name in _INDEXING and isinstance(args[0], OnDevice):
        indices = tensors_in(args[1])
        if any(index.dtype == torch.bool or not isinstance(index, OnDevice) for index in indices):
            GPU.wait("indexing by a mask or by a CPU tensor")
    elif name in _READS:
        GPU.wait(str(operator))
    elif any(tensor.dim() for tensor in on_host) and len(on_host) < len(operands):
        if "attention" not in name:  # whose random state may lie on the host
            raise BrokenRule(f"{operator} mixes a CPU tensor with tensors on the device")
    elif on_host and operator._schema.is_mutable and not isinstance(operands[0], OnDevice):
        raise BrokenRule(f"{operator} writes a result from the device into a CPU tensor")


def _written(operator, args, kwargs):
    declared = operator._schema.arguments
    given = {argument.name: value for argument, value in zip(declared, args, strict=False)} | kwargs
    return tensors_in(*(given.get(argument.name) for argument in declared if argument.is_write))


def _poisoned(operator):
    """New memory holds NaN, so that reading it before writing it shows."""

    def empty(*args, **kwargs):
        tensor = operator(*args, **kwargs)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    return empty


def _shapes_only(operator, function):
    """Integers keep their values, as the lengths of sentences decide what attention costs."""

    def run(*args, **kwargs):
        operands = tensors_in(*args, *kwargs.values())
        dtype = kwargs.get("dtype") or (operands[0].dtype if operands else torch.float32)
        if not (dtype.is_floating_point or any(tensor.is_meta for tensor in operands)):
            return function(*args, **kwargs)
        if operator is aten._local_scalar_dense.default:
            return 1.0
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to(META), (args, kwargs))
        if not operator._schema.returns:
            return None
        return operator(*args, **kwargs | ({"device": META} if "device" in kwargs else {}))

    return run


def _softmax(operator):
    def run(x, dim, half_to_float):
        return operator(x.float() if half_to_float else x, dim, False)

    return run


def _softmax_backward(operator):
    def run(grad, out, dim, input_dtype):
        return operator(grad, out, dim, grad.dtype).to(input_dtype)

    return run


def _fused_adamw(values, grads, means, squares, *rest, **options):
    for group in zip(values, grads, means, squares, strict=True):
        if len({(tensor.dtype, tensor.shape, tensor.is_contiguous()) for tensor in group}) > 1:
            raise BrokenRule("CUDA's fused Adam needs tensors of one format and layout")
    torch._fused_adamw_(values, grads, means, squares, *rest, **options)


CUDA_ONLY |= {
    aten._softmax: _softmax(aten._softmax),
    aten._log_softmax: _softmax(aten._log_softmax),
    aten._softmax_backward_data: _softmax_backward(aten._softmax_backward_data),
    aten._log_softmax_backward_data: _softmax_backward(aten._log_softmax_backward_data),
    aten._fused_adamw_: _fused_adamw,
}
