"""What earlier searches found: winners for programs to look up, and starting points for other sizes."""

import json
from pathlib import Path

from abreast.common.digests import digest
from abreast.common.files import write_atomically
from abreast.common.names import without_params
from abreast.results import store
from abreast.worker import winners
from abreast.worker.protocol import CaseInfo
from abreast.worker.space import Config
from abreast.worker.winners import SearchRecord, Stamp

# A search starts from a few configurations of a few similar cases, which leaves most of its trials for exploring.
_NEIGHBOURS = 2
_CONFIGS_PER_NEIGHBOUR = 2
_UNLIKE_DISTANCE = 10  # Another dtype or variant is as far away as a size that is a thousand times larger.


class PastWinners:
    def __init__(self, home: Path, metric: str) -> None:
        self._home = home
        self._metric = metric
        self._searches: dict[str, SearchRecord] = {}  # by case id
        self._winning_knobs: dict[str, Config] = {}
        for file in sorted((home / winners.FOLDER).glob("*.json")):
            winner = winners.read(file)
            if winner and winner["stamp"]["device"] == winners.device() and winner["metric"] == metric:
                self._searches[winner["id"]] = winner
                self._winning_knobs[winner["id"]] = winner["knobs"]

    def add_search(self, case: CaseInfo, ranked: list[Config]) -> None:
        """Remember the best trials of a case that has just been searched, for the cases that follow."""
        self._searches[case.id] = SearchRecord(
            format=winners.FORMAT,
            version=winners.VERSION,
            id=case.id,
            file=case.file,
            benchmark=without_params(case.name),
            params=case.params,
            metric=self._metric,
            good=ranked[:_CONFIGS_PER_NEIGHBOUR],
        )

    def save(self, case: CaseInfo, knobs: Config, stamp: Stamp) -> None:
        """Store the confirmed winner of a case that has been searched."""
        search = self._searches[case.id]
        prefix = winners.file_prefix(search["benchmark"], case.params, self._metric, stamp["device"])
        file = store.make_folder(self._home, winners.FOLDER.name) / f"{prefix}-{digest(case.file)[:8]}.json"
        write_atomically(file, json.dumps({**search, "knobs": knobs, "stamp": stamp}).encode())

    def starting_points(self, case: CaseInfo, with_neighbours: bool) -> list[Config]:
        """Return the case's last winner, and the best trials of the nearest cases of its benchmark.

        They are used even if the source has changed since, because each is measured again.
        """
        configs = [self._winning_knobs[case.id]] if case.id in self._winning_knobs else []
        if with_neighbours:
            related = [
                search
                for search in self._searches.values()
                if search["file"] == case.file and search["benchmark"] == without_params(case.name)
            ]
            sizes = list(case.params.values())
            related.sort(key=lambda search: winners.distance(list(search["params"].values()), sizes, _UNLIKE_DISTANCE))
            for search in related[:_NEIGHBOURS]:
                configs += search["good"]
        return configs
