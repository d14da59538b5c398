"""The numbers that decide how long the engine measures, each with its reason.

They trade a run's length against its precision. After changing one, run tests/engine, and repeat the measurements in
docs/measurements.md. The constants of the statistical tests are in results/statistics.py. `engine.py` explains the
terms pair, visit, round and block.
"""

# How a pair of processes spends its time.

MEASURING_PER_START = 1.5
"""A pair measures for this many times as long as it took to start, so that starting does not fill the run."""
MAX_VISITS = 4
"""The most visits to one comparison in one pair. More would all share the bias of the same processes."""
MAX_REPEATED_VISIT_SECONDS = 1.0
"""A disturbed first visit is repeated in the same pair only if it took less than this, so that a repeat is cheap."""
TIMING_PER_SETUP = 0.5
"""A visit is timed for at least this share of its set-up time, or most of the run would go to set-ups."""

# How many pairs a comparison gets.

HARD_PAIR_LIMIT_FACTOR = 4
"""A comparison ends after this many times `--max-pairs`. That also counts disturbed pairs, which gave no time."""
SPARE_PAIRS = 12
"""Where a fixed number of pairs is asked for, this many more may be started to replace disturbed ones."""
MIN_PROCESSES_ALONE = 3
"""A case with nothing to compare it with gets at least this many processes, since two give a very wide interval."""
MAX_PROCESSES_ALONE = 8
"""Such a case gets no more than this many, because no verdict depends on its precision."""
MEMORY_DOUBT_PAIRS = 8
"""If peak memory is undecided after this many pairs, other cases probably affect it, and it is measured alone."""
GUARD_RISK_SHARE = 0.1
"""The guards, such as memory, together get this share of a comparison's risk. They are far less noisy than time."""
TYPICAL_PAIRS = 8
"""The estimate of the time left assumes that a case is decided after this many pairs."""
PROGRESS_SAMPLE_SIZE = 50
"""That estimate averages this many cases, so that it stays cheap in a large suite."""

# The length of a visit, for each variant.

MIN_VISIT_SECONDS = 0.004
"""An ordinary visit lasts at least this long, which is a few of the shortest blocks."""
MAX_VISIT_SECONDS = 5.0
"""No visit is planned to be longer, so that one case cannot hold up a suite."""
VISITS_PER_TIMEOUT = 5
"""The longest visit fits this many times into `--timeout`, because a verdict needs five pairs."""
VISITS_PER_MAX_TIME = 3
"""The longest visit fits this many times into a variant's share of `--max-time`, so that every case gets a turn."""
ORDINARY_VISITS_PER_LIMIT = 5
"""An ordinary visit is this many times shorter than the limit, which leaves room for warm-up and slow calls."""
LONG_VISIT_CALLS = 32
"""No verdict is given before one process has made this many calls in a row, time allowing.

A shorter run of calls would miss a cost that comes only now and then, such as a flush or a garbage collection.
"""
LONG_VISIT_SECONDS = 0.3
"""The long visit to a fast case lasts up to this long, so that it also meets slow calls that are rarer."""
LONG_VISITS_TOTAL_SECONDS = 0.6
"""All the cases of a suite share this much time for that purpose, so that a large suite stays quick."""
MAX_SAMPLES = 2000
"""A long visit keeps about this many samples unless slow calls need more. This bounds the size of a saved run."""
MAX_ORDINARY_SAMPLES = MAX_SAMPLES / 4
"""The same limit for an ordinary visit. It is lower because a case has many of them."""
OVERRUN_FACTOR = 4
"""A visit whose times have not settled ends after this many times its planned length, or at its limit if later."""

# Rounds and blocks.

FAST_CALL_SECONDS = 0.02
"""A shorter call can be spoilt by one interruption, and is cheap to repeat, so its visits get the most rounds."""
SLOW_CALL_SECONDS = 1.0
"""A longer call averages out short noise by itself, and is costly enough that each call saved matters."""
BLOCKS_PER_VISIT = 8
"""A visit is cut into about this many blocks, so that the variants alternate several times."""
MIN_BLOCK_SECONDS = 1.5e-3
"""In a shorter block, switching between the processes would take much of the time."""
MAX_BLOCK_SECONDS = 1e-2
"""In a longer block, the machine's speed could change between one variant's turn and the next."""
MAX_BLOCK_SAMPLES = MAX_SAMPLES / 16
"""A block of very fast calls is held to this many samples, so that their visits still have several rounds."""
MIN_BLOCK_SHARE = 0.25
"""Beside a far slower variant, a block lasts this share of that one's call, or the visit would need many rounds."""
BLOCK_JITTER = (0.8, 1.25)
"""Each round is scaled by a random factor in this range, or blocks might fall in step with the work's own period."""
LAST_BLOCKS_SHARE = 0.6
"""Near the end of a visit, a block makes this share of the missing calls, because rounds come in twos."""
MIN_BLOCK_SCALE = 0.25
"""Those last blocks keep at least this share of the usual length, so that they do not become too short."""
BATCH_BELOW_SECONDS = 5e-6
"""Calls shorter than this are timed in batches, because reading the clock would be a visible part of each."""
BATCH_SECONDS = 5e-5
"""A batch lasts this long, which makes the clock's own cost about a thousandth of it."""
SIMILAR_SPEED_FACTOR = 10
"""Variants within this factor of the slowest make the same calls, so that their state keeps in step."""
RECENT_ROUNDS = 5
"""The time of a call is estimated from this many recent rounds, so that the estimate follows a warm-up."""
REVIEW_SPACING = 8
"""After n rounds, the next review comes n / 8 rounds later, because each review reads all the rounds."""
MIN_CALL_SECONDS = 1e-9
"""Shorter times are raised to this for planning, which divides by them."""

# Warm-up.

SETTLED_FACTOR = 1.05
"""Warm-up ends once a round is within this factor of the last rounds. A tighter limit would wait on noise."""
MIN_SETTLED_ROUNDS = 3
"""The settled level is the median of at least this many rounds, so that one outlier cannot set it."""
SETTLED_ROUNDS_DIVISOR = 4
"""In a longer visit, that level is the median of the last quarter of the rounds."""
RECENT_WARM_UPS = 2
"""A visit allows for the longest of this many recent warm-ups, so that one unusual warm-up is soon forgotten."""
WARM_UP_MARGIN = 1.5
"""A visit allows for this many times as many warm-up calls, so that it sees the level after them."""
NO_WARM_UP_SPREAD = 1.03
"""If a slow case's first call is within this factor of its later ones, later visits time the first call alone."""
DOMINANT_SETUP_SECONDS = 0.01
"""A set-up before each call that takes longer than this makes a search for warm-up and slow calls too costly."""
DOMINANT_SETUP_FACTOR = 3
"""That holds only if set-up and call together take this many times the call, so that set-up is most of the time."""

# Occasional slow calls, such as flushes.

MIN_SAMPLES_FOR_SLOW_CALLS = 3
"""With fewer samples, the median cannot tell which of them is the unusual one."""
SLOW_CALL_EXCESS = 0.25
"""A call counts as slow only if it exceeds the median by this share, so that jitter in steady work does not count."""
SLOW_CALL_DEVIATIONS = 8
"""It must also exceed it by this many median absolute deviations, so that the tail of noisy work does not count."""
MAX_IGNORED_SLOW_SHARE = 0.01
"""Slow calls are ignored while they add less than this to the mean, or less than half the threshold if lower."""
HEAVY_SLOW_SHARE = 0.04
"""Above this share of the time, one slow call more or less in a visit would show in its mean."""
PERIODS_PER_VISIT = 1.25
"""A visit covers this many periods between slow calls, so that it meets at least one."""
HEAVY_PERIODS_PER_VISIT = 4
"""With heavy slow calls it covers this many, so that one more or less matters less."""
PERIOD_JITTER = (1, 1.25)
"""That length is scaled by a random factor in this range, so that it is not always the same part of a period."""
STALL_HORIZON = 2.5
"""A slow call that does not recur within this many long visits is taken for a stall of the machine."""

# Other processes on the machine.

BLOCKED_ROUNDS = 4
"""This many disturbed rounds in a row mean that another process has taken the core for a while."""
BLOCKED_SECONDS = 0.03
"""A blocked visit is abandoned once it has lost this long, because a later visit is more likely to be quiet."""
DISTURBED_PER_PLANNED = 2
"""Any other visit is abandoned once it has lost this many times its planned length, plus the next constant."""
DISTURBED_GRACE_SECONDS = 0.01
"""This margin keeps a very short visit from being abandoned after one interruption."""
DISTURBED_FIRST_CALL_FACTOR = 3
"""A disturbed first call that takes this many times the usual shows that the case is sensitive to a busy machine."""
NEVER_QUIET_RATIO = 3
"""Disturbed samples start to count once disturbed visits outnumber quiet ones by more than this factor."""
NEVER_QUIET_VISITS = 12
"""That also takes this many disturbed visits, so that a short burst of other work does not cause it."""
NEVER_QUIET_SECONDS = 10
"""For a slow case, this much time lost to disturbed visits is enough instead."""
QUIET_WAIT_SECONDS = 1.0
"""A sensitive case waits this long for other processes to finish, which is enough for a short burst."""
MAX_FAILED_WAITS = 3
"""After this many waits in a row have failed, the machine is taken to be always busy, and waiting stops."""

# Checking outputs.

OUTPUT_CHECK_PAIRS = 2
"""Outputs are compared in this many pairs. The second has another seed, which shows which outputs are random."""
RESULTS_TO_CONFIRM_DIFFERENCE = 7
"""A difference is believed after this many results. A fair coin gives seven alike less than twice in a hundred."""
MAX_DIFFERENCES = 100_000
"""One comparison of outputs stops after this many differences, which bounds its time and memory."""

# Memory.

LARGE_CASE_BYTES = 64 << 20
"""A case that needs less never makes the variants run one at a time, which would cost more than it saves."""
MEMORY_HEADROOM = 1.2
"""Each other variant is assumed to need this many times the first one's memory, in case it needs more."""
