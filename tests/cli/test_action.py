"""The GitHub Action: action.yml's own steps, in a shallow clone, against a mock of GitHub's API."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml
from helpers import COST_BENCHMARK, Repo

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
BRANCH = "x$(touch${IFS}pwned)`touch${IFS}pwned`"
BENCHMARK = COST_BENCHMARK + "\n    import os; assert 'secret' not in str(os.environ)\n"


class Api(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        github, url = self.server, urlsplit(self.path)
        query, path = parse_qs(url.query), url.path.removeprefix("/repos/team/lib")
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        status, answer = 200, {}
        if path == "/user" or self.headers["Authorization"] != "Bearer secret" or (body and github.is_read_only):
            status = 403
        elif self.command == "POST" and path == "/issues/7/comments":
            github.comments.append({"id": len(github.comments), "user": {"type": "Bot"}, **body})
        elif self.command == "PATCH":
            github.comments[int(path.removeprefix("/issues/comments/"))].update(body)
        elif path == "/issues/7/comments":
            answer = github.comments[100 * (int(query["page"][0]) - 1) :][:100]
        elif path == "/pulls/7":
            answer = {"number": 7, "head": {"sha": github.head}}
        else:
            is_ours = query["head"] == [f"stranger:{BRANCH}"]
            answer = [{"number": 7, "head": {"sha": github.head}}] if is_ours else []
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_PATCH = do_GET


class GitHub(HTTPServer):
    """A repository with a pull request, and a runner that knows as much of the workflow syntax as the Action uses."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Api)
        self.folder, self.comments, self.is_read_only, self.jobs = folder, [], False, 0
        self.origin = Repo(folder / "origin")
        self.origin.git("config", "uploadpack.allowAnySHA1InWant", "true")
        self.fork_point = self.origin.commit({"benchmarks/bench_it.py": BENCHMARK, "lib.py": "COST = 1"})
        self.origin.git("branch", BRANCH)
        self.base = self.origin.commit({"later.py": ""})
        (bin := folder / "temp/abreast/bin").mkdir(parents=True)
        for name in ("python", "abreast"):
            (bin / name).write_text(f'#!/bin/sh\nexec {sys.executable} -W default "$@"\n')
            (bin / name).chmod(0o755)
        self.python, self.is_storage_full = bin / "python", False

    def push(self, files):
        self.origin.git("checkout", "-q", BRANCH)
        self.head = self.origin.commit(files)
        self.origin.git("checkout", "-qB", "merge", "main")
        self.origin.git("merge", "-q", "--no-edit", BRANCH)
        return {"pull_request": {"number": 7, "title": BRANCH, "head": {"sha": self.head}, "base": {"sha": self.base}}}

    def job(self, event, name="pull_request", branch="merge", **inputs):
        self.jobs += 1
        work, files = self.folder / f"job{self.jobs}", self.folder / f"files{self.jobs}"
        subprocess.run(["git", "clone", "-q", "--depth=1", "-b", branch, self.origin.path.as_uri(), work], check=True)
        files.mkdir()
        (files / "event").write_text(json.dumps(event))
        context = {f"inputs.{key}": str(spec["default"]) for key, spec in ACTION["inputs"].items()}
        context |= {f"inputs.{key.replace('_', '-')}": value for key, value in {"token": "secret", **inputs}.items()}
        context |= {"github.event_name": name, "steps.python.outputs.python-path": str(self.python)}
        (files / "env").touch()
        github_variables = {
            "EVENT_NAME": name,
            "EVENT_PATH": files / "event",
            "OUTPUT": files / "output",
            "HEAD_REF": BRANCH,
        }
        github_variables |= {
            "STEP_SUMMARY": files / "summary",
            "REPOSITORY": "team/lib",
            "RUN_ID": "1",
            "ENV": files / "env",
        }
        github_variables |= dict.fromkeys(("API_URL", "SERVER_URL"), f"http://127.0.0.1:{self.server_port}")
        variables = os.environ | {f"GITHUB_{key}": str(value) for key, value in github_variables.items()}
        variables |= {"RUNNER_TEMP": str(self.folder / "temp"), "no_proxy": "127.0.0.1"}
        variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"

        def substitute(fields):
            return {k: re.sub(r"\$\{\{ (\S+) }}", lambda m: context.get(m[1], ""), str(v)) for k, v in fields.items()}

        self.log, status = "", 0
        for step in ACTION["runs"]["steps"]:
            conditions = re.findall(r"(\S+) ([!=])= '(.*?)'", step.get("if", ""))
            if status or not all((context[key] == value) == (sign == "=") for key, sign, value in conditions):
                continue
            if "uses" in step:
                if "upload" in step["uses"] and self.is_storage_full:
                    status = 0 if step.get("continue-on-error") else 1
                else:
                    self.use(step["uses"], substitute(step["with"]))
                continue
            (files / "output").write_text("")
            done = subprocess.run(
                ["bash", "-eo", "pipefail", "-c", step["run"]],
                cwd=work / substitute(step).get("working-directory", "."),
                env=variables | substitute(step["env"]),
                capture_output=True,
                text=True,
            )
            status, self.log = done.returncode, self.log + done.stdout + done.stderr
            outputs = (line.partition("=") for line in (files / "output").read_text().splitlines())
            context |= {f"steps.{step.get('id')}.outputs.{key}": value for key, _, value in outputs}
            variables |= dict(line.split("=", 1) for line in (files / "env").read_text().splitlines())
        # The steps run `python -I`, which does not load tests/startup/sitecustomize.py.
        assert not re.search(r"/abreast/\S+\.py:\d+: \w*(Deprecation|Future)Warning", self.log), self.log
        assert not list(self.folder.rglob("pwned"))
        assert "Traceback" not in self.log, self.log
        self.summary = (files / "summary").read_text() if (files / "summary").exists() else ""
        return status

    def use(self, action, inputs):
        artifacts = self.folder / "artifacts"
        if "upload" in action:
            shutil.copytree(inputs["path"], artifacts / inputs["name"], dirs_exist_ok=True)
        elif "download" in action:
            for artifact in artifacts.glob(inputs.get("name") or inputs["pattern"]):
                folder = Path(inputs["path"], artifact.name if "pattern" in inputs else "")
                shutil.copytree(artifact, folder, dirs_exist_ok=True)


@pytest.fixture
def github(tmp_path):
    with GitHub(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_finding_fails_the_job_and_one_comment_follows_the_pull_request(github):
    github.comments += [{"id": n, "user": {"type": "User"}, "body": "Looks good"} for n in range(120)]
    first = github.push({"lib.py": "COST = 2", "pyproject.toml": "[tool.abreast]\nfail-on = []"})
    assert github.job(first, arguments=f"--metadata 'branch={BRANCH}'") == 1
    assert f"{github.base[:7]} → working tree" in github.summary
    assert "1 regression" in github.summary
    assert "head lacks" not in github.summary
    assert "1 regression" in github.comments[120]["body"]
    assert "1 regression" in (github.folder / "artifacts/abreast/report.html").read_text()

    github.comments[0]["body"] = copied = github.comments[120]["body"]
    assert github.job(github.push({"lib.py": "COST = 1", "pyproject.toml": None}), branch=BRANCH) == 0
    assert github.fork_point[:7] in github.summary
    assert [len(github.comments), github.comments[0]["body"]] == [121, copied]
    assert "No regressions." in github.comments[120]["body"]

    assert github.job(first, arguments="--no-such-option") == 2  # an old job that ends late
    assert "There is no result." in github.summary
    assert "No regressions." in github.comments[120]["body"]


def test_a_fork_gets_its_summary_and_a_second_workflow_comments(github):
    event, github.is_read_only = github.push({"lib.py": "COST = 2"}), True
    assert github.job(event, name="pull_request_target") == 2
    assert not github.summary
    assert github.job(event) == 1
    assert "::warning::" in github.log
    assert "1 regression" in github.summary
    assert not github.comments
    github.is_read_only = False
    run = {"id": 1, "event": "pull_request", "conclusion": "failure", "head_sha": github.head, "head_branch": BRANCH}
    run["head_repository"] = {"owner": {"login": "stranger"}}
    assert github.job({"workflow_run": run}, name="workflow_run", branch="main") == 0
    assert "1 regression" in github.comments[0]["body"]


def test_a_failed_upload_does_not_stop_the_comment(github):
    github.is_storage_full = True
    assert github.job(github.push({"lib.py": "COST = 1.0"})) == 0
    assert "No regressions." in github.comments[0]["body"]


def test_a_python_that_needs_its_library_path(github):
    needs_library = f'case ":$LD_LIBRARY_PATH:" in *:{github.python.parents[1]}/lib:*) ;; *) exit 127 ;; esac'
    github.python.write_text(github.python.read_text().replace("exec", f"{needs_library}\nexec"))
    assert github.job(github.push({"lib.py": "COST = 1.0"})) == 0
    assert "No regressions." in github.comments[0]["body"]


@pytest.mark.parametrize("base", ["origin/main...", "main~1", "HEAD^"])
def test_a_base_that_is_named(github, base):
    assert github.job(github.push({"lib.py": "COST = 2"}), branch=BRANCH, base=base, arguments="--smoke") == 0
    assert github.fork_point[:7] in github.summary


def test_shards_of_a_push_are_merged_and_a_missing_one_fails(github):
    github.push({"lib.py": "COST = 1.0"})
    event = {"before": github.base}
    assert github.job(event, "push", arguments="--shard 1/2") == 0
    assert github.job(event, "push", merge="abreast") == 3
    assert "It lacks shard 2 of 2." in github.summary


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_actionlint_passes_the_steps_and_the_documented_workflows():
    shutil.copy(ROOT / "action.yml", ".")
    subprocess.run(["git", "init", "-q"], check=True)
    (folder := Path(".github/workflows")).mkdir(parents=True)
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}  # it reads steps only in a workflow
    jobs = {"steps": {"runs-on": "ubuntu-latest", "steps": ACTION["runs"]["steps"]}}
    (folder / "steps.yml").write_text(yaml.safe_dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": jobs}))
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.DOTALL)
    for number, text in enumerate(examples):
        (folder / f"{number}.yml").write_text(text.replace("OWNER/abreast@REF", "./"))
    done = subprocess.run(["actionlint"], capture_output=True, text=True)
    assert (len(examples), done.returncode, done.stdout) == (3, 0, "")
