"""The wheel, installed outside the checkout."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_file_of_both_packages(tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--no-build-isolation", f"--target={tmp_path}", ROOT], check=True)

    def files(root):
        found = (path for name in ("service", "alignment") for path in (root / name).rglob("*.*"))
        return {path.relative_to(root) for path in found if "__pycache__" not in path.parts}

    assert files(tmp_path) == files(ROOT)
    assert Path("service/gates/small/gate.safetensors") in files(tmp_path)
    assert "sidegate = " in next(tmp_path.glob("*.dist-info/entry_points.txt")).read_text()
