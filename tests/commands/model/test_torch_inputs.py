"""Inputs of torch and Hugging Face models. One process tries them all, because importing transformers is slow."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.full


def test_in_a_process_of_their_own():
    """torch stays out of the tests' own process, since other tests fork it or stand in for it."""
    script = Path(__file__).with_name("torch_input_checks.py")
    process = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
