"""Fetches the commit to compare with, into a clone that may hold the head alone."""

import base64
import os
import re
from pathlib import Path
from typing import Any

from abreast.cli.action import job
from abreast.common.errors import UsageError
from abreast.environments.git import Git

_PRIVILEGED_EVENTS = ("pull_request_target", "issue_comment")


def fetch() -> None:
    """Fetch the base, and set the step's output `base` to its commit."""
    name, event = job.read_event()
    if name in _PRIVILEGED_EVENTS:
        raise UsageError(f"On {name}, a stranger's code would run with the repository's secrets. Use pull_request.")
    if (git := Git.containing(Path.cwd())) is None:
        raise UsageError("There is no checkout here. Put actions/checkout before this step.")
    job.append_line("GITHUB_OUTPUT", f"base={_choose_base(git, job.read_input('BASE'), event)}")


def _choose_base(git: Git, base_input: str, event: dict[str, Any]) -> str:
    """Return the commit that the input `base` names, or else the one that the event implies."""
    if base_input.endswith("..."):
        return _fork_point(git, base_input.removesuffix("..."))
    if base_input:
        name, ancestry = re.split("(?=[~^])|$", base_input, maxsplit=1)  # `main~2` gives `main` and `~2`.
        return git.revision(_fetch_commit(git, name, with_history=bool(ancestry)) + ancestry).commit
    if request := event.get("pull_request"):
        # GitHub checks out a merge into the base, whose first parent differs from it by the pull request alone.
        parents = _parents_of_head(git)
        if parents[1:] == [request["head"]["sha"]]:
            return _fetch_commit(git, parents[0])
        return _fork_point(git, request["base"]["sha"])
    if group := event.get("merge_group"):
        return _fetch_commit(git, group["base_sha"])
    if "before" not in event:
        raise UsageError("This event has no base. Name one with the input `base`.")
    if event["before"].strip("0"):  # It is all zeros for the push of a new branch.
        return _fetch_commit(git, event["before"])
    return _fork_point(git, event["repository"]["default_branch"])


def _parents_of_head(git: Git) -> list[str]:
    """Return the parents from the commit's own header, which names them even in a shallow clone."""
    header = git.run("cat-file", "commit", "HEAD").partition("\n\n")[0]
    return re.findall(r"^parent (\w+)$", header, re.MULTILINE)


def _fork_point(git: Git, revision: str) -> str:
    return git.base(f"{_fetch_commit(git, revision, with_history=True)}...", "HEAD").commit


def _fetch_commit(git: Git, revision: str, with_history: bool = False) -> str:
    """Return a revision's commit, and fetch it unless the clone has it already."""
    is_shallow = bool(git.shallow_remedy())
    if not (is_shallow and with_history) and (commit := git.commit(revision)):
        return commit
    options = ["--quiet", "--no-tags"]
    if is_shallow:
        options.append("--unshallow" if with_history else "--depth=1")
    head = git.revision("HEAD").commit
    refs = [head if revision == "HEAD" else revision.removeprefix("origin/")]
    if with_history:  # A fork point needs the head's history too.
        refs.append(head)
    git.run("fetch", *options, "--end-of-options", "origin", *refs, **_credentials())
    return git.revision("FETCH_HEAD").commit


def _credentials() -> dict[str, str]:
    """Return the variables that give git the token, so that it is never written to a file."""
    token = job.read_input("TOKEN")
    if not token:
        return {}
    key = f"http.{os.environ.get('GITHUB_SERVER_URL', 'https://github.com')}/.extraheader"
    secret = base64.b64encode(f"x-access-token:{token}".encode()).decode()
    return {
        "GIT_CONFIG_COUNT": "2",
        "GIT_CONFIG_KEY_0": key,
        "GIT_CONFIG_VALUE_0": "",  # This drops a header that the checkout has kept.
        "GIT_CONFIG_KEY_1": key,
        "GIT_CONFIG_VALUE_1": f"Authorization: Basic {secret}",
    }
