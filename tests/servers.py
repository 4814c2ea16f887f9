"""`manyhot serve` in a process of its own, on a free port of 127.0.0.1."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def eventually(condition, seconds=120):
    ends = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < ends, "waited too long"
        time.sleep(0.02)
    return found


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        pattern = re.compile(r"http://127\.0\.0\.1:(\d+)")
        eventually(lambda: pattern.search(self.log) or process.poll() is not None)
        assert process.poll() is None, self.log
        self.port = int(pattern.search(self.log)[1])

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def get(self, path):
        with self.connect() as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            assert response.status == 200
            return response.read().decode()

    def post(self, body, headers=None):
        """The status and the JSON of the answer."""
        with self.connect() as connection:
            body = json.dumps(body) if type(body) is dict else body
            connection.request("POST", "/predict", body, headers or {})
            response = connection.getresponse()
            return response.status, json.load(response)

    def version(self):
        return json.loads(self.get("/model"))["version"]

    def metrics(self):
        lines = [line for line in self.get("/metrics").splitlines() if line[0] != "#"]
        return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines)}


@contextlib.contextmanager
def serving(*arguments, python=("-m", "manyhot")):
    command = [sys.executable, *python, "serve", *map(str, arguments), "--port", "0"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            yield Server(process, log)
        finally:
            process.terminate()
