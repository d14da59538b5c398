"""The constants that decide which steps a history shows, each with its reason.

After changing one, run the tests in `tests/commands/history/`, which count false alarms in several kinds of noise, and
`benchmarks/histories.py`, which looks for planted steps. Sizes of noise are standard deviations of logarithms, so 0.02
is about 2%.
"""

MIN_LEVEL_RUNS = 3
"""A level must last this many runs. One or two slow runs are more often the machine's doing than a commit's."""

PRESENT_LEVEL_RUNS = 30
"""A row's first and present levels are medians of at most this many runs, so that they still follow a slow creep."""

# Clipping outliers.

MEDIAN_WINDOW = 2 * MIN_LEVEL_RUNS - 1
"""A running median of this many runs ignores two outliers in a row, and follows a level that lasts three runs."""

OUTLIER_DEVIATIONS = 3
"""A run is clipped to this many standard deviations around the running median. Normal noise seldom goes further."""

# Estimating the noise.

NOISE_BLOCK_SIZES = (4, 16)
"""The noise is also estimated from the means of so many runs, because a machine can stay slow for several in a row."""

MIN_NOISE_BLOCKS = 16
"""A block size is used only if the series has this many blocks. The median of fewer would itself be too noisy."""

MIN_NOISE = 1e-4
"""Figures such as memory can repeat exactly, and the search divides by the noise."""

# Proposing steps.

CUT_PENALTY = 3
"""Each cut costs this times the logarithm of the number of runs. Schwarz's criterion has 2, for normal noise alone."""

MAX_POINTS = 500
"""The segmentation's time and memory grow with the square of its points, so a longer series is searched in blocks."""

MIN_LEVEL_BLOCKS = 2
"""In that search, a level must last this many blocks. A single block may be one that a step lies inside."""

# Testing a proposed step against the runs on each side of it.

WINDOW_RUNS = 30
"""The usual number of runs on each side. A short window keeps a slow creep from adding up to a step."""

WINDOW_BLOCKS = 3
"""The window spans at least this many blocks, because a search in blocks places a step only roughly."""

WINDOW_STANDARD_ERRORS = 14
"""In noisy series, the window grows until the step is this many standard errors.

That leaves room for correlated runs, and for the very small risk that each position of each series is allowed.
"""

POSITION_TOLERANCE = 8
"""A position is plausible if its squared error is within this many variances of the best position's.

It is then at least exp(-8 / 2), or about 2%, as likely. The plausible positions give the commits `good` and `bad`.
"""

PRIOR_NOISE = 0.02
PRIOR_RUNS = 4
"""A few runs can agree by chance, so their variance is pooled with that of so many runs with the usual noise of 2%."""

MIN_AUTOCORRELATION = 0.3
"""Consecutive runs share the machine's state, so they are taken to be correlated even where a window hides that."""

MAX_AUTOCORRELATION = 0.7
"""The variance is multiplied by (1 + r) / (1 - r), so an estimate near 1 would hide a step of any size."""

AUTOCORRELATION_BIAS = 4
"""The autocorrelation of n runs around their own means comes out too low, by up to about this much divided by n."""

WANDER_CORRELATIONS = (0.0, 0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.88, 0.95)
"""The correlations between neighbouring runs that are tried as an explanation in place of a step."""

WANDER_MARGIN = 1.1
"""Student's t ignores that the correlation was fitted too, so its critical value is raised by this factor.

A larger one gives fewer false steps and misses more small ones. `benchmarks/histories.py --short` measures both.
"""

OUTLIER_RATE_MARGIN = 1.3
"""The counted rate of outliers is raised by this factor, because a running median misses those that come together."""
