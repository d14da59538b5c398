"""Runs the commands and the code of the README and the docs, in a small project that has the names they use.

What would take a download, a GPU or minutes has a stand-in. Other tests run the README's demo and lint the workflows.
"""

import contextlib
import ensurepip
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import servers
from helpers import cli, make_wheel, pythonpath, write
from models import doubler

import abreast

ROOT = Path(__file__).parents[2]
PAGES = {file.name: file for file in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PROJECT = {
    ".gitignore": "*.json\n*.html\n*.xlsx\n*.md\nresults\nserving_results\n",
    "setup.py": "",
    "chats.jsonl": '{"prompt": "Hello."}',
    "production.jsonl": "\n".join(
        json.dumps({"timestamp": 50 * n, "input_length": 8, "output_length": 4}) for n in range(9)
    ),
    "ShareGPT.json": json.dumps(
        [{"conversations": [{"from": speaker, "value": "Some words. " * 6} for speaker in ("human", "gpt")]}]
    ),
    "pyproject.toml": "[tool.abreast]\nbuild = false\nthreshold = '20%'",
    "lib.py": "COST = 1",
    "benchmarks/bench_it.py": """
        import abreast, lib

        @abreast.benchmark(params={"seq": [1024], "mode": ["eager"]}, knobs={"block": [16, 32]})
        def self_attention_resnet50(seq, mode, block=16):
            return abreast.Work(lambda x: abreast.Timed(lib.COST / block, x + 1), args=(seq,))
    """,
}
STAND_INS = {
    r"self_attention\[seq=1024\]": "self_attention_resnet50",
    r"--inputs reviews\.txt": "",
    "fp32,int8,int8:weights": "fp32,fp16",
    "--think-time 5 --concurrency 32": "--think-time 0.01 --concurrency 2",
    "--endpoint embeddings --batch-size 16": "--endpoint completions",  # The mock only generates text.
    r"hf:[\w/-]+": "net.onnx",
    r"nets\.py:detector": "net.onnx",
    "builtin:models": "benchmarks",
    r"(old|new)/bin/python": sys.executable,
    r"--index-url \S+": "--pre'",
    "torch(?===| --|$)": "peer",
    "s3://bucket": "../bucket",
    r"aws s3 cp --recursive s3://wheels/\{commit\}": "cp lib.py",
    "--cpus 2-5": f"--cpus {min(os.sched_getaffinity(0))}",
    r"sudo (.*) --gpu-clock \d+": r"\1",
    "abreast machine$": "abreast machine --max-pairs 5",
    r"--backend eager,\S+|backend=\[.*?\], ": "",
    "fp32,bf16,int8": "fp32,bf16",
    r"(abreast model .*)": r"\1 --smoke --backend onnxruntime",
    r"(abreast load .*)": r"\1 --requests 2x",
    r"(--output-len|input_len=) ?1024": r"\1 4",
    "--find-capacity": "--find-capacity --max-time 2",
    r"batch_size=\[1, 8\]": r"\g<0>, smoke=True, backend='onnxruntime'",
}


def blocks(page, *languages):
    all_blocks = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)
    return [text for language, text in all_blocks if language in languages]


def commands(page):
    lines = "".join(blocks(page, "", "sh")).replace("\\\n", "").splitlines()
    return [line.partition("  #")[0].strip() for line in lines if re.match("(sudo )?abreast ", line)]


def adapted(text, more):
    for pattern, stand_in in (STAND_INS | more).items():
        text = re.sub(pattern, stand_in, text)
    return text


@pytest.fixture
def project(repo, tmp_path, monkeypatch):
    """Make the project, and yield the stand-ins for addresses."""
    repo.commit(PROJECT)
    repo.git("tag", "v1.2")
    repo.commit({"lib.py": "COST = 2"})
    repo.git("tag", "v1.3")
    for version in ("2.10.0", "2.12", "2.13.0", "2.14.0.dev20260601", "2.14.0.dev20260701"):
        make_wheel(tmp_path / "wheels", "peer", version, "")
    # `bisect --package` lists versions with pip, which it installs if the environment has none.
    shutil.copytree(Path(ensurepip.__file__).with_name("_bundled"), tmp_path / "wheels", dirs_exist_ok=True)
    doubler("net.onnx", width=4)
    abreast.run().save("run.json")
    for name in ("old", "new", "monday", "tuesday", "results/one", "serving_results/one"):
        write(".", {f"{name}.json": Path("run.json").read_text()})
    variables = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path / "wheels", "ABREAST_SYSTEM_ROOT": tmp_path / "root"}
    for name, value in (variables | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, str(value))
    with contextlib.closing(servers.MockServer()) as server:
        port = server.url.rpartition(":")[2]
        yield {"--port 8000": f"--port {port}", r"http://127\.0\.0\.1:800\d|localhost:8000|\bURL\b": server.url}


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page) and page != "measurements.md"])
@pytest.mark.full
def test_the_commands(page, project, request):
    if page == "ci.md":
        project["tcp://scheduler:8786"] = request.getfixturevalue("cluster")
    for command in commands(page):
        if "--trace" in command or "--num-prompts" in command:  # These have their own number of requests.
            project |= {" --requests 2x": "", "--num-prompts 500": "--num-prompts 16"}
        done = subprocess.run(adapted(command, project), shell=True, capture_output=True, text=True)
        assert done.returncode in (0, 1), (command, done.stderr, done.stdout)
        assert done.stdout, (command, done.stderr, done.stdout)


@pytest.mark.full
def test_the_python_functions(project):
    names = {"abreast": abreast, "f": abs, "g": abs, "x": -1}
    abreast.record_goldens()
    [text] = blocks("commands.md", "python")
    for line in adapted(text, project | {r"args=\(x,\)": "args=(x,), max_time=2"}).splitlines():
        exec(line, names)
        assert names["run"].exit_status in (0, 1), line
    assert Path("run.xlsx").exists()


@pytest.mark.full
def test_the_settings_and_the_config(project):
    write(".", {"pyproject.toml": blocks("commands.md", "toml")[0]})
    os.rename("benchmarks", "perf")
    assert abreast.run(smoke=True).rows[0]["threshold"] == 0.05
    np.savez("photos.npz", np.ones((8, 4), "float32"))
    write(".", {"models.yaml": adapted(blocks("models.md", "yaml")[0], {})})
    assert {row["group"] for row in abreast.run("models.yaml", smoke=True).rows if row["status"] == "ok"} == {
        "net.onnx",
        "detector",
    }


@pytest.mark.full
def test_the_benchmarks_and_the_golden():
    library = """
        import torch
        def attention(q, k, v, block=0, causal=False):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
        naive_attention = lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v
    """
    start = "import abreast, torch\nfrom mylib import *\n"
    files = {"mylib.py": library, "benchmarks/bench_attention.py": blocks("README.md", "python")[0]}
    files["benchmarks/bench_variants.py"] = start + blocks("benchmarks.md", "python")[0]
    files["benchmarks/bench_score.py"] = start + blocks("reports.md", "python")[0].replace("...", "return int")
    write(".", files | {"test_it.py": start + blocks("goldens.md", "python")[0]})
    run = abreast.run(smoke=True)
    assert run.exit_status == 0
    assert [row["outputs"] for row in run.rows].count("match") == 4
    assert len(run.rows) == 8
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--golden-record", "test_it.py"], capture_output=True, text=True
    )
    assert "goldens: 1 recorded" in done.stdout, done.stdout


@pytest.mark.full
def test_the_tuning_code():
    benchmark, look_up, look_up_in_file, search = blocks("tuning.md", "python")
    start = "import abreast, numpy as np\nrand = lambda *_: np.eye(2)\n"
    start += "compile_matmul = lambda n, tile, *_: lambda a, b: abreast.Timed(1 / tile, a @ b)\n"
    write(".", {"benchmarks/bench_it.py": start + benchmark})
    assert cli("tune", "-k", "1024", "--trials=2", "--export=winners.json").returncode == 0
    names = {"abreast": abreast, "objective": lambda tile: abs(tile - 16)}
    names["objective"].__name__ = "objective"
    exec(look_up + search, names)
    assert names["run"].best == {"objective": {"tile": 16}}
    assert list(names["knobs"]) == ["tile", "unroll", "order"]
    exec(look_up_in_file, names)
    assert list(names["knobs"]) == ["tile", "unroll", "order"]


@pytest.mark.full
def test_the_backend(tmp_path, monkeypatch):
    runtime = """
        import onnx, onnxruntime, types
        compile_into = lambda folder, file: (folder / "model.bin").write_bytes(onnx.load(file).SerializeToString())
        def open_runner(file, device, threads):
            session = onnxruntime.InferenceSession(file.read_bytes())
            run = lambda arrays: session.run(None, {"x": arrays[0]})
            return types.SimpleNamespace(run=run, device=device, precision="fp32")
    """
    files = {"myruntime.py": runtime, "mine.py": "from myruntime import *\n" + blocks("models.md", "python")[-1]}
    files["mine-1.dist-info/entry_points.txt"] = "[abreast.backends]\nmine = mine"
    write("site", files | {"mine-1.dist-info/METADATA": "Name: mine\nVersion: 1"})
    monkeypatch.setenv("PYTHONPATH", pythonpath(tmp_path / "site"))
    doubler("net.onnx", width=4)
    [row] = abreast.model("net.onnx", backend="mine", smoke=True).rows
    assert row["reason"] is None
    assert row["outputs"] == "match"


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        file = PAGES[page].parent / target if target else PAGES[page]
        headings = re.findall(r"^#+ (.+)", file.read_text(), re.MULTILINE) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        assert file.exists(), (target, anchor)
        assert not anchor or anchor in anchors, (target, anchor)
