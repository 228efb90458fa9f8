"""Tensor element types, including those that NumPy lacks."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

# A value of this size that both sides share is a mask or a sentinel. It must not set the scale of the rest.
MASK = 9984.0  # 10,000 in bfloat16


@dataclass(frozen=True)
class Format:
    name: str
    mantissa: int  # stored fraction bits
    min_exponent: int
    max: float

    @property
    def unit(self) -> float:
        """The largest relative error of one rounding: half of epsilon."""
        return 2.0 ** -(self.mantissa + 1)

    def spacing(self, values: np.ndarray) -> np.ndarray:
        """The size of one ULP at each value."""
        exponent = np.where(values == 0, self.min_exponent, np.frexp(values)[1] - 1)
        return np.ldexp(1.0, np.maximum(exponent, self.min_exponent) - self.mantissa)

    def round(self, values: np.ndarray) -> np.ndarray:
        """Round to nearest even, giving float64."""
        with np.errstate(all="ignore"):
            wide = values.astype(np.float64)
            step = self.spacing(wide)
            rounded = np.rint(wide / step) * step
            return np.where(np.abs(rounded) > self.max, np.copysign(np.inf, wide), rounded)


FORMATS = {
    f.name: f
    for f in (
        Format("float64", 52, -1022, 1.7976931348623157e308),
        Format("float32", 23, -126, 3.4028234663852886e38),
        Format("tf32", 10, -126, 3.4011621342146535e38),  # an arithmetic; no tensor has this type
        Format("float16", 10, -14, 65504.0),
        Format("bfloat16", 7, -126, 3.3895313892515355e38),
        Format("float8_e4m3fn", 3, -6, 448.0),
        Format("float8_e5m2", 2, -14, 57344.0),
    )
}
_PARTS = {"complex64": "float32", "complex128": "float64"}
RAW = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}  # kept as bit patterns
_EXACT = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
DTYPES = frozenset((*FORMATS, *_PARTS, *_EXACT)) - {"tf32"}


@lru_cache(64)
def format_of(dtype: str | None) -> Format | None:
    """The format of a real dtype, or of a complex dtype's parts. None for integers."""
    return FORMATS.get(_PARTS.get(dtype or "", dtype or ""))


@lru_cache(64)
def storage_of(dtype: str) -> np.dtype:
    return np.dtype(RAW.get(dtype, dtype))


def coarsest(dtypes: Iterable[str | None]) -> str | None:
    return _coarsest(*dict.fromkeys(dtypes))


@lru_cache(1024)
def _coarsest(*dtypes: str | None) -> str | None:
    formats = [f for f in map(format_of, dtypes) if f]
    return min(formats, key=lambda f: f.mantissa).name if formats else None


def wider_than(dtype: str | None) -> str | None:
    """The next dtype to try for a computation that is too coarse."""
    f = format_of(dtype)
    return None if f is None or f.mantissa >= 52 else "float32" if f.mantissa < 23 else "float64"


@cache
def float8_values(name: str) -> np.ndarray:
    """The value of each of the 256 bit patterns."""
    f = FORMATS[name]
    exponent, fraction = np.divmod(np.arange(128), 2**f.mantissa)
    significand = (exponent > 0) + fraction / 2**f.mantissa
    values = np.ldexp(significand, np.maximum(exponent, 1) - 1 + f.min_exponent)
    values[values > f.max] = np.nan
    if name == "float8_e5m2":
        values[0x7C] = np.inf
    return np.concatenate([values, -values]).astype(np.float32)


def decode(dtype: str, stored: np.ndarray) -> np.ndarray:
    """Stored elements as numbers, without loss."""
    if dtype == "bfloat16":
        return np.asarray(stored.astype(np.uint32) << 16).view(np.float32)
    return np.asarray(float8_values(dtype)[stored]) if dtype in RAW else stored


def encode(name: str, values: np.ndarray) -> np.ndarray:
    """Numbers, rounded to the format `name`, as its stored elements."""
    with np.errstate(all="ignore"):
        if name not in RAW:
            return values.astype(name)
        rounded = FORMATS[name].round(values).astype(np.float32)
    if name == "bfloat16":
        return (rounded.view(np.uint32) >> 16).astype(np.uint16)
    magnitude = np.minimum(np.searchsorted(float8_values(name)[:128], np.abs(rounded)), 127)
    return (magnitude + 128 * np.signbit(rounded)).astype(np.uint8)


@dataclass(frozen=True, eq=False)
class Array:
    """A tensor's elements in C order, with torch's name for their type."""

    dtype: str
    data: np.ndarray

    @classmethod
    def of(cls, data: np.ndarray) -> Array:
        """Also of the types that ml_dtypes adds to NumPy, such as bfloat16."""
        name, ordered = data.dtype.name, np.asarray(data, order="C")
        return cls(name, ordered.view(RAW[name]) if name in RAW else ordered)

    @classmethod
    def rounded(cls, values: np.ndarray, dtype: str) -> Array:
        return cls(dtype, np.asarray(encode(dtype, np.asarray(values)), order="C"))

    @classmethod
    def from_buffer(cls, dtype: str, shape: tuple[int, ...], buffer: object) -> Array:
        flat = np.frombuffer(buffer, storage_of(dtype), math.prod(shape))  # type: ignore[call-overload]
        return cls(dtype, flat.reshape(shape))

    def __reduce__(self) -> tuple[object, ...]:
        # As plain bytes, because NumPy's own pickles do not cross its major versions.
        return Array.from_buffer, (self.dtype, self.shape, bytearray(self.bytes().data))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def bytes(self) -> np.ndarray:
        return self.data.reshape(-1).view(np.uint8)

    def flat(self) -> np.ndarray:
        """Stored elements in one dimension; a complex number counts as two."""
        flat = self.data.reshape(-1)
        return flat.view(_PARTS[self.dtype]) if self.dtype in _PARTS else flat

    def values(self) -> np.ndarray:
        return decode(self.dtype, self.data)

    def copy(self) -> Array:
        return Array(self.dtype, self.data.copy())

    def cast(self, dtype: str) -> Array:
        return self if dtype == self.dtype else Array.rounded(self.values(), dtype)

    def wide(self) -> np.ndarray:
        return self.values().astype(np.complex128 if self.dtype in _PARTS else np.float64)

    def numbers(self, start: int, stop: int, work: type[np.floating]) -> np.ndarray:
        """A slice of `flat()` as numbers of the type `work`."""
        return decode(self.dtype, self.flat()[start:stop]).astype(work, copy=False)


# The ways in which tensor cores shorten a float32: the format, its mantissa's bits, and the rounding.
SHORT_MANTISSAS = (
    ("tf32", 10, "away"), ("tf32", 10, "even"), ("tf32", 10, "truncation"),
    ("bfloat16", 7, "even"), ("bfloat16", 7, "truncation"),
)  # fmt: skip
