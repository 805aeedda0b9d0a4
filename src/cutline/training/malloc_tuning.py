"""Configure glibc's malloc to reuse the memory that one training step frees in the next."""

import ctypes
import platform

# Parameters of `mallopt`, from glibc's malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3


def reuse_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel: the page faults cost a fifth of a step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 64 << 20)
        mallopt(_TRIM_THRESHOLD, 1 << 30)
