"""Which device to use, and what it is good at."""

import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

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
    kernels = (
        backends.cuda.matmul,
        backends.cudnn.conv,
        backends.cudnn.rnn,
        backends.mkldnn.matmul,
        backends.mkldnn.conv,
    )
    reduced = [kernel for kernel in kernels if kernel.fp32_precision in ("tf32", "bf16")]
    with ExitStack() as stack:
        for kernel in kernels if reduced else ():
            stack.callback(setattr, kernel, "fp32_precision", kernel.fp32_precision)
        # torch refuses to read its older switches once they disagree with the newer ones, and models may read them.
        with suppress(RuntimeError):
            if backends.cudnn.allow_tf32:
                stack.callback(setattr, backends.cudnn, "allow_tf32", True)
                backends.cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            if (before := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("highest")
        for kernel in reduced:
            kernel.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield


@contextmanager
def recurrence_without_cudnn() -> Iterator[None]:
    """cuDNN has no backward pass for a recurrent layer in eval mode."""
    enabled = torch.backends.cudnn.enabled

    def switch(to: bool, module: nn.Module, *_values: Any) -> None:
        if isinstance(module, nn.RNNBase):
            torch.backends.cudnn.enabled = to

    with (
        register_module_forward_pre_hook(partial(switch, False)),
        register_module_forward_hook(partial(switch, enabled), always_call=True),
    ):
        yield


def describe_machine(device: torch.device) -> dict[str, str]:
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "system": platform.system(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "advbench": version("advbench"),
    }
