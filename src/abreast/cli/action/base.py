"""Fetches the commit to compare with, into a clone that may hold the head alone."""

import base64
import os
import re
from pathlib import Path
from typing import Any

from abreast.cli.action import job
from abreast.common.errors import UsageError
from abreast.environments.git import Git

_PRIVILEGED = ("pull_request_target", "issue_comment")


def fetch() -> None:
    name, event = job.event()
    if name in _PRIVILEGED:
        raise UsageError(f"On {name}, a stranger's code would run with the repository's secrets. Use pull_request.")
    if (git := Git.around(Path.cwd())) is None:
        raise UsageError("There is no checkout here. Put actions/checkout before this step.")
    job.append("GITHUB_OUTPUT", f"base={_base(git, job.given('BASE'), event)}")


def _base(git: Git, named: str, event: dict[str, Any]) -> str:
    if named.endswith("..."):
        return _fork_point(git, named.removesuffix("..."))
    if named:
        start, steps = re.split("(?=[~^])|$", named, maxsplit=1)
        return git.revision(_fetched(git, start, with_past=bool(steps)) + steps).commit
    if request := event.get("pull_request"):
        # GitHub checks out a merge into the base, whose first parent differs from it by the pull request alone.
        parents = re.findall(
            r"^parent (\w+)$", git.run("cat-file", "commit", "HEAD").partition("\n\n")[0], re.MULTILINE
        )
        if parents[1:] == [request["head"]["sha"]]:
            return _fetched(git, parents[0])
        return _fork_point(git, request["base"]["sha"])
    if group := event.get("merge_group"):
        return _fetched(git, group["base_sha"])
    if "before" not in event:
        raise UsageError("This event has no base. Name one with the input `base`.")
    if event["before"].strip("0"):
        return _fetched(git, event["before"])
    return _fork_point(git, event["repository"]["default_branch"])  # a new branch


def _fork_point(git: Git, revision: str) -> str:
    return git.base(f"{_fetched(git, revision, with_past=True)}...", "HEAD").commit


def _fetched(git: Git, revision: str, with_past: bool = False) -> str:
    is_shallow = bool(git.shallow_remedy())
    if not (is_shallow and with_past) and (commit := git.commit(revision)):
        return commit
    depth = ["--unshallow" if with_past else "--depth=1"] if is_shallow else []
    head = git.revision("HEAD").commit
    names = [head if revision == "HEAD" else revision.removeprefix("origin/"), *[head] * with_past]
    git.run("fetch", "--quiet", "--no-tags", *depth, "--end-of-options", "origin", *names, **_login())
    return git.revision("FETCH_HEAD").commit


def _login() -> dict[str, str]:
    """In variables, so that the token is written nowhere. The empty value drops one that the checkout has kept."""
    key = f"http.{os.environ.get('GITHUB_SERVER_URL', 'https://github.com')}/.extraheader"
    secret = base64.b64encode(f"x-access-token:{job.given('TOKEN')}".encode()).decode()
    values = {"GIT_CONFIG_VALUE_0": "", "GIT_CONFIG_VALUE_1": f"Authorization: Basic {secret}"}
    return (
        {"GIT_CONFIG_COUNT": "2", "GIT_CONFIG_KEY_0": key, "GIT_CONFIG_KEY_1": key, **values}
        if job.given("TOKEN")
        else {}
    )
