"""A large tensor in 4 KB: sums of its elements under scrambled weights, in buckets.

Each element goes through asinh(x / scale) first, which makes its tolerance the same wherever it stands and however
large it is. Rounding errors then cancel within a bucket, and one wrong element does not.
"""

import hashlib
import math

import numpy as np

from abreast.results.outputs import RTOL, decode
from abreast.worker.gradients import scramble
from abreast.worker.protocol import Tensor

BUCKETS = 509
_CHUNK = BUCKETS * 2048
_SHARE = 0.4  # of the tolerance, by which all elements together may be off, in root mean square


def take(tensor: Tensor, rtol: float, atol: float) -> tuple[str, Tensor | None]:
    """A digest of what must be exact, and for floats a sketch of the rest."""
    if tensor.dtype not in RTOL or not (rtol or atol):
        return hashlib.sha256(tensor.data).hexdigest()[:20], None
    values, digest, sums = _reals(tensor), hashlib.sha256(), np.zeros(BUCKETS)
    scale = max(atol / _slope(rtol), 1e-150)
    for start in range(0, values.size, _CHUNK):
        with np.errstate(invalid="ignore"):
            part = values[start : start + _CHUNK].astype(float)
        odd = np.flatnonzero(~np.isfinite(part))
        digest.update((odd + start).astype("<i8").tobytes() + np.nan_to_num(np.sign(part[odd])).astype("i1").tobytes())
        part[odd] = 0
        places = np.arange(start, start + part.size)
        drawn = scramble(places, 0)
        weights = np.copysign(0.75 + np.abs(drawn) / 2, drawn)
        sums += np.bincount(places % BUCKETS, weights * np.arcsinh(np.clip(part, -1e150, 1e150) / scale), BUCKETS)
    return digest.hexdigest()[:20], Tensor("float64", (BUCKETS,), sums.tobytes())


def _reals(tensor: Tensor) -> np.ndarray:
    values = decode(tensor)
    return values.view(values.real.dtype)


def _slope(rtol: float) -> float:
    return max(rtol, 1e-12)


def fault(tensor: Tensor, rtol: float, atol: float, digest: str, sketch: bytes | None) -> str | None:
    own_digest, own = take(tensor, rtol, atol)
    if own_digest != digest:
        return f"its {'NaNs or infinities are' if own else 'values are'} not those of its fingerprint"
    if own is None or sketch is None:
        return None
    gaps = np.abs(decode(own) - np.frombuffer(sketch))
    allowed = _slope(rtol) * max(2.0, _SHARE * math.sqrt(math.prod(tensor.shape) / BUCKETS))
    if not (count := int((gaps > allowed).sum())):
        return None
    return (
        f"{count} of its fingerprint's {BUCKETS} sums differ; the worst is "
        f"{gaps.max() / allowed:.3g} times its tolerance, among the elements at {gaps.argmax()} modulo {BUCKETS}"
    )
