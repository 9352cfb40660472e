"""Which device to use, and what it is good at."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import torch

from advbench.base.errors import InputError


def pick_device(name: str | torch.device | None = None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"Device {name!r} cannot be used ({reason}). Try cpu or cuda.") from None


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast and TF32, whatever the caller has set."""
    backends: Any = torch.backends
    kernels = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv
    reduced = [(kernel, kernel.fp32_precision) for kernel in kernels if kernel.fp32_precision in ("tf32", "bf16")]
    for kernel, _ in reduced:
        kernel.fp32_precision = "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for kernel, precision in reduced:
            kernel.fp32_precision = precision


def describe_machine(device: torch.device) -> dict[str, str]:
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "system": platform.system(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "advbench": version("advbench"),
    }
