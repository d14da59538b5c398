"""Keeps one comment on the pull request up to date."""

import contextlib
import itertools
import json
import os
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from typing import Any, NamedTuple

from abreast.cli.action import job
from abreast.common.digests import digest
from abreast.reporting.markdown import LIMIT
from abreast.results.facts import short_revision

_PAGE_SIZE = 100  # the most that GitHub allows
_TIMEOUT_SECONDS = 30


class _CommentTarget(NamedTuple):
    pull_request: int
    head: str  # the commit that was measured
    workflow_run: str  # the id of the run that measured it


def comment() -> None:
    """Write or update the comment. If that fails, only warn, because the job's summary has the result too."""
    try:
        if target := _find_target():
            _write_comment(target)
    except urllib.error.HTTPError as error:
        message = f"GitHub refused the comment with HTTP {error.code}."
        if error.code in (403, 404):
            message += " The job needs `pull-requests: write`, which a fork's job never gets."
        print(f"::warning::{message}")
    except OSError as error:
        print(f"::warning::GitHub could not be reached for the comment: {error}")


def _call_api(path: str, method: str = "GET", body: object = None) -> Any:
    """Return GitHub's answer to a request. Every path but `/user` is relative to the repository."""
    if path != "/user":
        path = f"/repos/{os.environ['GITHUB_REPOSITORY']}{path}"
    data = None if body is None else json.dumps(body).encode()
    headers = {"Accept": "application/vnd.github+json", "Content-Type": "application/json", "User-Agent": "abreast"}
    request = urllib.request.Request(os.environ["GITHUB_API_URL"] + path, data, headers, method=method)
    request.add_unredirected_header("Authorization", f"Bearer {job.read_input('TOKEN')}")
    with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as reply:
        return json.load(reply)


def _list_all(path: str, **query: str) -> Iterator[Any]:
    """Yield the items of every page of a list."""
    for page in itertools.count(1):
        items = _call_api(f"{path}?{urllib.parse.urlencode({**query, 'per_page': _PAGE_SIZE, 'page': page})}")
        yield from items
        if len(items) < _PAGE_SIZE:
            return


def _find_target() -> _CommentTarget | None:
    """Return where to comment, or None if the pull request has a newer commit, whose result must not be replaced."""
    name, event = job.read_event()
    if name == "workflow_run":  # Only GitHub's own data chooses the pull request, never the fork's artifact.
        run = event["workflow_run"]
        has_result = run["event"] == "pull_request" and run["conclusion"] not in ("cancelled", "skipped")
        if not has_result or not run["head_repository"]:
            return None
        head = run["head_sha"]
        run_id = run["id"]
        candidates = list(_list_all("/pulls", head=f"{run['head_repository']['owner']['login']}:{run['head_branch']}"))
    elif pull_request := event.get("pull_request"):
        head = pull_request["head"]["sha"]
        run_id = os.environ["GITHUB_RUN_ID"]
        candidates = [_call_api(f"/pulls/{pull_request['number']}")]
    else:
        return None
    for candidate in candidates:
        if candidate["head"]["sha"] == head:
            return _CommentTarget(candidate["number"], head, str(run_id))
    return None


def _write_comment(target: _CommentTarget) -> None:
    marker = f"<!-- abreast {digest(job.read_input('NAME'))} -->"
    link = f"{os.environ['GITHUB_SERVER_URL']}/{os.environ['GITHUB_REPOSITORY']}/actions/runs/{target.workflow_run}"
    body = f"{marker}\n{job.summary()}"
    footer = f"\nFor {short_revision(target.head)}. [The job]({link}) has the whole report.\n"
    if len(body + footer) <= LIMIT:
        body += footer
    comment_id = _find_earlier_comment(target.pull_request, marker)
    if comment_id is None:
        _call_api(f"/issues/{target.pull_request}/comments", "POST", {"body": body})
    else:
        _call_api(f"/issues/comments/{comment_id}", "PATCH", {"body": body})


def _find_earlier_comment(pull_request: int, marker: str) -> int | None:
    """Return the id of the comment that this Action wrote earlier. Anyone can copy the marker, so check the author."""
    login = None
    with contextlib.suppress(urllib.error.HTTPError):  # A job's own token is a bot's, which may not ask for its name.
        login = _call_api("/user")["login"]
    for earlier in _list_all(f"/issues/{pull_request}/comments"):
        author = earlier["user"] or {}
        is_ours = author.get("login") == login if login else author.get("type") == "Bot"
        if is_ours and (earlier["body"] or "").startswith(marker):
            return int(earlier["id"])
    return None
