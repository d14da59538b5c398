"""Decides whether a comparison's variants give the same results, and sees that they get the same inputs.

Results are compared in the first pair of processes. Unless all are alike, the second pair repeats the calls under
another seed, which shows what is random. A difference is looked at in further pairs before it is believed.
Large tensors stay in their workers for as long as their checksums agree.
"""

import itertools
import pickle
from collections import defaultdict
from pathlib import Path
from typing import Any

from abreast.common.notes import Note
from abreast.engine.comparison import Comparison, Variant
from abreast.engine.pool import WorkerFailed
from abreast.engine.visit import Visit
from abreast.results.outputs import Difference, Tolerance, differences
from abreast.worker.protocol import CapturedOutputs, SharedInputs, Snapshot

_PAIRS = 2
_RESULTS_IF_DIFFERENT = 7  # a tossed coin gives so many alike less than twice in a hundred
_MAX_DIFFERENCES = 100_000


class OutputCheck:
    def __init__(self, comparison: Comparison, stem: Path, once: bool) -> None:
        """Results and inputs wait for later pairs in files named after `stem`. `once` is for a smoke test."""
        self._comparison, self._stem, self._once = comparison, stem, once
        self._pairs = self._results = 0
        self._is_plain = False  # every call so far gave the same
        self._random: defaultdict[Variant, dict[str, bool]] = defaultdict(dict)  # path -> its structure varies too
        self._against_baseline: defaultdict[Variant, dict[str, Difference]] = defaultdict(dict)
        self._against_reference: defaultdict[Variant, dict[str, Difference]] = defaultdict(dict)
        self._compared: dict[Variant, Snapshot] = {}  # without its parts
        self._has_reference: set[Variant] = set()
        self._may_abridge = (
            comparison.revisions or len(comparison.variants) == 1
        )  # variants seldom agree to the last bit
        self._abridged: Snapshot | None = None  # what every call has given so far

    @property
    def wanted(self) -> bool:
        if self._comparison.is_checked:
            return False
        if any(variant.outputs == "differ" for variant in self._comparison.running):
            return self._results < _RESULTS_IF_DIFFERENT
        has_values = any(snapshot.has_values for snapshot in self._compared.values())
        return self._pairs < (_PAIRS if has_values and not (self._once or self._is_plain) else 1)

    def run(self, visit: Visit) -> bool:
        """Open every variant and judge its output. Return whether the variants, which stay open, are fit for timing."""
        comparison = self._comparison
        found = {variant: self._examine(visit, variant, abridge=self._may_abridge) for variant in comparison.running}
        if self._checksums_differ([seen.result for seen in found.values()]):
            # Start over in the next pair. These processes have had their first call, which may be the wrong one.
            self._may_abridge, self._abridged, self._pairs, self._results = False, None, 0, 0
            return False
        if (baseline := comparison.baseline) and not self._pairs and not comparison.sharing and comparison.may_share:
            found = self._equalise_inputs(visit, baseline, found)
        first = next(iter(found.values())).result
        self._may_abridge, self._abridged = first.is_abridged, first if first.is_abridged else None
        for variant, evidence in found.items():
            self._compare(variant, evidence, found[baseline] if baseline else None)
        differs = any([*self._against_baseline.values(), *self._against_reference.values()])
        self._is_plain = not (self._pairs or differs) and all(seen.repeats for seen in found.values())
        for variant, seen in found.items():
            if not self._is_plain and variant in self._compared and (variant is baseline or seen.reference):
                self._watch_for_randomness(variant, seen.result)
        self._pairs += 1
        self._results += 1 + next(iter(found.values())).repeats
        for variant in found:
            self._conclude(variant)
            variant.may_be_random = self._results < 2
        if baseline and baseline.outputs == "unchecked":
            if any(variant.outputs == "match" for variant in found):
                baseline.outputs, baseline.outputs_reason = "match", None
            elif len(found) > 1:
                other = list(found)[1]
                baseline.outputs_reason = other.outputs_reason if other.outputs == "unchecked" else None
        for variant in found if not self.wanted else ():
            self._file(variant).unlink(missing_ok=True)
        return True

    def _checksums_differ(self, results: list[Snapshot]) -> bool:
        abridged = self._abridged or next((result for result in results if result.is_abridged), None)
        return abridged is not None and any(result != abridged for result in results)

    def _examine(self, visit: Visit, variant: Variant, **options: Any) -> CapturedOutputs:
        opened = visit.open(
            variant,
            check=True,
            recheck=bool(self._pairs) or not self._once,
            probe=not (self._pairs or self._once),
            measure_memory=True,
            seed=self._pairs,
            **options,
        )
        assert opened.captured
        return opened.captured

    def _file(self, variant: Variant) -> Path:
        return self._stem.with_suffix(f".{variant.slot}")

    def _differences(
        self, variant: Variant, expected: Snapshot, actual: Snapshot, same_dtype: bool
    ) -> list[Difference]:
        tolerance = Tolerance(variant.case.rtol, variant.case.atol, same_dtype)
        return list(itertools.islice(differences(expected, actual, tolerance), _MAX_DIFFERENCES))

    def _agree(self, baseline: Variant, found: dict[Variant, CapturedOutputs]) -> bool:
        expected, strict = found[baseline].result, self._comparison.revisions
        return not any(self._differences(variant, expected, seen.result, strict) for variant, seen in found.items())

    def _equalise_inputs(
        self, visit: Visit, baseline: Variant, own: dict[Variant, CapturedOutputs]
    ) -> dict[Variant, CapturedOutputs]:
        """Where set-ups made different inputs, hand out the baseline's, unless each variant needs its own form."""
        comparison, given = self._comparison, own[baseline].inputs
        if all(seen.inputs.get(name, given[name]) == given[name] for seen in own.values() for name in given):
            return own
        sharing = SharedInputs(str(self._stem.with_suffix(".inputs")))
        Path(sharing.path).unlink(missing_ok=True)
        shared = {baseline: self._examine(visit, baseline, sharing=sharing)}
        random = tuple(name for name in given if shared[baseline].inputs.get(name) != given[name])
        agreed = self._agree(baseline, own)
        if random or comparison.revisions or not agreed:
            sharing = sharing._replace(random=random)
            try:
                shared |= {
                    variant: self._examine(visit, variant, sharing=sharing)
                    for variant in own
                    if variant is not baseline
                }
            except WorkerFailed as failed:
                visit.recover(failed.slot)
            else:
                changed = [variant for variant in own if shared[variant].inputs != own[variant].inputs]
                if changed and (not agreed or self._agree(baseline, shared)):
                    comparison.sharing = sharing
                    for variant in set(changed) - {baseline} if not random else ():  # random inputs are no news
                        variant.notes[
                            Note("inputs-replaced", "Its set-up makes other inputs, so it was given the baseline's.")
                        ] = None
                    return shared
            own = {variant: self._examine(visit, variant) for variant in own}
        Path(sharing.path).unlink()
        return own

    def _compare(self, variant: Variant, seen: CapturedOutputs, baseline: CapturedOutputs | None) -> None:
        comparison = self._comparison
        if seen.reference:
            self._has_reference.add(variant)
            found = self._differences(variant, seen.reference, seen.result, False)
            self._against_reference[variant] = {d.path: d for d in found} | self._against_reference[variant]
        others = [seen.reference] if seen.reference else []
        if baseline and variant is not comparison.baseline:
            others.append(baseline.result)
            found = self._differences(variant, baseline.result, seen.result, comparison.revisions)
            if comparison.revisions and (kept := set(baseline.overwritten) - set(seen.overwritten)):
                variant.notes[Note("stopped-writing", f"It no longer writes to {min(kept)}, as the baseline does.")] = (
                    None
                )
            if comparison.revisions and (new := set(seen.overwritten) - set(baseline.overwritten)):
                variant.notes[
                    Note("started-writing", f"It now writes to {min(new)}, which the baseline leaves alone.")
                ] = None
            self._against_baseline[variant] = {d.path: d for d in found} | self._against_baseline[variant]
        elif len(comparison.running) > 1 and baseline:
            self._compared[variant] = seen.result._replace(parts={})
        if others:
            has_values = seen.result.has_values and any(other.has_values for other in others)
            opaque = {kind for snapshot in (seen.result, *others) for kind in snapshot.opaque}
            self._compared[variant] = Snapshot({}, has_values, tuple(sorted(opaque)))

    def _watch_for_randomness(self, variant: Variant, result: Snapshot) -> None:
        """A part may come late: a smoke test's first pair makes no second call."""
        earlier = result._replace(parts={})
        if self._pairs and self._file(variant).exists():
            with self._file(variant).open("rb") as file:
                earlier = pickle.load(file)
        for difference in self._differences(variant, earlier, result, True):
            known = self._random[variant].get(difference.path, False)
            self._random[variant][difference.path] = known or difference.structural
        if result.parts.keys() - earlier.parts.keys():
            with self._file(variant).open("wb") as file:
                pickle.dump(result._replace(parts=result.parts | earlier.parts), file, protocol=5)

    def _conclude(self, variant: Variant) -> None:
        baseline = self._comparison.baseline
        noise = self._random[baseline] if baseline else {}
        own_noise = noise if baseline and variant is not baseline else self._random[variant]
        wrong = beyond(own_noise, self._against_reference[variant])
        changed = beyond(noise, self._against_baseline[variant])
        if changed and baseline and variant in self._has_reference and not wrong and baseline.outputs == "differ":
            changed = []  # the baseline is the one that is wrong
        compared = self._compared.get(variant)
        variant.outputs, variant.outputs_reason = "unchecked", None
        if wrong or changed:
            variant.outputs = "differ"
            variant.outputs_reason = str(changed[0]) if changed else f"against the reference, {wrong[0]}"
        elif compared is None or (variant is baseline and variant not in self._has_reference):
            variant.outputs_reason = "There is no other side and no reference to compare with."
        elif own_noise:
            variant.outputs_reason = (
                f"The baseline disagrees with itself from run to run, so {next(iter(own_noise))} is random."
            )
        else:
            variant.outputs = "match" if compared.has_values else "unchecked"
            if compared.opaque:
                variant.outputs_reason = f"Objects of type {', '.join(compared.opaque)} cannot be compared."
            elif not compared.has_values:
                variant.outputs_reason = "The work returns nothing."


def beyond(noise: dict[str, bool], found: dict[str, Difference]) -> list[Difference]:
    """The differences that randomness does not explain. Random values do not excuse another shape."""
    shifting = tuple(f"{path}[" for path, structural in noise.items() if structural)
    return [
        difference
        for path, difference in found.items()
        if not (path in noise and (noise[path] or not difference.structural)) and not path.startswith(shifting)
    ]
