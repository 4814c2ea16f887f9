"""The page on the daily job, run as the script that it is."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs" / "daily-job.md"


def test_the_job_publishes_a_model_and_goes_back(tmp_path):
    script = "".join(re.findall(r"^```bash\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PORT": str(port), "PATH": path, "no_proxy": "127.0.0.1"}
    done = subprocess.run(
        ["bash", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "skipped logs/day1.csv" in done.stderr
    monday, tuesday, back = map(json.loads, re.findall(r'\{"predictions.*', done.stdout))
    assert monday == back
    assert monday["model"] != tuesday["model"]
    assert monday["predictions"] != tuesday["predictions"]
