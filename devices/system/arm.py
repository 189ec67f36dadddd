"""Which optional instructions a 64-bit Arm processor has. Only the system may ask it."""

import ctypes
import sys

from devices.system.cores import sysctl

_AT_HWCAP, _AT_HWCAP2 = 16, 26
#: By LLVM's name: the entry and the bit in Linux's auxiliary vector, and macOS's name.
_EXTENSIONS = {
    "dotprod": (_AT_HWCAP, 20, "FEAT_DotProd"),
    "i8mm": (_AT_HWCAP2, 13, "FEAT_I8MM"),
    "bf16": (_AT_HWCAP2, 14, "FEAT_BF16"),
}


def extensions() -> list[str]:
    """Call it only on Arm. Other systems than Linux and macOS are taken to have none."""
    return [name for name, places in _EXTENSIONS.items() if _has(*places)]


def _has(entry: int, bit: int, name: str) -> bool:
    if sys.platform == "linux":
        read = ctypes.CDLL(None).getauxval
        read.restype = ctypes.c_ulong
        return bool(read(ctypes.c_ulong(entry)) >> bit & 1)
    return sys.platform == "darwin" and bool(sysctl(f"hw.optional.arm.{name}"))
