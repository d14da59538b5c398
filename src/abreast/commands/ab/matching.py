"""Matches up the cases that the sides listed."""

from abreast.commands.shared.session import SuiteSession, placeholder_case
from abreast.engine.comparison import Comparison, Variant
from abreast.worker.protocol import CaseInfo, CaseListing, Failure


def match_cases(
    session: SuiteSession, listings: list[CaseListing], labels: list[str], *, compares_revisions: bool
) -> list[Comparison]:
    """Return a comparison for each case that any side has, and for each file that no side could import.

    Between revisions, a case that the head removed gets none.
    """
    ids_by_side = [{case.id for case in listing.cases} for listing in listings]
    # A case that fails on a base counts as new. An environment without any case is broken, and is no base.
    has_base = compares_revisions or (len(labels) == 2 and bool(ids_by_side[0]))
    comparisons = []
    for case in _all_cases(listings):
        if compares_revisions and case.id not in ids_by_side[1] and case.file not in listings[1].failures:
            continue
        variants = []
        for slot, label in enumerate(labels):
            is_base = has_base and slot == 0
            failure = None if case.id in ids_by_side[slot] else _why_missing(case, listings[slot], is_base)
            variants.append(Variant(slot, case, case.name, label, failure, is_base=is_base))
        comparisons.append(session.comparison(case.id, variants, runs_same_benchmark=True))
    return comparisons


def _all_cases(listings: list[CaseListing]) -> list[CaseInfo]:
    """Return each case once, as the last side that has it describes it."""
    cases: dict[str, CaseInfo] = {}
    for listing in reversed(listings):
        cases |= {case.id: case for case in listing.cases if case.id not in cases}
    imported_files = {case.file for case in cases.values()}
    for listing in listings:
        cases |= {file: placeholder_case(file) for file in listing.failures if file not in imported_files}
    return list(cases.values())


def _why_missing(case: CaseInfo, listing: CaseListing, is_base: bool) -> Failure:
    side = "The base" if is_base else "This side"
    return listing.failures.get(case.file, Failure("skipped", f"{side} has no such case.", "absent"))
