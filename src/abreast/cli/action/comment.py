"""Keeps one comment on the pull request up to date."""

import contextlib
import itertools
import json
import os
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from typing import Any

from abreast.cli.action import job
from abreast.common.digests import digest
from abreast.reporting.markdown import LIMIT
from abreast.results.facts import short

_PAGE = 100


def comment() -> None:
    """The summary has the result too, so a comment that cannot be made fails nothing."""
    try:
        if found := _pull_request():
            _write(*found)
    except urllib.error.HTTPError as error:
        advice = "It needs `pull-requests: write`, which a fork's job never gets." * (error.code in (403, 404))
        print(f"::warning::GitHub refused the comment with HTTP {error.code}. {advice}".strip())
    except OSError as error:
        print(f"::warning::GitHub could not be reached for the comment: {error}")


def _ask(path: str, method: str = "GET", body: object = None) -> Any:
    path = path if path == "/user" else f"/repos/{os.environ['GITHUB_REPOSITORY']}{path}"
    data = None if body is None else json.dumps(body).encode()
    headers = {"Accept": "application/vnd.github+json", "Content-Type": "application/json", "User-Agent": "abreast"}
    request = urllib.request.Request(os.environ["GITHUB_API_URL"] + path, data, headers, method=method)
    request.add_unredirected_header("Authorization", f"Bearer {job.given('TOKEN')}")
    with urllib.request.urlopen(request, timeout=30) as reply:
        return json.load(reply)


def _listed(path: str, **query: str) -> Iterator[Any]:
    for page in itertools.count(1):
        yield from (found := _ask(f"{path}?{urllib.parse.urlencode({**query, 'per_page': _PAGE, 'page': page})}"))
        if len(found) < _PAGE:
            return


def _pull_request() -> tuple[int, str, str] | None:
    """Its number, its head and the workflow's run. None if it has moved on, so that no old result replaces a newer."""
    name, event = job.event()
    if name == "workflow_run":  # nothing in the fork's artifact has a say in where the comment goes
        run = event["workflow_run"]
        if (
            run["event"] != "pull_request"
            or run["conclusion"] in ("cancelled", "skipped")
            or not run["head_repository"]
        ):
            return None
        head, number = run["head_sha"], run["id"]
        requests = list(_listed("/pulls", head=f"{run['head_repository']['owner']['login']}:{run['head_branch']}"))
    elif own := event.get("pull_request"):
        head, number, requests = own["head"]["sha"], os.environ["GITHUB_RUN_ID"], [_ask(f"/pulls/{own['number']}")]
    else:
        return None
    return next(((request["number"], head, number) for request in requests if request["head"]["sha"] == head), None)


def _write(number: int, head: str, run: str) -> None:
    marker = f"<!-- abreast {digest(job.given('NAME'))} -->"
    link = f"{os.environ['GITHUB_SERVER_URL']}/{os.environ['GITHUB_REPOSITORY']}/actions/runs/{run}"
    body = f"{marker}\n{job.told()}"
    footer = f"\nFor {short(head)}. [The job]({link}) has the whole report.\n"
    body += footer * (len(body + footer) <= LIMIT)
    login = None
    with contextlib.suppress(urllib.error.HTTPError):  # a job's own token is a bot's, and cannot ask
        login = _ask("/user")["login"]
    for old in _listed(f"/issues/{number}/comments"):
        author = old["user"] or {}
        is_ours = author.get("login") == login if login else author.get("type") == "Bot"
        if is_ours and (old["body"] or "").startswith(marker):
            _ask(f"/issues/comments/{old['id']}", "PATCH", {"body": body})
            return
    _ask(f"/issues/{number}/comments", "POST", {"body": body})
