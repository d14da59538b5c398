"""Keeps the finished points of a sweep, saves them after each one, and takes them up again for `--resume`."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from abreast.commands.load.details import Capacity
from abreast.commands.load.points import is_in_block
from abreast.commands.load.result import LoadRun
from abreast.commands.load.sent_lengths import with_sent_lengths
from abreast.commands.load.server import Server
from abreast.commands.shared.recorder import Recorder
from abreast.commands.shared.resume import ResumeLog
from abreast.common.errors import UsageError
from abreast.common.notes import Note
from abreast.results import store
from abreast.results.row import Row, notes_of
from abreast.results.run import Ending
from abreast.results.sides import SideFacts

logger = logging.getLogger(__name__)

CUT_SHORT = Note("cut-short", "This point was cut short.")
_FACTS_THAT_MUST_MATCH = ("model", "software", "context", "tokenizer")


class _PointKey(NamedTuple):
    server: str
    point: str

    @classmethod
    def of(cls, row: Row) -> _PointKey:
        return cls(row["variant"], row["id"])


class _Checkpoint(msgspec.Struct):
    """One line of the resume log, which is written at each save."""

    run_file: str  # the name of the run's file, which a resumed run takes over
    started: str
    sides: list[SideFacts]
    capacities: list[Capacity]
    new_rows: list[Row]  # since the line before


class SweepResults:
    def __init__(self, recorder: Recorder[LoadRun], home: Path, resume: bool) -> None:
        self._recorder = recorder
        self._home = home
        self._servers: list[Server] = []
        self._rows: dict[_PointKey, Row] = {}
        self._capacities: list[Capacity] = []
        self._earlier_sides: dict[str, SideFacts] = {}
        self._log: ResumeLog[_Checkpoint] | None = None
        self._unlogged_rows: list[Row] = []
        if resume:
            self._resume()

    @property
    def is_resumed(self) -> bool:
        return bool(self._earlier_sides)

    def add_servers(self, servers: Iterable[Server]) -> None:
        """Include these servers' facts and notes in every later save."""
        self._servers += servers

    def row(self, server: Server, point: str) -> Row | None:
        return self._rows.get(_PointKey(server.name, point))

    def add_row(self, row: Row) -> None:
        self._rows[_PointKey.of(row)] = row
        self._unlogged_rows.append(row)

    def has_capacity(self, server: Server, block: str) -> bool:
        return any(capacity["variant"] == server.name and capacity["block"] == block for capacity in self._capacities)

    def add_capacity(self, capacity: Capacity) -> None:
        self._capacities.append(capacity)

    def check_unchanged(self, server: Server) -> None:
        """Refuse to mix the points of a resumed run with those of a server that has changed since."""
        earlier = self._earlier_sides.get(server.name, {})
        if "model" not in earlier:  # The earlier run never reached the server.
            return
        for fact in _FACTS_THAT_MUST_MATCH:
            old, new = earlier.get(fact, "unknown"), server.facts.get(fact, "unknown")
            if old != new:
                raise UsageError(f"Cannot resume: the server's {fact} was {old}, and is now {new}. Leave out --resume.")

    def save(self, ending: Ending) -> LoadRun:
        sides = dict(self._earlier_sides)
        for server in self._servers:
            sides[server.name] = sides.get(server.name, {}) | server.facts
            for note in server.notes:
                self._recorder.run.add_note(*note)
        rows, capacities = with_sent_lengths(list(self._rows.values()), self._capacities)
        run = self._recorder.save(ending, rows=rows, capacities=capacities, sides=list(sides.values()))
        try:
            self._write_checkpoint(run)
        except OSError as error:  # The result is still worth showing.
            run.add_note("not-resumable", f"The points could not be kept for --resume: {error.strerror}.")
        return run

    def _open_log(self) -> ResumeLog[_Checkpoint]:
        return ResumeLog(self._log_file, _Checkpoint, steps="checkpoints", subject=self._recorder.run.plan)

    @property
    def _log_file(self) -> Path:
        return self._home / store.FOLDER / "sweeps" / f"{self._recorder.run.plan}.jsonl"

    def _write_checkpoint(self, run: LoadRun) -> None:
        if not self._recorder.file:  # The run could not be saved, and a note says so already.
            return
        if not self._log:  # The earlier log is replaced only now, so that a run that is refused leaves it intact.
            self._log_file.unlink(missing_ok=True)
            self._log = self._open_log()
        self._log.add(
            _Checkpoint(self._recorder.file.name, run.started, run.sides, self._capacities, self._unlogged_rows)
        )
        self._unlogged_rows = []

    def _resume(self) -> None:
        """Take over the last run of the same plan, unless it has been deleted."""
        try:
            checkpoints = self._open_log().earlier if self._log_file.exists() else []
        except OSError as error:
            raise UsageError(f"Cannot resume from {self._log_file}: {error.strerror}.") from None
        runs = self._home / store.FOLDER / "runs"
        if not checkpoints or not (runs / checkpoints[-1].run_file).exists():
            text = "No earlier run has these options, metadata and files, so nothing was resumed."
            self._recorder.run.add_note("not-resumed", text)
            return
        last = checkpoints[-1]
        self._recorder.file = runs / last.run_file
        self._recorder.run.add_note("resumed", f"This run was resumed from one that started at {last.started}.")
        self._earlier_sides = {side["label"]: side for side in last.sides}
        # Two runs of one plan at the same time write to the same log.
        rows = [
            row for checkpoint in checkpoints if checkpoint.run_file == last.run_file for row in checkpoint.new_rows
        ]
        self._keep_sound_results({_PointKey.of(row): row for row in rows}, last.capacities)

    def _keep_sound_results(self, rows: dict[_PointKey, Row], capacities: list[Capacity]) -> None:
        """Keep the points without a fault, and the capacities that rest on such points alone."""
        faulty = {key for key, row in rows.items() if _has_fault(row)}
        if self._recorder.run.side_by_side:  # Servers that took turns must do so again.
            faulty_points = {key.point for key in faulty}
            faulty = {_PointKey(server, point) for server in self._earlier_sides for point in faulty_points}
        for key, row in rows.items():
            if key in faulty:
                logger.info("Not keeping %s on %s: the point had failures or was cut short.", key.point, key.server)
            else:
                self.add_row(row)
        for capacity in capacities:
            if not any(
                key.server == capacity["variant"] and is_in_block(key.point, capacity["block"]) for key in faulty
            ):
                self.add_capacity(capacity)
        logger.info("Resuming with %d of the %d earlier rows.", len(self._rows), len(rows))


def _has_fault(row: Row) -> bool:
    is_cut_short = any(note.code == CUT_SHORT.code for note in notes_of(row))
    return row["status"] != "ok" or bool(row.get("failures")) or is_cut_short
