"""Stores a large tensor in a few KB, as sums of its elements under scrambled weights. Each sum is called a bucket.

Each element goes through asinh(x / scale) first, which makes its tolerance the same wherever it stands and however
large it is. Rounding errors then cancel within a bucket, and one wrong element does not.

Stored goldens depend on every step of `compute`.
"""

import hashlib
import math

import numpy as np

from abreast.commands.golden.storage.manifest import StoredTensor
from abreast.results.outputs import RTOL, decode
from abreast.worker.goldens import constants
from abreast.worker.gradients import scramble
from abreast.worker.protocol import Tensor

_CHUNK_SIZE = constants.FINGERPRINT_BUCKETS * 2048  # Working on about a million elements at a time limits memory.
_DIGEST_LENGTH = 20
# These limits keep `value / scale` finite, and avoid dividing by zero.
_MAX_VALUE = 1e150
_MIN_SCALE = 1e-150
_MIN_RTOL = 1e-12


def bucket_count(entry: StoredTensor) -> int:
    """Return how many buckets a new fingerprint needs. It is a prime, so that no column lines up with a bucket."""
    if entry.rtol < RTOL["float16"]:
        return constants.FINGERPRINT_BUCKETS
    wanted = max(math.prod(entry.shape) // constants.LOW_PRECISION_BUCKET_SIZE, constants.FINGERPRINT_BUCKETS + 1)
    count = min(wanted, constants.MAX_FINGERPRINT_BUCKETS)
    while any(count % divisor == 0 for divisor in range(2, math.isqrt(count) + 1)):
        count += 1
    return count


def _is_for_low_precision(entry: StoredTensor) -> bool:
    return entry.buckets != constants.FINGERPRINT_BUCKETS


def compute(tensor: Tensor, entry: StoredTensor) -> tuple[str, Tensor | None]:
    """Return a digest of what must match exactly, and the buckets' sums.

    For floats with a tolerance, the digest covers where the NaNs and infinities are. For any other tensor it covers
    all the values, and there are no sums.
    """
    if tensor.dtype not in RTOL or not (entry.rtol or entry.atol):
        return hashlib.sha256(tensor.data).hexdigest()[:_DIGEST_LENGTH], None
    values = decode(tensor)
    values = values.view(values.real.dtype)  # A complex number counts as two real ones.
    is_outlier = None
    if entry.outliers:
        is_outlier = entry.outliers.mask(tensor.shape).repeat(values.size // math.prod(tensor.shape))
    scale, ordinary_scale = (
        max(atol / max(entry.rtol, _MIN_RTOL), _MIN_SCALE) for atol in (entry.atol, entry.ordinary_atol)
    )
    run = constants.LOW_PRECISION_RUN if _is_for_low_precision(entry) else 1
    digest = hashlib.sha256()
    sums = np.zeros(entry.buckets)
    for start in range(0, values.size, _CHUNK_SIZE):
        with np.errstate(invalid="ignore"):
            chunk = values[start : start + _CHUNK_SIZE].astype(float)
        non_finite = np.flatnonzero(~np.isfinite(chunk))
        digest.update((non_finite + start).astype("<i8").tobytes())
        digest.update(np.nan_to_num(np.sign(chunk[non_finite])).astype("i1").tobytes())
        chunk[non_finite] = 0
        indices = np.arange(start, start + chunk.size)
        scales = scale if is_outlier is None else np.where(is_outlier[indices], scale, ordinary_scale)
        compressed = np.arcsinh(np.clip(chunk, -_MAX_VALUE, _MAX_VALUE) / scales)
        sums += np.bincount(indices // run % entry.buckets, _weights(indices) * compressed, entry.buckets)
    dtype = "float32" if _is_for_low_precision(entry) else "float64"
    return digest.hexdigest()[:_DIGEST_LENGTH], Tensor(dtype, (entry.buckets,), sums.astype(dtype).tobytes())


def _weights(indices: np.ndarray) -> np.ndarray:
    """Return weights with scrambled signs and sizes from 0.75 to 1.25. None is near zero, so every element counts."""
    scrambled = scramble(indices, 0)
    weights: np.ndarray = np.copysign(0.75 + np.abs(scrambled) / 2, scrambled)
    return weights


def compare(tensor: Tensor, entry: StoredTensor, stored_sums: bytes | None) -> str | None:
    """Return how a tensor differs from a stored fingerprint, or None if it matches."""
    digest, sums = compute(tensor, entry)
    if digest != entry.digest:
        subject = "NaNs or infinities" if sums else "values"
        return f"its {subject} are not those of its fingerprint"
    if sums is None:
        return None
    if stored_sums is None or len(stored_sums) != len(sums.data):
        return f"its fingerprint does not have the {entry.buckets:,} sums that its manifest states"
    errors = np.abs(decode(sums) - decode(sums._replace(data=stored_sums)))
    allowed = _allowed_error(entry)
    count = int((errors > allowed).sum())
    if not count:
        return None
    text = (
        f"{count:,} of its fingerprint's {entry.buckets:,} sums differ; "
        f"the worst is {errors.max() / allowed:.3g} times its tolerance"
    )
    if _is_for_low_precision(entry):
        return text
    return f"{text}, among the elements at {errors.argmax()} modulo {entry.buckets}"


def _allowed_error(entry: StoredTensor) -> float:
    # Independent rounding errors grow with the square root of their number.
    spread = constants.FINGERPRINT_ERROR_SHARE * math.sqrt(math.prod(entry.shape) / entry.buckets)
    # The largest of n normal errors grows with the square root of log(n).
    spread *= math.sqrt(math.log(entry.buckets) / math.log(constants.FINGERPRINT_BUCKETS))
    return max(entry.rtol, _MIN_RTOL) * max(constants.FINGERPRINT_MIN_ALLOWANCE, spread)
