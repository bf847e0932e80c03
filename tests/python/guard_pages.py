import ctypes
import mmap

import numpy as np


def _between_guard_pages(nbytes):
    """Whole pages, with room for that many bytes."""
    room = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, mmap.PAGESIZE + room):
        guard = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[mmap.PAGESIZE : mmap.PAGESIZE + room]


def _placed(x, memory):
    placed = memory.view(x.dtype).reshape(x.shape)
    placed[...] = x
    return placed


def before_a_guard_page(x):
    memory = _between_guard_pages(x.nbytes)
    return _placed(x, memory[memory.size - x.nbytes :])


def after_a_guard_page(x):
    return _placed(x, _between_guard_pages(x.nbytes)[: x.nbytes])
