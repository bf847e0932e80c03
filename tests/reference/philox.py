"""Philox4x32-10, as its paper defines it."""

import numpy as np

_MULTIPLIERS = np.uint64([0xD2511F53, 0xCD9E8D57])
_KEY_STEPS = np.uint64([0x9E3779B9, 0xBB67AE85])
_LOW = np.uint64(0xFFFFFFFF)


def philox(counter: list, key: list) -> list[np.ndarray]:
    """Four words from four and two. Each is a uint64 array that holds 32 bits."""
    for _ in range(10):
        first, second = counter[0] * _MULTIPLIERS[0], counter[2] * _MULTIPLIERS[1]
        counter = [
            (second >> 32) ^ counter[1] ^ key[0],
            second & _LOW,
            (first >> 32) ^ counter[3] ^ key[1],
            first & _LOW,
        ]
        key = [(word + step) & _LOW for word, step in zip(key, _KEY_STEPS, strict=True)]
    return counter


def random_bits(shape, seed, offset=0, stream=0) -> np.ndarray:
    seed, offset, stream = (
        np.broadcast_to(np.asarray(x, np.uint64), shape).ravel() for x in (seed, offset, stream)
    )
    position = np.arange(seed.size)
    block = offset + (position // 4).astype(np.uint64)
    counter = [block & _LOW, block >> 32, stream & _LOW, stream >> 32]
    words = np.stack(philox(counter, [seed & _LOW, seed >> 32]))
    return words[position % 4, position].astype(np.uint32).reshape(shape)
