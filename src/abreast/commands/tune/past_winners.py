"""What earlier searches found: winners for programs to look up, and starting points for other sizes."""

import json
import math
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from abreast.common.digests import digest
from abreast.common.errors import AbreastError
from abreast.common.files import write_atomically
from abreast.results import store
from abreast.worker import winners
from abreast.worker.protocol import CaseInfo
from abreast.worker.space import Config

_NEIGHBOURS, _FROM_EACH = 2, 2


class PastWinners:
    def __init__(self, home: Path, metric: str) -> None:
        self._home, self._metric = home, metric
        stored = filter(None, map(winners.read, sorted((home / winners.FOLDER).glob("*.json"))))
        self._known = {o["id"]: o for o in stored if (o["stamp"]["device"], o["metric"]) == (winners.device(), metric)}

    def note(self, case: CaseInfo, ranked: list[Config]) -> None:
        self._known[case.id] = {
            "format": winners.FORMAT,
            "version": winners.VERSION,
            "id": case.id,
            "file": case.file,
            "benchmark": case.name.partition("[")[0],
            "params": case.params,
            "metric": self._metric,
            "good": ranked[:_FROM_EACH],
        }

    def keep(self, case: CaseInfo, knobs: Config, stamp: dict[str, Any]) -> None:
        winner: dict[str, Any] = self._known[case.id] | {"knobs": knobs, "stamp": stamp}
        name = f"{winners.prefix(winner['benchmark'], case.params, self._metric, stamp['device'])}"
        name += f"-{digest(case.file)[:8]}.json"
        write_atomically(store.folder(self._home, winners.FOLDER.name) / name, json.dumps(winner).encode())

    def starts(self, case: CaseInfo, with_neighbours: bool) -> list[Config]:
        """Its last winner, and the best of the nearest cases of its benchmark, even from before the source changed."""
        same = (case.file, case.name.partition("[")[0])
        others = [own for own in self._known.values() if (own["file"], own["benchmark"]) == same]
        others.sort(key=lambda own: _distance(list(own["params"].values()), list(case.params.values())))
        near = [config for own in others[:_NEIGHBOURS] for config in own["good"] if with_neighbours]
        return list(filter(None, [self._known.get(case.id, {}).get("knobs"), *near]))


def _hashes(files: Iterable[Path]) -> dict[Path, int]:
    return {file: zlib.crc32(file.read_bytes()) if file.is_file() else 0 for file in sorted(files)}


class Sources:
    def __init__(self, home: Path, files: Iterable[str]) -> None:
        """`digest` also covers the Python files beside a case's own, which some configurations alone may import."""
        self._own = _hashes(home / file for file in files)
        beside = {own for folder in {file.parent for file in self._own} for own in folder.glob("*.py")}
        self.digest = digest(list(_hashes(beside).values()))

    def vouch[T](self, result: T) -> T:
        """Each trial imports afresh, so an edit would mix two versions' figures."""
        for file, _ in _hashes(self._own).items() - self._own.items():
            raise AbreastError(f"{file} changed during the search. Run it again.")
        return result


def _distance(one: Any, other: Any) -> float:
    """In doublings. Another dtype or variant is far."""
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        return sum(map(_distance, one, other, strict=True))
    if all(type(value) in (int, float) and value > 0 for value in (one, other)):
        return abs(math.log2(one / other))
    return 0 if one == other else 10
