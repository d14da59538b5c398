"""Stores a large tensor in 4 KB, as sums of its elements under scrambled weights. Each sum is called a bucket.

Each element goes through asinh(x / scale) first, which makes its tolerance the same wherever it stands and however
large it is. Rounding errors then cancel within a bucket, and one wrong element does not.

Stored goldens depend on every step of `compute`.
"""

import hashlib
import math

import numpy as np

from abreast.results.outputs import RTOL, decode
from abreast.worker.goldens.constants import FINGERPRINT_BUCKETS, FINGERPRINT_ERROR_SHARE, FINGERPRINT_MIN_ALLOWANCE
from abreast.worker.gradients import scramble
from abreast.worker.protocol import Tensor

_CHUNK_SIZE = FINGERPRINT_BUCKETS * 2048  # Working on about a million elements at a time limits memory.
_DIGEST_LENGTH = 20
# These limits keep `value / scale` finite, and avoid dividing by zero.
_MAX_VALUE = 1e150
_MIN_SCALE = 1e-150
_MIN_RTOL = 1e-12


def compute(tensor: Tensor, rtol: float, atol: float) -> tuple[str, Tensor | None]:
    """Return a digest of what must match exactly, and the buckets' sums.

    For floats with a tolerance, the digest covers where the NaNs and infinities are. For any other tensor it covers
    all the values, and there are no sums.
    """
    if tensor.dtype not in RTOL or not (rtol or atol):
        return hashlib.sha256(tensor.data).hexdigest()[:_DIGEST_LENGTH], None
    values = decode(tensor)
    values = values.view(values.real.dtype)  # A complex number counts as two real ones.
    scale = max(atol / max(rtol, _MIN_RTOL), _MIN_SCALE)
    digest = hashlib.sha256()
    sums = np.zeros(FINGERPRINT_BUCKETS)
    for start in range(0, values.size, _CHUNK_SIZE):
        with np.errstate(invalid="ignore"):
            chunk = values[start : start + _CHUNK_SIZE].astype(float)
        non_finite = np.flatnonzero(~np.isfinite(chunk))
        digest.update((non_finite + start).astype("<i8").tobytes())
        digest.update(np.nan_to_num(np.sign(chunk[non_finite])).astype("i1").tobytes())
        chunk[non_finite] = 0
        indices = np.arange(start, start + chunk.size)
        compressed = np.arcsinh(np.clip(chunk, -_MAX_VALUE, _MAX_VALUE) / scale)
        sums += np.bincount(indices % FINGERPRINT_BUCKETS, _weights(indices) * compressed, FINGERPRINT_BUCKETS)
    return digest.hexdigest()[:_DIGEST_LENGTH], Tensor("float64", (FINGERPRINT_BUCKETS,), sums.tobytes())


def _weights(indices: np.ndarray) -> np.ndarray:
    """Return weights with scrambled signs and sizes from 0.75 to 1.25. None is near zero, so every element counts."""
    scrambled = scramble(indices, 0)
    weights: np.ndarray = np.copysign(0.75 + np.abs(scrambled) / 2, scrambled)
    return weights


def compare(tensor: Tensor, rtol: float, atol: float, stored_digest: str, stored_sums: bytes | None) -> str | None:
    """Return how a tensor differs from a stored fingerprint, or None if it matches."""
    digest, sums = compute(tensor, rtol, atol)
    if digest != stored_digest:
        subject = "NaNs or infinities" if sums else "values"
        return f"its {subject} are not those of its fingerprint"
    if sums is None or stored_sums is None:
        return None
    errors = np.abs(decode(sums) - np.frombuffer(stored_sums))
    # Independent rounding errors grow with the square root of their number.
    bucket_size = math.prod(tensor.shape) / FINGERPRINT_BUCKETS
    allowed = max(rtol, _MIN_RTOL) * max(FINGERPRINT_MIN_ALLOWANCE, FINGERPRINT_ERROR_SHARE * math.sqrt(bucket_size))
    count = int((errors > allowed).sum())
    if not count:
        return None
    return (
        f"{count} of its fingerprint's {FINGERPRINT_BUCKETS} sums differ; the worst is {errors.max() / allowed:.3g} "
        f"times its tolerance, among the elements at {errors.argmax()} modulo {FINGERPRINT_BUCKETS}"
    )
