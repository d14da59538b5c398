"""What is masked, and what must be left alone. Every secret here is made up."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from abreast.commands.run.result import SuiteRun
from abreast.commands.saved.readers.common import new_samples
from abreast.commands.shared.resume import ResumeLog
from abreast.common import redaction
from abreast.common.errors import UsageError, describe_error
from abreast.common.redaction import Redactor, protect, redact
from abreast.results.masking import masked_run
from abreast.results.row import Row, new_metric, new_row
from abreast.worker.labels import label

KEY = "made-up-Zq81xT0pLm4Vw7Rk"


@pytest.fixture(autouse=True)
def nothing_protected(monkeypatch):
    monkeypatch.setattr(redaction, "_protected_values", set())


@pytest.mark.parametrize(
    "template",
    [
        "postgres://<me:pw>@db/x",
        "postgres://<me:a/b+c>@db/x",
        "postgres://<me:12/b>@db/x",
        "redis://<:p@ss>@db",
        "git+https://<t0ken>@example.invalid/repo@main",
        "f[url=postgres://<me:a-long-passw>…,n=1]",
        "GET https://example.invalid/a?key=<abc>&page=2&sig=<a%2Fb> failed",
        "https://example.invalid/a?X-Amz-Signature=<abc>&X-Amz-Date=2026",
        "f[url=http://example.invalid?key=<abc>,n=1]",
        "f[password=<abc>,n=1]",
        "f[n=1,api_key=<abc>]",
        "Authorization: Basic <bWU6cHc=> was refused",
        "{'Authorization': <'Token abc123'>, 'Accept': 'text/html'}",
        "curl -H 'X-Api-Key: <abc>' -H \"api-key:<def>\" -H 'Cookie: <a=1; b=2>' example.invalid",
        "curl -u me:<pw> example.invalid",
        "curl --user 'me:<pw>' example.invalid",
        "DB_PASS=<pw> PGPASSWORD=<1234> AWS_SECRET_ACCESS_KEY=<a/b> WANDB_KEY=<abc> make",
        "Building with `HF_TOKEN=<abc> make` failed",
        "connect(user='me', password=<'a b'>, port=5)",
        "login --password <pw> --verbose",
        "password: <hunter2>",
        f"Incorrect API key provided: <sk-{'a1' * 12}>.",
    ],
)
def test_a_credential_is_masked_by_its_place(template):
    text = template.replace("<", "").replace(">", "")
    pieces = template.replace(">", "<").split("<")
    assert redact(text) == "***".join(pieces[::2])


@pytest.mark.parametrize(
    "text",
    [
        "bench.py::attention[pass=forward,key=layer1.weight,token=the,signature=(i,j)]",
        "generate[eos_token=<|endoftext|>,max_tokens=5,use_password=True]",
        "tests/test_secret.py::TestPassword::test_token[a-1]",
        "MAX_TOKEN=4096 SINGLE_PASS=yes SORT_KEY=name TOKENIZER=gpt2 PWD=/home",
        "tiktoken==0.12 secret==1.0",
        "git+https://example.invalid:8443/repo@main http://localhost:4873/@scope/package",
        "http://host:8000/a/long/pa…",
        "docker run -u 1000:1000 python -u script.py:main",
        "Give --api-key or set OPENAI_API_KEY.",
        "No such option: --api-key (Possible options: --api-key-env)",
        "Wrong password: try again. KeyError: 'key'. Bearer authentication failed.",
        "serve --pass fuse --key tls.pem --tokenizer gpt2",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert redact(text) == text


@pytest.mark.parametrize("name", ["OPENAI_API_KEY", "HF_TOKEN", "DB_PASS", "PGPASSWORD", "MY_KEY", "API_KEY_2"])
def test_a_secret_of_the_environment_is_masked_anywhere(monkeypatch, name):
    monkeypatch.setenv(name, KEY)
    assert redact(f"Refused {KEY}, and x{KEY}x.") == "Refused ***, and x***x."


def test_a_password_inside_a_variable_or_a_command_is_masked_anywhere(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://alice:first/pw1@db/x")
    protect("curl -u bob:second2 example.invalid")
    assert redact("alice first/pw1 first%2Fpw1 bob second2 a1second2") == "alice *** *** bob *** a1second2"


@pytest.mark.parametrize("value", ["", "1", "true", "4096", "0.125", "postgres", "EMPTY", "complete", "/"])
def test_a_secret_that_reads_as_ordinary_text_changes_nothing(monkeypatch, value):
    run = suite_run(new_row(f"f[n={value}]", {"time": new_metric("time", mean=0.125)}, params={"n": value}))
    before = run.render("json")
    monkeypatch.setenv("MY_SECRET", value)
    assert run.render("json") == before


@pytest.mark.parametrize("name", ["CACHE_KEY", "HF_TOKEN_PATH", "GIT_AUTHOR_NAME", "TOKENIZER", "SSH_AUTH_SOCK"])
def test_other_variables_are_no_secrets(monkeypatch, name):
    monkeypatch.setenv(name, KEY)
    assert redact(KEY) == KEY


def test_shortening_leaves_no_part_of_a_secret(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", KEY)
    assert redact(label("x" * 45 + KEY)) == "x" * 45 + "***…"
    assert "made-up" not in describe_error(ValueError("x" * 490 + KEY))
    assert str(UsageError(f"Bad {KEY}")) == "Bad ***"


FRAGMENTS = ["https://", "me:", "pw1", "@", "/", "?key=", "password=", ",n=", "]", " ", "--token ", "'", "***", "#2"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)


@given(st.lists(TEXTS, max_size=8))
def test_different_names_stay_different(names):
    assert len(set(Redactor().sanitize_names(names).values())) == len(set(names))


def suite_run(*rows, **fields):
    return SuiteRun(started="2026-01-01T00:00:00", ending="complete", rows=list(rows), **fields)


def test_rows_that_differ_only_in_a_password_keep_their_own_ids_and_samples():
    names = [f"psql postgres://me:{password}@db" for password in ("first", "second")]
    samples = [new_samples([1.0]) | {"id": name} for name in reversed(names)]
    run = masked_run(suite_run(*(new_row(name, {}) for name in names), samples=samples))
    assert [row["id"] for row in run.rows] == ["psql postgres://***@db", "psql postgres://***@db#2"]
    assert [each["id"] for each in run.samples] == ["psql postgres://***@db#2", "psql postgres://***@db"]
    assert masked_run(run) is run


def test_metadata_and_parameters_are_masked_by_their_names():
    params = {"password": "abc", "token": "the", "urls": [1, "https://me:pw@db"]}
    run = suite_run(new_row("f", {}, params=params), metadata={"DB_PASS": "abc", "key": "name", "caf\udce9": "\udce9"})
    document = json.loads(run.render("json"))
    assert document["metadata"] == {"DB_PASS": "***", "key": "name", "caf\\udce9": "\\udce9"}
    assert document["rows"][0]["params"] == {"password": "***", "token": "the", "urls": [1, "https://***@db"]}


def test_a_resume_log_holds_no_credential(tmp_path):
    def open_log():
        return ResumeLog(tmp_path / "log", Row, steps="rows", subject="f[password=hunter2]")

    open_log().add(new_row("f", {}, params={"url": "https://me:hunter2@db"}))
    assert "hunter2" not in (tmp_path / "log").read_text()
    assert open_log().earlier[0]["params"] == {"url": "https://***@db"}
