"""Commits the project in word_stats/ to a scratch repository, applies a pull request, and runs `abreast ab`."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROJECT = Path(__file__).parent / "word_stats"
GIT = ["git", "-c", "user.name=demo", "-c", "user.email=demo@example.org", "-c", "commit.gpgsign=false"]

with tempfile.TemporaryDirectory() as folder:
    shutil.copytree(PROJECT, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("pull_request", ".abreast"))
    for arguments in (["init", "-q", "-b", "main"], ["add", "-A"], ["commit", "-qm", "Add word_stats"]):
        subprocess.run([*GIT, *arguments], cwd=folder, check=True)
    shutil.copytree(PROJECT / "pull_request", folder, dirs_exist_ok=True)
    print("$ abreast ab", flush=True)
    status = subprocess.run([sys.executable, "-m", "abreast", "ab", *sys.argv[1:]], cwd=folder).returncode

print(f"\nExit status {status}.")
sys.exit(0 if status in (0, 1) else status)
