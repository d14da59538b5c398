"""The calls that follow a case's first one, which show what goes wrong only as state builds up.

Work without state      a few more outputs, for as long as that costs next to nothing
Work with state         ten calls in all, with their outputs and the state that they leave
Training                ten steps from the start, on made-up gradients (see training.py)
Work that returns None  also one call in which the results of the project's functions are collected
"""

import contextlib
import math
import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol

from abreast.common.errors import describe_error
from abreast.worker import gradients, state
from abreast.worker.capture import OutputCapture, merged, with_state
from abreast.worker.project_calls import ProjectCalls
from abreast.worker.protocol import Snapshot, StateFact, later_output
from abreast.worker.training import MadeUpGradients, comparable_state

CALLS = 10
"""This many calls show a wrong momentum or decay, and reach a branch that runs only every few steps."""
FEW_CALLS = 3
"""Slow work with state gets only this many."""

SAME_OUTPUT = "the same as the first output"
"""This stands for such a later output among the results for a golden."""

_SLOW_CALL_SECONDS = 1.0
_QUICK_CALL_SECONDS = 0.05
_SPARE_SECONDS = 0.01  # This is far less than it takes to start a process.
_PROFILER_SLOWDOWN = 5  # Code that makes many small calls is about this much slower under `sys.setprofile`.


class Caller(Protocol):
    def __call__(
        self, *, restores: bool, around: contextlib.AbstractContextManager[Any] | None = None
    ) -> contextlib.AbstractContextManager[Any]:
        """Make one more call, inside `around`. The returned context gives its output, and cleans up afterwards.

        With `restores`, the call is prepared as a timed call is. Without, it goes on from where the last one ended.
        """


class Plan(NamedTuple):
    """Which later calls are made, and what is kept of them."""

    copy: Callable[[dict[str, Any]], Snapshot]  # turns named values into a snapshot
    first_seconds: float  # how long the first call took
    max_seconds: float = math.inf  # for all the later calls
    needs_second_call: bool = False  # make it for work without state too, unless it is slow
    has_own_setup: bool = False  # each call follows a set-up of the suite's, which makes new state
    is_for_golden: bool = False  # make all the calls however slow they are, and keep only a few
    project_packages: Collection[str] = ()  # those whose results are collected from work that returns nothing


class LaterCalls:
    def __init__(self, first: OutputCapture, result: Snapshot, call: Caller, plan: Plan) -> None:
        """`first` has captured the first call, and `result` is what it gave."""
        self.result = result
        self._first = first
        self._call = call
        self._plan = plan
        self._last_seconds = plan.first_seconds
        self._deadline = time.perf_counter() + plan.max_seconds
        self._repeats: list[bool] = []
        self._restart_repeats = False

    @property
    def repeats(self) -> bool:
        """Whether the first call's output came again exactly: from all later calls, or from a new start of training."""
        return self._restart_repeats or (bool(self._repeats) and all(self._repeats))

    def run(self) -> Snapshot:
        """Make the calls, and return the first call's result with theirs added."""
        first = self._first
        if first.is_training:
            self._train()
            return self.result
        if self._plan.project_packages:
            self._collect_project_results()
        has_state = any(fact.scope != "data" for fact in first.changes.values()) or first.updates_in_place
        if has_state and not self._plan.has_own_setup:
            self._follow_state(range(2, CALLS + 1), restores=not first.updates_in_place)
        elif self.result.has_values:
            self._repeat()
        return self.result

    def _repeat(self) -> None:
        """Add more outputs of work that seems to have no state. It may still have some, such as a global cache."""
        # A first call says little about the others' time, because it may have had to warm up.
        limit = _SLOW_CALL_SECONDS if self._plan.needs_second_call else _QUICK_CALL_SECONDS
        if self._last_seconds >= limit or not self._add_output(2, restores=True):
            return
        deadline = time.perf_counter() + _SPARE_SECONDS
        for number in range(3, (FEW_CALLS if self._plan.is_for_golden else CALLS) + 1):
            is_cheap = time.perf_counter() + self._last_seconds < deadline
            is_third = number == FEW_CALLS and self._plan.needs_second_call and self._last_seconds < _QUICK_CALL_SECONDS
            if not (is_cheap or is_third) or not self._add_output(number, restores=True):
                return

    def _train(self) -> None:
        with self._first.training.from_the_start() as made_up:
            self._follow_state(range(1, CALLS + 1), restores=False, made_up=made_up)

    def _follow_state(self, numbers: range, restores: bool, made_up: MadeUpGradients | None = None) -> None:
        for number in numbers:
            if time.perf_counter() + self._last_seconds > self._deadline:
                if number <= FEW_CALLS:
                    self._add_gap("The work has state, but its timeout leaves no room to follow it over several calls.")
                return
            if made_up:
                made_up.step = number
            if not self._add_output(number, restores, made_up):
                return
            if number == FEW_CALLS and not self._plan.is_for_golden and self._last_seconds > _SLOW_CALL_SECONDS:
                return

    def _add_output(self, number: int, restores: bool, made_up: MadeUpGradients | None = None) -> bool:
        """Make a call, and add its output and perhaps the state. Return False if it raises an exception."""
        start = time.perf_counter()
        with contextlib.ExitStack() as clean_up:
            try:
                output = clean_up.enter_context(self._call(restores=restores))
            except Exception as error:  # A cache may be full, for example. That is a result too.
                if made_up:
                    self._add_gap(f"Step {number} on made-up gradients raised {describe_error(error)}")
                else:
                    self._keep_output(number, f"raised {type(error).__name__}")
                return False
            self._last_seconds = time.perf_counter() - start
            if number == 1:  # This is the first step of training again, from the same start.
                again = self._plan.copy({"output": output})
                self._restart_repeats = bool(again.parts["output"] == self.result.parts["output"])
            elif number <= FEW_CALLS or number == CALLS or not self._plan.is_for_golden:
                self._keep_output(number, output)
            if self._is_checkpoint(number, made_up):
                self._add_state(number, made_up)
        return True

    def _is_checkpoint(self, number: int, made_up: MadeUpGradients | None) -> bool:
        has_state = made_up or any(fact.scope != "data" for fact in self._first.changes.values())
        if not has_state or (self._plan.has_own_setup and not made_up):
            return False
        return number == CALLS or (number == FEW_CALLS and not self._plan.is_for_golden)

    def _keep_output(self, number: int, output: Any) -> None:
        snapshot = self._plan.copy({"output": output})
        first, later = self.result.parts["output"], snapshot.parts["output"]
        self._repeats.append(bool(later == first))
        repeated = SAME_OUTPUT if self._plan.is_for_golden else first  # pickle sends a repeated object only once.
        part = repeated if self._repeats[-1] else later
        self.result = merged(self.result, snapshot._replace(parts={later_output(number): part}))

    def _add_state(self, number: int, made_up: MadeUpGradients | None) -> None:
        facts, values = self._first.watch.look()
        unchanged = {path for path, fact in self.result.state[1].items() if fact.change == "none"}
        facts = {
            path: fact
            for path, fact in facts.items()
            if (path in values or path not in unchanged) and (made_up or fact.scope != "data")
        }
        if made_up:
            for path in self._first.training.holders:
                facts.pop(path, None)
            private = [path for path in values if path in facts and facts[path].scope == "private"]
            values |= {path: comparable_state(values[path]) for path in private}
            observed = _training_results(made_up, self.result)
            facts |= {path: state.observation(value) for path, value in observed.items()}
            values |= observed
        values = {path: value for path, value in values.items() if path in facts}
        self.result = with_state(self.result, number, facts, values, self._plan.copy)

    def _collect_project_results(self) -> None:
        if _PROFILER_SLOWDOWN * self._last_seconds > self._plan.max_seconds:
            self._add_gap("The work returns nothing, and its timeout leaves no room to watch what it calls.")
            return
        calls = ProjectCalls(self._plan.project_packages)
        with contextlib.ExitStack() as clean_up:
            try:
                clean_up.enter_context(self._call(restores=True, around=calls))
            except Exception as error:
                self._add_gap(f"The work returns nothing, and a second call raised {describe_error(error)}")
                return
            variables = state.variables(calls.results())
            facts = {path: StateFact("returned", item.scope, item.kind) for path, item in variables.items()}
            values = {path: item.value for path, item in variables.items()}
            self.result = with_state(self.result, 1, facts, values, self._plan.copy)

    def _add_gap(self, text: str) -> None:
        self.result = self.result._replace(gaps=(*self.result.gaps, text.rstrip(".") + "."))


def _training_results(made_up: MadeUpGradients, result: Snapshot) -> dict[str, Any]:
    """Return what the steps did to the weights, and what the made-up gradients have hidden of the real ones."""
    results = made_up.weight_results()
    for path, gradient in made_up.first_gradients.items():
        if gradients.GRADIENT_PREFIX + path not in result.parts:  # The model is in a closure.
            results[gradients.GRADIENT_PREFIX + path] = gradient
    if made_up.norms:
        results["norms of the gradients"] = made_up.norms
    return results
