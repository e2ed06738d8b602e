"""Back a file in memory with huge pages, on Linux. They are quicker to fill and to read, and far quicker to free."""

import ctypes
import mmap
import os

HUGE_PAGE_BYTES = 1 << 21
# Python's `mmap` lacks both.
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25


def reserve_huge_pages(descriptor: int, size: int) -> None:
    """Lengthen an empty `memfd` by as many huge pages as `size` bytes fill. Where Linux has none, they are small ones.

    By default, such a file gets huge pages only from `madvise(MADV_COLLAPSE)`, which needs Linux 6.1. Its mapping
    must start on a huge page's boundary, and each huge page must hold a small one already.
    """
    pages = size // HUGE_PAGE_BYTES
    if not pages:
        return
    length = pages * HUGE_PAGE_BYTES
    os.ftruncate(descriptor, length)

    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

    # Python cannot choose a mapping's address, so the file is mapped over the aligned part of a larger, blank one.
    with mmap.mmap(-1, length + HUGE_PAGE_BYTES, access=mmap.ACCESS_COPY) as region:
        start = ctypes.addressof(ctypes.c_char.from_buffer(region))
        gap = -start % HUGE_PAGE_BYTES
        address = start + gap
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        if libc.mmap(address, length, protection, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) == address:
            region[gap : gap + length : HUGE_PAGE_BYTES] = bytes(pages)
            libc.madvise(address, length, _MADV_COLLAPSE)
