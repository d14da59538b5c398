"""Decides whether a comparison's variants give the same results, and sees that they get the same inputs.

Results are compared in the first pair of processes. Unless all are alike, the second pair repeats the calls under
another seed, which shows what is random. A difference is looked at in further pairs before it is believed.
Large tensors stay in their workers for as long as their checksums agree.
"""

import logging
import pickle
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from abreast.engine import constants
from abreast.engine.comparison import Comparison, Variant
from abreast.engine.output_diff import Differences, RandomOutputs, compare_outputs, diff_outputs, random_inputs
from abreast.engine.pool import WorkerFailed
from abreast.engine.visit import Visit
from abreast.results.row import Agreement
from abreast.worker.protocol import CapturedOutputs, SharedInputs, Snapshot

logger = logging.getLogger(__name__)

type _Captures = dict[Variant, CapturedOutputs]


class _Coverage(NamedTuple):
    """How much of a variant's output could be compared."""

    has_values: bool
    opaque_types: tuple[str, ...]
    gaps: tuple[str, ...] = ()  # a sentence for each other thing that could not be compared


@dataclass
class _VariantRecord:
    """What the pairs so far have shown about one variant's outputs."""

    against_baseline: Differences = field(default_factory=dict)
    against_reference: Differences = field(default_factory=dict)
    random_outputs: RandomOutputs = field(default_factory=RandomOutputs)
    has_reference: bool = False
    first_submodule: str | None = None  # the first whose output differs, or "" if none does
    coverage: _Coverage | None = None  # None if there is nothing to compare it with


class OutputCheck:
    def __init__(self, comparison: Comparison, file_stem: Path, is_smoke_test: bool) -> None:
        """Results and inputs are kept for later pairs in files named after `file_stem`."""
        self._comparison = comparison
        self._file_stem = file_stem
        self._is_smoke_test = is_smoke_test
        self._records: defaultdict[Variant, _VariantRecord] = defaultdict(_VariantRecord)
        self._pairs_checked = 0
        self._baseline_results = 0
        self._all_calls_agree = False
        # A benchmark's own variants seldom agree to the last bit, so checksums would be of no use for them.
        self._uses_checksums = comparison.runs_same_benchmark or len(comparison.variants) == 1
        self._checksums: Snapshot | None = None  # what every call has given so far

    @property
    def is_needed(self) -> bool:
        """Whether the next pair should check the outputs."""
        if self._comparison.only_needs_timing:
            return False
        if any(variant.outputs == "differ" for variant in self._comparison.running):
            return self._baseline_results < constants.RESULTS_TO_CONFIRM_DIFFERENCE
        has_values = any(record.coverage and record.coverage.has_values for record in self._records.values())
        if has_values and not self._is_smoke_test and not self._all_calls_agree:
            return self._pairs_checked < constants.OUTPUT_CHECK_PAIRS
        return self._pairs_checked == 0

    def run(self, visit: Visit) -> bool:
        """Open every variant and judge its output. Return whether the variants, which stay open, are fit for timing."""
        comparison = self._comparison
        captures = {
            variant: self._capture(visit, variant, checksums_only=self._uses_checksums)
            for variant in comparison.running
        }
        if self._checksums_differ(captures):
            # These processes have made their first call, which may be the wrong one, so the next pair starts over.
            self._start_over_with_whole_tensors()
            return False

        baseline = comparison.baseline
        if baseline and self._pairs_checked == 0 and comparison.may_share_inputs and not comparison.shared_inputs:
            captures = self._equalise_inputs(visit, baseline, captures)
        self._record_pair(captures)

        for variant in captures:
            variant.outputs, variant.outputs_reason = self._agreement(variant)
            variant.may_be_random = self._baseline_results < 2
        if baseline and captures[baseline].has_modules:
            self._name_first_submodules(visit, baseline, list(captures))
        if baseline and baseline.outputs == "unchecked":
            _judge_baseline_by_others(baseline, list(captures))
        if not self.is_needed:
            for variant in captures:
                self._result_file(variant).unlink(missing_ok=True)
        return True

    # Capturing outputs.

    def _capture(
        self, visit: Visit, variant: Variant, *, checksums_only: bool = False, shared_inputs: SharedInputs | None = None
    ) -> CapturedOutputs:
        is_first_pair = self._pairs_checked == 0
        opened = visit.open(
            variant,
            measure_memory=True,
            check=True,
            check_second_call=not (is_first_pair and self._is_smoke_test),
            checksums_only=checksums_only,
            probe_setup=is_first_pair and not self._is_smoke_test,
            seed=self._pairs_checked,
            shared_inputs=shared_inputs,
        )
        assert opened.captured
        return opened.captured

    def _checksums_differ(self, captures: _Captures) -> bool:
        results = [capture.result for capture in captures.values()]
        checksums = self._checksums or next((result for result in results if result.has_checksums_only), None)
        return checksums is not None and any(result != checksums for result in results)

    def _start_over_with_whole_tensors(self) -> None:
        logger.info("%s has outputs whose checksums differ, so the next pair compares values.", self._comparison.id)
        self._uses_checksums = False
        self._checksums = None
        self._pairs_checked = 0
        self._baseline_results = 0

    # Giving all variants the same inputs.

    def _equalise_inputs(self, visit: Visit, baseline: Variant, captures: _Captures) -> _Captures:
        """Where set-ups made different inputs, hand out the baseline's, unless each variant needs its own form.

        Return the captures that belong to the inputs with which the variants are left open.
        """
        if not any(_inputs_differ(captures[baseline], capture) for capture in captures.values()):
            return captures
        file = self._file_stem.with_suffix(".inputs")
        file.unlink(missing_ok=True)
        # The first worker to find the file missing writes its inputs there.
        baseline_again = self._capture(visit, baseline, shared_inputs=SharedInputs(str(file)))
        shared_inputs = SharedInputs(str(file), random_inputs(captures[baseline], baseline_again))
        agreed_before = self._outputs_agree(baseline, captures)

        if shared_inputs.random or self._comparison.runs_same_benchmark or not agreed_before:
            others = [variant for variant in captures if variant is not baseline]
            shared_captures = {baseline: baseline_again}
            try:
                for variant in others:
                    shared_captures[variant] = self._capture(visit, variant, shared_inputs=shared_inputs)
            except WorkerFailed as error:
                visit.recover(error.slot)
            else:
                changed = [
                    variant for variant in captures if shared_captures[variant].inputs != captures[variant].inputs
                ]
                if changed and (not agreed_before or self._outputs_agree(baseline, shared_captures)):
                    self._adopt(shared_inputs, [variant for variant in changed if variant is not baseline])
                    return shared_captures
            captures = {variant: self._capture(visit, variant) for variant in captures}
        file.unlink()
        return captures

    def _adopt(self, shared_inputs: SharedInputs, changed_variants: list[Variant]) -> None:
        logger.info("%s runs on the baseline's inputs, because its set-ups make different ones.", self._comparison.id)
        self._comparison.shared_inputs = shared_inputs
        if not shared_inputs.random:  # Random inputs are expected to differ, and need no note.
            for variant in changed_variants:
                variant.add_note(
                    "inputs-replaced", "This variant's set-up makes other inputs, so it was given the baseline's."
                )

    def _outputs_agree(self, baseline: Variant, captures: _Captures) -> bool:
        return not any(self._diff_with_baseline(variant, captures[baseline], captures[variant]) for variant in captures)

    # Comparing.

    def _record_pair(self, captures: _Captures) -> None:
        """Add what this pair's outputs show to each variant's record."""
        baseline = self._comparison.baseline
        first_capture = next(iter(captures.values()))
        self._uses_checksums = first_capture.result.has_checksums_only
        self._checksums = first_capture.result if self._uses_checksums else None

        for variant, capture in captures.items():
            self._compare(variant, capture, captures[baseline] if baseline else None)
        any_differ = any(record.against_baseline or record.against_reference for record in self._records.values())
        all_repeat = all(capture.repeats for capture in captures.values())
        self._all_calls_agree = self._pairs_checked == 0 and all_repeat and not any_differ
        if not self._all_calls_agree:
            for variant, capture in captures.items():
                if self._records[variant].coverage and (variant is baseline or capture.reference):
                    self._learn_randomness(variant, capture.result)

        self._pairs_checked += 1
        self._baseline_results += 2 if first_capture.repeats else 1

    def _diff_with_baseline(self, variant: Variant, baseline: CapturedOutputs, capture: CapturedOutputs) -> Differences:
        """Revisions must keep their dtypes, but a benchmark's variants may differ in them."""
        return diff_outputs(
            variant.case, baseline.result, capture.result, same_dtype=self._comparison.runs_same_benchmark
        )

    def _compare(self, variant: Variant, capture: CapturedOutputs, baseline: CapturedOutputs | None) -> None:
        """Compare a variant's output with its reference and with the baseline's. A path keeps its first difference."""
        comparison = self._comparison
        record = self._records[variant]
        results = [capture.result]
        compared = []
        if capture.reference:
            results.append(capture.reference)
            record.has_reference = True
            compared.append(compare_outputs(variant.case, capture.reference, capture.result, same_dtype=False))
            record.against_reference = compared[-1].differences | record.against_reference
        if baseline and variant is not comparison.baseline:
            results.append(baseline.result)
            same_dtype = comparison.runs_same_benchmark
            compared.append(compare_outputs(variant.case, baseline.result, capture.result, same_dtype=same_dtype))
            record.against_baseline = compared[-1].differences | record.against_baseline

        if compared:
            opaque_types = {name for result in results for name in result.opaque}
            gaps = tuple(gap for item in compared for gap in item.gaps)
            record.coverage = _Coverage(any(item.has_values for item in compared), tuple(sorted(opaque_types)), gaps)
        elif baseline and len(comparison.running) > 1:  # This is the baseline, which the others are compared with.
            record.coverage = _Coverage(capture.result.has_values, capture.result.opaque)

    def _result_file(self, variant: Variant) -> Path:
        return self._file_stem.with_suffix(f".{variant.slot}")

    def _learn_randomness(self, variant: Variant, result: Snapshot) -> None:
        """Compare a result with the same variant's from an earlier pair, and store the parts that are new.

        A part may first appear in a later pair, because a smoke test's first pair makes no second call.
        """
        path = self._result_file(variant)
        earlier = result._replace(parts={})
        if self._pairs_checked and path.exists():
            with path.open("rb") as file:
                earlier = pickle.load(file)
        self._records[variant].random_outputs.learn(variant.case, earlier, result)
        if result.parts.keys() - earlier.parts.keys():
            with path.open("wb") as file:
                pickle.dump(result._replace(parts=result.parts | earlier.parts), file, protocol=5)

    # The verdict.

    def _agreement(self, variant: Variant) -> tuple[Agreement, str | None]:
        """Return whether the variant's outputs are right, and the reason to show."""
        baseline = self._comparison.baseline
        record = self._records[variant]
        # Only the baseline can show that an output is random, or a change that made it random would pass.
        random_outputs = self._records[baseline or variant].random_outputs
        against_reference = random_outputs.unexplained(record.against_reference)
        if baseline is None:  # It has failed since, but what differed from it still counts.
            against_baseline = list(record.against_baseline.values())
        elif baseline.outputs == "differ" and record.has_reference and not against_reference:
            against_baseline = []  # The baseline is the one that is wrong.
        else:
            against_baseline = random_outputs.unexplained(record.against_baseline)

        if against_baseline:
            return "differ", str(against_baseline[0])
        if against_reference:
            return "differ", f"against the reference, {against_reference[0]}"
        if record.coverage is None or (variant is baseline and not record.has_reference):
            return "unchecked", "There is no other side and no reference to compare with."
        if paths := random_outputs.paths:
            return "unchecked", f"The baseline disagrees with itself from run to run, so {paths[0]} is random."
        if record.coverage.opaque_types:
            return "unchecked", f"Objects of type {', '.join(record.coverage.opaque_types)} cannot be compared."
        if record.coverage.gaps:
            return "unchecked", record.coverage.gaps[0]
        if not record.coverage.has_values:
            return "unchecked", "The work returns nothing, and changes no state that abreast can see."
        return "match", None

    def _name_first_submodules(self, visit: Visit, baseline: Variant, variants: list[Variant]) -> None:
        """Add to the reason of each variant that differs the first torch submodule whose output does."""
        differing = [variant for variant in variants if variant.outputs == "differ" and variant is not baseline]
        expected = None
        for variant in differing:
            record = self._records[variant]
            if record.first_submodule is None and visit.is_open(baseline) and self._may_trace(record):
                expected = expected or visit.submodule_outputs(baseline)
                differences = diff_outputs(variant.case, expected, visit.submodule_outputs(variant))
                record.first_submodule = next(iter(differences), "")
            if record.first_submodule:
                sentence = f"The first submodule whose output differs is {record.first_submodule}."
                variant.outputs_reason = f"{variant.outputs_reason}. {sentence}"

    def _may_trace(self, record: _VariantRecord) -> bool:
        """Return whether the first output itself differs, and is known not to be random."""
        is_output = any(re.match(r"output(\[|\.|$)", path) for path in record.against_baseline)
        return is_output and self._baseline_results >= 2


def _inputs_differ(baseline: CapturedOutputs, capture: CapturedOutputs) -> bool:
    """Return whether an argument that both have differs."""
    return any(capture.inputs.get(name, checksum) != checksum for name, checksum in baseline.inputs.items())


def _judge_baseline_by_others(baseline: Variant, variants: list[Variant]) -> None:
    """Let an unchecked baseline match if another variant matches it, or else share the next variant's reason."""
    if any(variant.outputs == "match" for variant in variants):
        baseline.outputs = "match"
        baseline.outputs_reason = None
    elif len(variants) > 1:
        other = variants[1]
        baseline.outputs_reason = other.outputs_reason if other.outputs == "unchecked" else None
