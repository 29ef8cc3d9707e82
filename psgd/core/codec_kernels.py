"""The loops of the integer codecs. This loads Numba.

Nothing here may be reordered or fused, since a server and a worker on other processors must get the same bits.
`codes` has a row for each block. With four bits, a byte holds one value of each half of its block.
"""

import numpy as np

from psgd.compiling import compiled

BLOCK = 256  # values that share a scale
_U32 = np.uint32


@compiled
def encode(
    values: np.ndarray,
    held: np.ndarray,
    seed: int,
    block: np.ndarray,
    as_integers: np.ndarray,
    scales: np.ndarray,
    codes: np.ndarray,
) -> None:
    """`values` at random, or their difference from a `held` that is not empty, to the nearest.

    `block` is scratch memory, and `as_integers` a view of it.
    """
    number, integer, size, width = values.dtype.type, as_integers.dtype.type, len(block), codes.shape[1]
    levels = number(127 if width == size else 7)
    magnitude, least = integer(np.iinfo(as_integers.dtype).max >> 1), np.finfo(values.dtype).tiny
    for place in range(len(scales)):
        part, base, row = (
            values[place * size : (place + 1) * size],
            held[place * size : (place + 1) * size],
            codes[place],
        )
        if len(held):
            for j in range(len(part)):
                block[j] = part[j] - base[j]
        else:
            for j in range(len(part)):
                block[j] = part[j]
        block[len(part) :] = 0

        # As integers, magnitudes keep their order, their maximum vectorises, and a NaN is the largest.
        largest, first = integer(0), block[0]
        for j in range(size):
            largest = max(largest, integer(as_integers[j] & magnitude))
        as_integers[0] = largest
        scales[place] = scale = number(0) if block[0] / levels < least else block[0] / levels
        block[0], inverse = first, number(1) / scale if 0 < scale < np.inf else number(0)

        start = _U32(_U32(seed + place * 0x632BE5AB) * _U32(0x85EBCA6B))
        start = _U32(_U32(start ^ (start >> _U32(13))) * _U32(0xC2B2AE35))
        spread, middle = (number(0), number(0.5)) if len(held) else (number(2.0**-16), number(2.0**-17))
        for j in range(size):
            noise = _U32(start + _U32(_U32(j) * _U32(0x9E3779B9)))
            noise = _U32(_U32(noise ^ (noise >> _U32(15))) * _U32(0x2C1B3C6D))
            level = block[j] * inverse + levels + (number(np.int32(noise >> _U32(16))) * spread + middle)
            level = level if level > 0 else number(0)
            block[j] = level if level < levels + levels else levels + levels
        if width == size:
            for j in range(width):
                row[j] = np.int32(block[j])
        else:
            upper = block[width:]
            for j in range(width):
                row[j] = np.int32(block[j]) | (np.int32(upper[j]) << 4)


@compiled
def decode(scales: np.ndarray, codes: np.ndarray, adds: bool, values: np.ndarray) -> None:
    number, width, size = values.dtype.type, codes.shape[1], BLOCK
    block = np.empty(size, values.dtype)
    upper = block[width:]
    for place in range(len(scales)):
        part, row, scale = values[place * size : (place + 1) * size], codes[place], scales[place]
        if width == size:
            for j in range(width):
                block[j] = (number(row[j]) - number(127)) * scale
        else:
            for j in range(width):
                block[j] = (number(np.uint8(row[j] & 15)) - number(7)) * scale
                upper[j] = (number(np.uint8(row[j] >> 4)) - number(7)) * scale
        if adds:
            for j in range(len(part)):
                part[j] += block[j]
        else:
            for j in range(len(part)):
                part[j] = block[j]
