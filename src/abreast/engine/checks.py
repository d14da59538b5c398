"""Decides whether a contest's lanes give the same results, and sees that they get the same inputs.

Results are compared in the first pair of processes. Unless all are alike, the second pair repeats the calls under
another seed, which shows what is random. A difference is looked at in further pairs before it is believed.
Large tensors stay in their workers for as long as their checksums agree.
"""

import itertools
import pickle
from collections import defaultdict
from pathlib import Path
from typing import Any

from abreast.engine.contest import Contest, Lane
from abreast.engine.crew import Failed
from abreast.engine.visit import Visit
from abreast.results.outputs import Difference, Tolerance, differences
from abreast.worker.protocol import Evidence, Sharing, Snapshot

_PAIRS = 2
_RESULTS_IF_DIFFERENT = 7  # a tossed coin gives so many alike less than twice in a hundred
_MAX_DIFFERENCES = 100_000


class Check:
    def __init__(self, contest: Contest, stem: Path, once: bool) -> None:
        """Results and inputs wait for later pairs in files named after `stem`. `once` is for a smoke test."""
        self._contest, self._stem, self._once = contest, stem, once
        self._pairs = self._results = 0
        self._is_plain = False  # every call so far gave the same
        self._random: defaultdict[Lane, dict[str, bool]] = defaultdict(dict)  # path -> its structure varies too
        self._against_baseline: defaultdict[Lane, dict[str, Difference]] = defaultdict(dict)
        self._against_reference: defaultdict[Lane, dict[str, Difference]] = defaultdict(dict)
        self._compared: dict[Lane, Snapshot] = {}  # without its parts
        self._has_reference: set[Lane] = set()
        self._may_abridge = contest.revisions or len(contest.lanes) == 1  # variants seldom agree to the last bit
        self._abridged: Snapshot | None = None  # what every call has given so far

    @property
    def wanted(self) -> bool:
        if self._contest.is_checked:
            return False
        if any(lane.outputs == "differ" for lane in self._contest.running):
            return self._results < _RESULTS_IF_DIFFERENT
        has_values = any(snapshot.has_values for snapshot in self._compared.values())
        return self._pairs < (_PAIRS if has_values and not (self._once or self._is_plain) else 1)

    def run(self, visit: Visit) -> bool:
        """Open every lane and judge what it gives. The lanes stay open, and are fit for timing if this is true."""
        contest = self._contest
        found = {lane: self._examine(visit, lane, abridge=self._may_abridge) for lane in contest.running}
        if self._checksums_differ([seen.result for seen in found.values()]):
            # Start over in the next pair. These processes have had their first call, which may be the wrong one.
            self._may_abridge, self._abridged, self._pairs, self._results = False, None, 0, 0
            return False
        if (baseline := contest.baseline) and not self._pairs and not contest.sharing and contest.may_share:
            found = self._equalise_inputs(visit, baseline, found)
        first = next(iter(found.values())).result
        self._may_abridge, self._abridged = first.is_abridged, first if first.is_abridged else None
        for lane, evidence in found.items():
            self._compare(lane, evidence, found[baseline] if baseline else None)
        differs = any([*self._against_baseline.values(), *self._against_reference.values()])
        self._is_plain = not (self._pairs or differs) and all(seen.repeats for seen in found.values())
        for lane, seen in found.items():
            if not self._is_plain and lane in self._compared and (lane is baseline or seen.reference):
                self._watch_for_randomness(lane, seen.result)
        self._pairs += 1
        self._results += 1 + next(iter(found.values())).repeats
        for lane in found:
            self._conclude(lane)
            lane.may_be_random = self._results < 2
        if baseline and baseline.outputs == "unchecked":
            if any(lane.outputs == "match" for lane in found):
                baseline.outputs, baseline.outputs_reason = "match", None
            elif len(found) > 1:
                other = list(found)[1]
                baseline.outputs_reason = other.outputs_reason if other.outputs == "unchecked" else None
        for lane in found if not self.wanted else ():
            self._file(lane).unlink(missing_ok=True)
        return True

    def _checksums_differ(self, results: list[Snapshot]) -> bool:
        abridged = self._abridged or next((result for result in results if result.is_abridged), None)
        return abridged is not None and any(result != abridged for result in results)

    def _examine(self, visit: Visit, lane: Lane, **options: Any) -> Evidence:
        opened = visit.open(
            lane,
            check=True,
            recheck=bool(self._pairs) or not self._once,
            probe=not (self._pairs or self._once),
            weigh=True,
            seed=self._pairs,
            **options,
        )
        assert opened.evidence
        return opened.evidence

    def _file(self, lane: Lane) -> Path:
        return self._stem.with_suffix(f".{lane.slot}")

    def _differences(self, lane: Lane, expected: Snapshot, actual: Snapshot, same_dtype: bool) -> list[Difference]:
        tolerance = Tolerance(lane.case.rtol, lane.case.atol, same_dtype)
        return list(itertools.islice(differences(expected, actual, tolerance), _MAX_DIFFERENCES))

    def _agree(self, baseline: Lane, found: dict[Lane, Evidence]) -> bool:
        expected, strict = found[baseline].result, self._contest.revisions
        return not any(self._differences(lane, expected, seen.result, strict) for lane, seen in found.items())

    def _equalise_inputs(self, visit: Visit, baseline: Lane, own: dict[Lane, Evidence]) -> dict[Lane, Evidence]:
        """Where set-ups made different inputs, hand out the baseline's, unless each lane needs its own form."""
        contest, given = self._contest, own[baseline].inputs
        if all(seen.inputs.get(name, given[name]) == given[name] for seen in own.values() for name in given):
            return own
        sharing = Sharing(str(self._stem.with_suffix(".inputs")))
        Path(sharing.path).unlink(missing_ok=True)
        shared = {baseline: self._examine(visit, baseline, sharing=sharing)}
        random = tuple(name for name in given if shared[baseline].inputs.get(name) != given[name])
        agreed = self._agree(baseline, own)
        if random or contest.revisions or not agreed:
            sharing = sharing._replace(random=random)
            try:
                shared |= {lane: self._examine(visit, lane, sharing=sharing) for lane in own if lane is not baseline}
            except Failed as failed:
                visit.recover(failed.slot)
            else:
                changed = [lane for lane in own if shared[lane].inputs != own[lane].inputs]
                if changed and (not agreed or self._agree(baseline, shared)):
                    contest.sharing = sharing
                    for lane in set(changed) - {baseline} if not random else ():  # random inputs are no news
                        lane.notes["Its set-up makes other inputs, so it was given the baseline's."] = None
                    return shared
            own = {lane: self._examine(visit, lane) for lane in own}
        Path(sharing.path).unlink()
        return own

    def _compare(self, lane: Lane, seen: Evidence, baseline: Evidence | None) -> None:
        contest = self._contest
        if seen.reference:
            self._has_reference.add(lane)
            found = self._differences(lane, seen.reference, seen.result, False)
            self._against_reference[lane] = {d.path: d for d in found} | self._against_reference[lane]
        others = [seen.reference] if seen.reference else []
        if baseline and lane is not contest.baseline:
            others.append(baseline.result)
            found = self._differences(lane, baseline.result, seen.result, contest.revisions)
            if contest.revisions and (kept := set(baseline.overwritten) - set(seen.overwritten)):
                lane.notes[f"It no longer writes to {min(kept)}, as the baseline does."] = None
            if contest.revisions and (new := set(seen.overwritten) - set(baseline.overwritten)):
                lane.notes[f"It now writes to {min(new)}, which the baseline leaves alone."] = None
            self._against_baseline[lane] = {d.path: d for d in found} | self._against_baseline[lane]
        elif len(contest.running) > 1 and baseline:
            self._compared[lane] = seen.result._replace(parts={})
        if others:
            has_values = seen.result.has_values and any(other.has_values for other in others)
            opaque = {kind for snapshot in (seen.result, *others) for kind in snapshot.opaque}
            self._compared[lane] = Snapshot({}, has_values, tuple(sorted(opaque)))

    def _watch_for_randomness(self, lane: Lane, result: Snapshot) -> None:
        """A part may come late: a smoke test's first pair makes no second call."""
        earlier = result._replace(parts={})
        if self._pairs and self._file(lane).exists():
            with self._file(lane).open("rb") as file:
                earlier = pickle.load(file)
        for difference in self._differences(lane, earlier, result, True):
            known = self._random[lane].get(difference.path, False)
            self._random[lane][difference.path] = known or difference.structural
        if result.parts.keys() - earlier.parts.keys():
            with self._file(lane).open("wb") as file:
                pickle.dump(result._replace(parts=result.parts | earlier.parts), file, protocol=5)

    def _conclude(self, lane: Lane) -> None:
        baseline = self._contest.baseline
        noise = self._random[baseline] if baseline else {}
        own_noise = noise if baseline and lane is not baseline else self._random[lane]
        wrong = beyond(own_noise, self._against_reference[lane])
        changed = beyond(noise, self._against_baseline[lane])
        if changed and baseline and lane in self._has_reference and not wrong and baseline.outputs == "differ":
            changed = []  # the baseline is the one that is wrong
        compared = self._compared.get(lane)
        lane.outputs, lane.outputs_reason = "unchecked", None
        if wrong or changed:
            lane.outputs = "differ"
            lane.outputs_reason = str(changed[0]) if changed else f"against the reference, {wrong[0]}"
        elif compared is None or (lane is baseline and lane not in self._has_reference):
            lane.outputs_reason = "There is no other side and no reference to compare with."
        elif own_noise:
            lane.outputs_reason = (
                f"The baseline disagrees with itself from run to run, so {next(iter(own_noise))} is random."
            )
        else:
            lane.outputs = "match" if compared.has_values else "unchecked"
            if compared.opaque:
                lane.outputs_reason = f"Objects of type {', '.join(compared.opaque)} cannot be compared."
            elif not compared.has_values:
                lane.outputs_reason = "The work returns nothing."


def beyond(noise: dict[str, bool], found: dict[str, Difference]) -> list[Difference]:
    """The differences that randomness does not explain. Random values do not excuse another shape."""
    shifting = tuple(f"{path}[" for path, structural in noise.items() if structural)
    return [
        difference
        for path, difference in found.items()
        if not (path in noise and (noise[path] or not difference.structural)) and not path.startswith(shifting)
    ]
