"""Triton's kernels on the simulated device: they run in its interpreter."""

import ast
import inspect
import textwrap
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only
from triton.runtime import interpreter

from seqtrain.ops.cuda import kernels
from tests.simulated_gpu.device import GPU, BrokenRule, Launch, OnDevice, tensors_in, unwrap

REAL_TILE = kernels.TILE
_interpret = interpreter.InterpretedFunction.run


def install():
    interpreter.InterpretedFunction.run = _launch
    kernels.TILE = 8 * REAL_TILE  # the interpreter pays for each program, and little for its size
    # Much of the interpreter's time goes into patching Triton anew for every call, and into
    # looking for the overflows that a hash wants.
    for language in (tl, tl.core):
        interpreter._patch_lang(SimpleNamespace(__globals__={"language": language}))
    interpreter._patch_lang = lambda function: SimpleNamespace(restore=lambda: None)
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )


@cache
def accesses(function):
    """The names in the addresses of a kernel's loads, and in those of its stores."""
    names = {"load": set(), "store": set()}
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
        for kind, address in _addresses(node, function) if isinstance(node, ast.Call) else ():
            names[kind] |= {n.id for n in ast.walk(address) if isinstance(n, ast.Name)}
    return names["load"], names["store"]


def _addresses(call, caller):
    if isinstance(call.func, ast.Attribute):
        is_atomic = call.func.attr.startswith("atomic_")
        yield from (
            (k, call.args[0]) for k in ("load", "store") if is_atomic or k == call.func.attr
        )
    elif helper := getattr(caller.__globals__.get(call.func.id), "fn", None):
        passed = dict(zip(inspect.signature(helper).parameters, call.args, strict=False))
        for kind, names in zip(("load", "store"), accesses(helper), strict=True):
            yield from ((kind, passed[name]) for name in names & passed.keys())


def _launch(kernel, *args, grid, warmup, num_warps=4, **kwargs):
    given = inspect.signature(kernel.fn).bind(*args, **kwargs).arguments
    loaded, stored = accesses(kernel.fn)
    for name, value in given.items():
        if not all(isinstance(tensor, OnDevice) for tensor in tensors_in(value)):
            raise BrokenRule(f"{kernel.fn.__name__} is given a CPU tensor as {name}")
        if tensors_in(value) and name not in loaded | stored:
            raise BrokenRule(f"what {kernel.fn.__name__} does with {name} cannot be counted")
    held = {name: unwrap(value) for name, value in given.items()}
    read, written = (_each_once(held.get(name) for name in names) for names in (loaded, stored))

    def run(num_warps, **arguments):
        if GPU.has_values:
            _run_in_fp32(kernel, grid, arguments, written)

    run.kernel = kernel
    with _disable_current_modes(), torch.no_grad():
        GPU.launch(
            Launch(kernel.fn.__name__, run, (), held | {"num_warps": num_warps}, written, read)
        )


def _each_once(values):
    """Self-attention is given one tensor under two names."""
    distinct = {id(value): value for value in values}
    return tensors_in(*distinct.values())


def _run_in_fp32(kernel, grid, arguments, written):
    """The interpreter gets bf16 wrong, so such tensors go through it as fp32."""
    wide = {id(t): t.float() for t in tensors_in(*arguments.values()) if t.dtype == torch.bfloat16}
    arguments = tree_map_only(torch.Tensor, lambda t: wide.get(id(t), t), arguments)
    with np.errstate(all="ignore"):  # in the lanes that a mask turns off
        _interpret(kernel, grid=grid, warmup=False, **arguments)
    for tensor in written:
        if id(tensor) in wide:
            tensor.copy_(wide[id(tensor)])
