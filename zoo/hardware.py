"""What the machine at hand can do. Every choice made from this is a fixed rule, never a timing."""

import torch

# Dense bf16 FLOP/s from the makers' data sheets. The first name found in the device's name counts.
_PEAK_FLOPS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def cpu_name() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name", ""))


def native_bf16(device: torch.device) -> bool:
    """Whether the device multiplies bf16 in hardware. Emulated bf16 is several times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))


def peak_flops(device: torch.device) -> float | None:
    """The rate that MFU is measured against, or None for a device that is not listed."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((flops for known, flops in _PEAK_FLOPS.items() if known in name), None)


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU, torch raises a plain RuntimeError, which only its text sets apart."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
