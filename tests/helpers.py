import hashlib
import os
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import uv

# Work that reports `lib.COST` as its time: the ratio then says exactly whose code each side ran.
COST_BENCHMARK = """
    import abreast, lib

    @abreast.benchmark
    def cost():
        return lambda: abreast.Timed(lib.COST)
"""


def pythonpath(*folders):
    """Return a PYTHONPATH with these folders, under which deprecation warnings are still recorded."""
    return os.pathsep.join(map(str, [Path(__file__).parent / "startup", *folders]))


def pyproject(*dependencies, extra=""):
    return (
        '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'
        f'[project]\nname = "lib"\nversion = "1.0"\ndependencies = {list(dependencies)}\n{extra}'
    )


def write(folder, files):
    """Write files from their names and texts. A text of None removes the file."""
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            path.unlink()
        else:
            path.write_text(textwrap.dedent(text))


class Repo:
    def __init__(self, path):
        self.path = path
        path.mkdir()
        self.git("init", "-q", "-b", "main")

    def git(self, *arguments):
        command = ["git", "-c", "protocol.file.allow=always", *map(str, arguments)]
        return subprocess.run(command, cwd=self.path, check=True, capture_output=True, text=True).stdout.strip()

    def write(self, files):
        write(self.path, files)

    def commit(self, files):
        self.write(files)
        self.git("add", "-A")
        self.git("commit", "-qm", "Change", "--allow-empty")
        return self.git("rev-parse", "HEAD")

    def change(self, benchmark, before, after):
        """Commit a benchmark with `before` as `lib.py`, and then edit that file to `after`."""
        self.commit({"benchmarks/bench_it.py": benchmark, "lib.py": before})
        self.write({"lib.py": after})


def cli(*arguments, **options):
    command = [sys.executable, "-m", "abreast", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def rows(run, variant="head"):
    return {row["case"]: row for row in run.rows if row["variant"] == variant}


def only(run, variant="head"):
    [row] = rows(run, variant).values()
    return row


def ratio(run):
    """Return the time ratio of a run's only case, which must have run on both sides."""
    assert [row["status"] for row in run.rows] == ["ok", "ok"], run
    return round(only(run)["metrics"]["time"]["ratio"], 6)


def contents(folder):
    """Return a hash of each file in a folder, apart from those that abreast keeps."""
    files = [path for path in Path(folder).rglob("*") if path.is_file() and ".abreast" not in path.parts]
    return {path: hashlib.sha1(path.read_bytes()).hexdigest() for path in files}


def make_wheel(folder, name, version, code, requires=()):
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        f"{name}/__init__.py": code,
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {need}\n" for need in requires),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    Path(folder).mkdir(parents=True, exist_ok=True)
    path = Path(folder, f"{name}-{version}-py3-none-any.whl")
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in files.items():
            wheel.writestr(member, text)
    return path


def make_venv(folder, *install):
    python = Path(folder, "bin", "python")
    subprocess.run([uv.find_uv_bin(), "venv", "-q", "--python", sys.executable, folder], check=True)
    if install:
        subprocess.run([uv.find_uv_bin(), "pip", "install", "-q", "--python", python, *install], check=True)
    return python
