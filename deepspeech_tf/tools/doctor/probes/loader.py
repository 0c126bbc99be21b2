"""Which file the dynamic loader really took for a library."""

import ctypes
import os


class _LinkMap(ctypes.Structure):
    _fields_ = (("l_addr", ctypes.c_void_p), ("l_name", ctypes.c_char_p))  # the start of <link.h>'s link_map


RTLD_DI_LINKMAP = 2


def path_of(library: ctypes.CDLL) -> str:
    """The path as the loader found it, with links left as they are, so its folder is the one searched."""
    entry = ctypes.POINTER(_LinkMap)()
    ctypes.CDLL("libdl.so.2").dlinfo(ctypes.c_void_p(library._handle), RTLD_DI_LINKMAP, ctypes.byref(entry))
    return os.path.abspath(os.fsdecode(entry.contents.l_name))


def cuda_version(number: int) -> tuple[int, int]:
    """CUDA writes 12.4 as 12040."""
    return number // 1000, number % 1000 // 10
