"""schemathesis, against the OpenAPI description of a real server."""

import os
import subprocess
import sys
from pathlib import Path

from service.bench.process import running_server


def test_no_generated_request_gets_a_5xx(model_arguments, folders, tmp_path):
    served = [*model_arguments, f"--gate={folders / 'deep'}", "--admin-key=k"]
    with running_server(*served) as (url, _):
        options = ["--checks=not_a_server_error", "--seed=1", "--max-examples=15"]
        options += ["--phases=examples,fuzzing", "--header=Authorization: Bearer k"]
        program = Path(sys.executable).with_name("schemathesis")
        command = [program, "run", f"{url}/openapi.json", *options]
        hooks = {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("contract_hooks.py"))}
        done = subprocess.run(
            command, capture_output=True, text=True, cwd=tmp_path, env=os.environ | hooks
        )
    assert done.returncode == 0, done.stdout[-5000:]
    assert "Tested: 17" in done.stdout
