"""Small stand-ins for a tensor: checksums, and a linear sketch that estimates distances.

Stored traces depend on every constant here. Changing one needs a new format version.
"""

from __future__ import annotations

import base64
import hashlib
import math
import zlib
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from divergence.numerics.formats import FORMATS, MASK, Array, decode, format_of
from divergence.numerics.measure import Difference

WIDTH, LEFT, RIGHT, BLOCK = 256, 6, 6, 256
SIZE = LEFT * RIGHT
LOWEST = -1e30  # stands for -inf in a mask
_GAP = 4  # octaves without a value, which set sentinels apart from the rest


class Sketch(NamedTuple):
    projections: np.ndarray
    norm: float
    skipped: int  # inf, NaN and masks


def checksum(array: Array) -> str:
    """CRC-32 and the sum of the 64-bit words: several times cheaper than a cryptographic hash."""
    data = array.bytes()
    words = data[: data.size // 8 * 8].view("<u8")
    return f"{zlib.crc32(data.data):08x}{int(words.sum(dtype=np.uint64)):016x}"


def sha256(array: Array) -> str:
    return hashlib.sha256(array.bytes().data).hexdigest()


def stream(key: str) -> np.random.PCG64:
    """A generator whose raw output is the same on every machine and NumPy version."""
    return np.random.PCG64(int.from_bytes(hashlib.sha256(key.encode()).digest()[:16], "big"))


def _signs(source: np.random.PCG64, rows: int, columns: int) -> np.ndarray:
    return ((source.random_raw(rows * columns) >> 63) * 2.0 - 1.0).reshape(rows, columns)


@lru_cache(1)
def column_signs() -> np.ndarray:
    return _signs(stream("sketch columns"), WIDTH, RIGHT) / math.sqrt(SIZE)


@lru_cache(1024)
def row_signs(block: int) -> np.ndarray:
    return _signs(stream(f"sketch rows {block}"), LEFT, BLOCK)


def sketch(array: Array, ceiling: float = math.inf) -> str:
    """Seeded projections whose differences have, on average, the L2 norm of the tensors' difference.

    It leaves out, and counts, inf, NaN and the lowest floats, and any magnitude from `ceiling` up.
    """
    total, squares, skipped = np.zeros((LEFT, WIDTH)), 0.0, 0
    size, step = array.flat().size, BLOCK * WIDTH
    x = np.zeros(0)
    with np.errstate(all="ignore"):
        for block, start in enumerate(range(0, size, step)):
            x = array.numbers(start, start + step, np.float64)
            part = float(np.einsum("i,i", x, x))
            if not part < min(-LOWEST, ceiling) ** 2:
                keep = (np.abs(x) < ceiling) & (x > LOWEST)
                x, skipped = np.where(keep, x, 0.0), skipped + int((~keep).sum())
                part = float(np.einsum("i,i", x, x))
            squares += part
            rows = (np.pad(x, (0, -x.size % WIDTH)) if x.size % WIDTH else x).reshape(-1, WIDTH)
            total += row_signs(block)[:, : len(rows)] @ rows
        body = x if size <= SIZE else (total @ column_signs()).reshape(-1)  # a small tensor is its own sketch
    return pack(array.dtype, Sketch(body, math.sqrt(squares), skipped))


def pack(dtype: str, numbers: Sketch) -> str:
    with np.errstate(all="ignore"):
        data = np.array([*numbers.projections, numbers.norm, numbers.skipped]).astype(_packing(dtype))
    return base64.b64encode(data.tobytes()).decode()


def resolution(dtype: str) -> float:
    """The relative distance below which stored sketches of this dtype tell nothing apart."""
    return 4 * float(np.finfo(_packing(dtype)).eps)


def _packing(dtype: str) -> str:
    return "<f8" if dtype in ("float64", "complex128", "int64", "uint64") else "<f4"


def unpack(dtype: str, text: str) -> Sketch:
    numbers = np.frombuffer(base64.b64decode(text), _packing(dtype)).astype(np.float64)
    *_, norm, skipped = numbers.tolist()
    return Sketch(numbers[:-2], norm, int(skipped))


def sketches(array: Array) -> tuple[str, str | None]:
    """The tensor's sketch and, if masks or sentinels tower over the rest, a second one without them."""
    whole = sketch(array)
    if not unpack(array.dtype, whole).norm >= MASK:
        return whole, None
    octaves: set[int] = set()
    for start in range(0, array.flat().size, BLOCK * WIDTH):
        x = array.numbers(start, start + BLOCK * WIDTH, np.float64)
        octaves.update(np.unique(np.frexp(x[np.isfinite(x) & (x != 0)])[1]).tolist())
    gaps = (2.0 ** (high - 1) for low, high in pairwise(sorted(octaves)) if high - low > _GAP)
    ceiling = next((edge for edge in gaps if 2 * edge > MASK), None)
    return whole, None if ceiling is None else sketch(array, ceiling)


def estimate(a: Sketch, b: Sketch) -> Difference:
    """The difference between two tensors of one shape."""
    if a.projections.shape != b.projections.shape:
        return Difference(mismatched=True, estimated=True)
    with np.errstate(all="ignore"):
        distance = float(np.nan_to_num(np.linalg.norm(b.projections - a.projections)))
        cosine = float(
            a.projections @ b.projections / np.linalg.norm(a.projections) / np.linalg.norm(b.projections)
        )
    if cosine < 0:  # for tensors so far apart, the angle and the exact norms say more
        distance = math.sqrt(a.norm**2 + b.norm**2 - 2 * cosine * a.norm * b.norm)
    return Difference(
        distance=distance,
        scale=a.norm,
        other_scale=b.norm,
        nonfinite=abs(a.skipped - b.skipped),
        estimated=True,
    )


def narrowest(array: Array) -> str | None:
    """A format narrower than the array's own that holds all its values exactly."""
    own, flat = format_of(array.dtype), array.flat()
    for name in ("bfloat16", "float16", "float32"):
        if own is None or FORMATS[name].mantissa >= own.mantissa:
            continue
        # A short first slice settles nearly every tensor.
        edges = [0, *range(256, flat.size, 1 << 16), flat.size]
        parts = (decode(array.dtype, flat[start:stop]) for start, stop in pairwise(edges))
        if all(np.array_equal(FORMATS[name].round(part), part, equal_nan=True) for part in parts):
            return name
    return None
