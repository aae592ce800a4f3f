"""The Triton kernels compile for the GPUs that users have, as training would launch them."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from seqtrain.model.layers import Linear
from seqtrain.ops import check
from seqtrain.ops.cuda.torch_ops import SENTENCES
from seqtrain.ops.cuda.triton_ops import TritonOps, check_toolchain
from seqtrain.ops.fused_kernels import FusedKernels
from seqtrain.optim.fused import Formula, FusedUpdate
from seqtrain.optim.master import StepInputs
from seqtrain.optim.parameters import Parameters
from seqtrain.optim.precision import Precision

CPU = torch.device("cpu")
NAMES = list(check.OPERATIONS)
BIG = check.Sizes(1024, 4096, 16, pre_norm=False, types=32768, rdrop=False, attention_dropout=True)
SMALL = check.Sizes(128, 256, 4, pre_norm=True, types=8256, rdrop=True)
IWSLT = check.Sizes(512, 1024, 4, pre_norm=False, types=8, rdrop=False, attention_dropout=True)
WIDEST = check.Sizes(4096, 8, 32, pre_norm=True, types=8, rdrop=False)


@pytest.fixture
def compile_for(monkeypatch):
    """From then on, a launch only compiles. The result collects what was compiled."""

    def begin(capability):
        compiled, run = {}, JITFunction.run
        driver = SimpleNamespace(
            get_current_device=lambda: capability,  # Triton keeps its kernels by device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )

        def only_compile(kernel, *args, grid, warmup, **kwargs):
            binary = run(kernel, *args, grid=grid, warmup=True, **kwargs)
            compiled[binary.hash] = binary

        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(JITFunction, "run", only_compile)
        return compiled

    return begin


def launch_operations(dtype, sizes, names=NAMES, capability=90):
    """The tensors lie on the meta device, and nothing is computed."""
    ops = TritonOps(dtype, has_tensor_cores=capability >= 80 and dtype != torch.float32)
    ops.fused_kernels = FusedKernels()
    ops.fused_kernels.outcomes |= dict.fromkeys(NAMES, True)
    ops.fused_kernels.chosen["attention"] = SENTENCES
    for name in names:
        check.OPERATIONS[name](ops, check.Inputs(torch.device("meta"), dtype, True), sizes)


def launch_update(precision, formula, factor):
    params = Parameters(Linear(8, 8), precision, CPU, num_sums=0)
    (buffer,), one = params.buffers, torch.ones(())
    state = dict.fromkeys(range(2 if formula == "adam" else 1), buffer.grad)
    inputs = StepInputs(one, one, one.bool() if precision.scales_loss else None)
    update = FusedUpdate(buffer, params, Formula(formula), decay=0.0)
    update.step(state, inputs, one, torch.ones(1).int(), factor)


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "precision"), [(75, "fp16"), (80, "bf16"), (90, "bf16")])
def test_no_kernel_spills_or_adds_atomically(compile_for, tmp_path, capability, precision):
    compiled, dtype = compile_for(capability), Precision(precision).dtype
    check_toolchain(torch.device("meta"))
    launch_operations(dtype, BIG, capability=capability)
    launch_operations(dtype, SMALL, ["norm", "loss", "attention"], capability)
    launch_operations(torch.float32, BIG, ["attention", "gradients"])
    if capability >= 80:
        launch_operations(dtype, IWSLT, ["attention"])
    launch_operations(torch.float32, WIDEST, ["norm"])
    for formula in ("adam", "sgd", "nag", "adagrad"):
        launch_update(Precision(precision), formula, torch.ones(()))
    launch_update(Precision(precision, keeps_masters=False), "adam", torch.ones(2))

    assert len({binary.name for binary in compiled.values()}) == 11
    for binary in compiled.values():
        # Atomic additions would make a run's bits vary.
        assert not re.search(r"\b(atom|red)\.global", binary.asm["ptx"]), binary.name
        (tmp_path / "kernel.cubin").write_bytes(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert re.findall(r"(?:STACK|LOCAL):(\d+)", usage) == ["0", "0"], (binary.name, usage)


@pytest.mark.slow
def test_the_loss_of_an_odd_vocabulary_loads_sixteen_bytes_at_a_time(compile_for):
    compiled = compile_for(90)
    launch_operations(torch.float16, BIG._replace(types=58_101), ["loss"])
    (ptx,) = (binary.asm["ptx"] for binary in compiled.values())
    assert "ld.global.v4.b32" in ptx and "ld.global.b16" not in ptx


@pytest.mark.slow
def test_no_number_of_rows_compiles_anything(compile_for, monkeypatch):
    compiled = compile_for(90)
    launch_operations(torch.bfloat16, BIG)
    before = set(compiled)
    for rows in (1, 16, 201):
        monkeypatch.setattr(check, "_ROWS", rows)
        launch_operations(torch.bfloat16, BIG, ["linear", "dropout", "norm", "loss"])
        monkeypatch.setattr(check, "_SOURCE_LENGTHS", (rows,))
        monkeypatch.setattr(check, "_TARGET_LENGTHS", (rows,))
        launch_operations(torch.bfloat16, BIG, ["attention"])
    assert set(compiled) == before
