"""The benchmarks and scripts are run by hand, so nothing else notices when their imports break."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("folder", ["benchmarks", "scripts"])
def test_each_one_can_be_imported(folder):
    names = sorted(path.stem for path in (ROOT / folder).glob("*.py"))
    command = [sys.executable, "-c", f"import {', '.join(names)}"]
    done = subprocess.run(command, cwd=ROOT / folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
