"""What this CPU is good at."""

import torch


def has_fast_bf16() -> bool:
    """Without these instructions bf16 is emulated, and several times slower than fp32."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def prefers_onednn() -> bool:
    """Whether oneDNN multiplies fp32 matrices faster than torch's default, MKL.

    MKL leaves AVX-512 unused on AMD's processors, which halves its speed there.
    """
    if not torch.backends.mkldnn.is_available() or not torch.cpu._is_avx512_supported():
        return False
    try:
        with open("/proc/cpuinfo", encoding="utf-8") as description:
            return "AuthenticAMD" in description.read(1024)
    except OSError:
        return False
