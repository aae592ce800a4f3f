"""Enables the fused kernels that agree with their reference implementations on every worker."""

import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

# The largest error that is allowed, relative to a result's largest element.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}


class FusedKernels:
    def __init__(self, gather: Callable[[Any], list[Any]] = lambda value: [value]) -> None:
        """`gather` is `ProcessGroup.gather`."""
        self._gather = gather
        self.outcomes: dict[str, bool] = {}
        """For each kernel that was checked, whether it passed."""
        self.faults: dict[str, str] = {}
        self.variants: dict[str, list[str]] = {}
        """For each operation that has several kernels, those that passed."""
        self.chosen: dict[str, str] = {}
        """The variant that runs."""

    def __contains__(self, name: str) -> bool:
        return self.outcomes.get(name, False)

    def admit(self, name: str, check: Callable[[], object]) -> bool:
        """Enable a kernel unless `check` raises on some worker. All must call this together."""
        if name not in self.outcomes:
            self.outcomes[name] = True
            kernel, instead = f"fused kernel for {name}", "the slower reference implementation runs"
            self.outcomes[name] = self._passes(name, check, kernel, instead)
        return name in self

    def admit_variants(
        self, name: str, variants: Sequence[str], check: Callable[[], object]
    ) -> None:
        """Check each variant that all workers offer, and choose the first that passes."""
        offers, passed = self._gather(variants), []
        for variant in (v for v in variants if all(v in offer for offer in offers)):
            self.outcomes[name], self.chosen[name] = True, variant
            if self._passes(name, check, f"{variant} kernel for {name}", "it is not used"):
                passed.append(variant)
            self.outcomes[name] = bool(passed)
        self.chosen.pop(name, None)
        if passed:
            self.variants[name], self.chosen[name] = passed, passed[0]

    def _passes(self, name: str, check: Callable[[], object], kernel: str, instead: str) -> bool:
        faults = self._gather(fault_of(check))
        for rank, fault in enumerate(faults):
            if fault:
                self.faults.setdefault(name, fault)
                where = f"the device of rank {rank}" if len(faults) > 1 else "this device"
                logger.warning(
                    f"the {kernel} fails on {where} ({fault}), so {instead}. `seqtrain selftest` "
                    "prints what a bug report needs."
                )
                return False
        return True


def fault_of(check: Callable[[], object]) -> str | None:
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            check()
    except Exception as error:  # Compilers and drivers raise errors of every kind.
        return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:300]
    return None


class Mismatch(Exception):
    """A fused kernel's result differs from that of its reference implementation."""


def require_agreement(
    found: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype
) -> None:
    """Raise Mismatch unless the results agree up to rounding in `dtype`. Integers must be equal."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*TF32")  # torch 2.9 warns about the getter below.
        if dtype == torch.float32 and torch.get_float32_matmul_precision() != "highest":
            dtype = torch.bfloat16
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True), 1):
        tolerance = _TOLERANCES[dtype] if theirs.is_floating_point() else 0.0
        ours, theirs = ours.detach().cpu().double(), theirs.detach().double()
        error = float((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1e-6))
        if ours.shape != theirs.shape or not error <= tolerance:
            raise Mismatch(f"result {number} of {len(found)} has a relative error of {error:.2g}")
