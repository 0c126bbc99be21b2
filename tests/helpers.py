"""Paths and small tools that the tests share."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "data"
SHARED = ROOT.parent / "shared"
ORIGINAL = SHARED / "original"

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the reference files are not beside the checkout")


class Result(NamedTuple):
    code: int
    out: str
    err: str


def script(name, *words):
    return [sys.executable, str(ROOT / "bin" / f"{name}.py"), *map(str, words)]


def run_script(name, *words, env=None, cwd=None):
    """Runs bin/NAME.py as a real process."""
    done = subprocess.run(
        script(name, *words),
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        cwd=cwd,
        timeout=600,
    )
    return Result(done.returncode, done.stdout, done.stderr)
