"""The pages that go from a log to a server, run as the scripts that they are."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[3] / "docs"


def run_page(name, folder):
    blocks = re.findall(r"^```bash\n(.*?)^```", (DOCS / name).read_text(), re.MULTILINE | re.DOTALL)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PORT": str(port), "PATH": path, "no_proxy": "127.0.0.1"}
    done = subprocess.run(
        ["bash", "-c", "".join(blocks)], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def test_the_job_publishes_a_model_and_goes_back(tmp_path):
    done = run_page("daily-job.md", tmp_path)
    assert "skipped logs/day1.csv" in done.stderr
    monday, tuesday, back = map(json.loads, re.findall(r'\{"predictions.*', done.stdout))
    assert monday == back
    assert monday["model"] != tuesday["model"]
    assert monday["predictions"] != tuesday["predictions"]


def test_the_loop_publishes_a_model_that_earns_more(tmp_path):
    done = run_page("choosing.md", tmp_path)
    assert re.search("Difference in reward.*This model is better", done.stdout)
    assert (tmp_path / "live").resolve().name == "tuesday"
