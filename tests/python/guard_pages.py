import ctypes
import mmap

import numpy as np


def before_a_guard_page(x):
    end = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + end)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    placed = memory[end - x.nbytes : end].view(x.dtype).reshape(x.shape)
    placed[...] = x
    return placed
