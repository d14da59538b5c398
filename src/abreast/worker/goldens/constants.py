"""The numbers that tune goldens, each with its reason.

They live in the worker because both the worker and the command need them. After changing one, run
`benchmarks/golden_suites.py torch`, which counts false alarms and missed faults over torch's own operator tests.

"Scale" means a tensor's root mean square. A tensor's "error" is its distance from the same work's result in float64.
"""

# Tolerances. See commands/golden/calibration.py. A golden stores its tolerances, so these affect only new recordings.

TIGHTER_RTOL = {"float32": 2e-5, "complex64": 2e-5, "float64": 1e-10, "complex128": 1e-10}
"""These replace the `rtol` that `ab` uses. A golden can be stricter, because its `atol` covers its measured error."""

ERROR_MARGIN = 16
"""`atol` is this many times the error. Another device or another correct formula rounds differently, and often more."""

LOW_PRECISION_ERROR_MARGIN = 4
"""The margin for 16 bits or fewer, where the error is so large that `ERROR_MARGIN` would let real faults pass."""

MIN_ERROR_MARGIN = 2
"""The margin is never capped below this, because two correct results can err in opposite directions."""

LARGE_ERROR_SHARE = 0.02
LARGE_ERROR_RTOLS = 8
"""An error is not rounding if its share of the scale is above both `LARGE_ERROR_SHARE` and this many times `rtol`.

The float64 run has then computed something else, such as an eigenvector of the other sign, and is ignored.
"""

INPUT_ROUNDING_SHARE = 0.05
"""The rounding of the inputs is taken as this share of `rtol`, which is itself many rounding steps."""

ZERO_SHARE = 1e-4
"""A result should be exactly zero if its float64 version is this much smaller. All of it is then rounding error."""

FLOAT64_ZERO_SHARE = 1e-13
"""A float64 result has no wider version. It may be a zero if it is this small beside the inputs: 450 rounding steps."""

CANCELLATION_SHARE = 1e-3
"""An error above this share of the scale means that most of the digits have cancelled, as in a loss near zero."""

CANCELLATION_MARGIN = 4
"""The margin for a result that has cancelled wholly or mostly. Its few remaining bits vary by small factors."""

MAX_ORDINARY_ATOL_SHARE = 0.5
"""The elements beside a tensor's outliers get their own `atol` only if it is below this share of the tensor's."""

TRUE_FLOAT64_RTOL = 1e-12
"""A float64 result this close to the float64 run's has not passed through float32, whose steps are 1e-7."""

# Recording.

REPEAT_CALLS = 3
"""Calls under other seeds. One would often miss a random choice among a few values."""

REPEAT_RTOL = 1e-14
"""A single float64 must repeat this closely. That is 45 rounding steps, or 18 microseconds of `time.time()`."""

MAX_WHOLE_BYTES = 128 << 10
"""A larger result is stored as a fingerprint, so that a folder of goldens stays small enough to commit."""

TOLERANCE_GROWTH_TO_REPORT = 10
"""`golden diff` reports an `atol` that grew this many times. Smaller changes follow from new values."""

# Stored goldens depend on the rest of this section. Changing one of these needs a new format version.

FINGERPRINT_BUCKETS = 509
"""509 float64 sums take 4 KB. The number is prime, so that the columns of a tensor do not line up with buckets."""

LOW_PRECISION_BUCKET_SIZE = 512
MAX_FINGERPRINT_BUCKETS = 32_749
"""With a 16-bit tolerance, the rounding of more elements would drown a wrong one. This many sums take 128 KiB."""

LOW_PRECISION_RUN = 4
"""With a 16-bit tolerance, this many neighbours share a bucket, so that the errors of a wrong row add up."""

MAX_TEXT_LENGTH = 100
SHORTENED_TEXT_LENGTH = 60
"""A longer text is stored as its start and a checksum, so that each line of a manifest stays readable."""

MIN_TENSOR_LIST_LENGTH = 16
"""A list of this many floats is one tensor. A shorter one tends to hold unrelated figures, each with its own scale."""

# Checking.

FINGERPRINT_ERROR_SHARE = 0.4
"""All elements together may be off by this share of the tolerance, in root mean square. Rounding stays below it."""

FINGERPRINT_MIN_ALLOWANCE = 2.0
"""A bucket may be off by at least this many tolerances, so that one element within its tolerance always passes."""

FLOAT_ARGUMENT_RTOL = 1e-6
"""A float argument that was computed, perhaps in float32, may differ in its last bits from machine to machine."""

# Finite differences. See gradcheck.py. Steps are relative to each value.

FLOAT64_STEPS = (1e-6, 1e-5, 1e-3, 1e-2)
"""The small steps are the accurate ones. The large ones reach through work that rounds to a narrower dtype inside."""

NATIVE_STEPS = (3e-3, 1e-2, 3e-2)
"""For work that cannot run in float64. Smaller steps would be lost in float32's rounding."""

FLOAT64_SLOPE_RTOL = 1e-3
NATIVE_SLOPE_RTOL = 5e-2
"""How far a slope may be from the gradient's. Larger steps add more error from the function's curvature."""

FLOAT64_NOISE = 1e-13
NATIVE_NOISE = 1e-6
"""The rounding of the outputs, relative to their norm. Dividing by the step magnifies it."""

MIN_STEP_SHARE = 0.1
"""Each value also moves by this share of the tensor's mean size, so that zeros move too."""

SMOOTHNESS_SHARE = 0.05
"""The slopes ahead and behind agree within this share where the function has no kink, as ReLU has at zero."""

STEP_AGREEMENT_SHARE = 0.1
"""Two steps confirm each other if their slopes differ by at most this share of their distance from the gradient's."""

NEGLIGIBLE_SLOPE = 1e-9
"""A flat function does not contradict a gradient this small, which is only rounding error."""

MASK_FILL_SIZE = 1e8
"""An output this large is taken for a mask's fill value, such as -1e9. Its rounding would drown every difference."""
