"""HTTP as clients really speak it, and clients that misbehave."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from logs import click_rows
from servers import serving

from manyhot.serving.server.protocol import MAX_HEAD_BYTES

ROWS = click_rows(4, seed=3)
FILES = 256
WITH_FEW_FILES = f"""
import resource
from manyhot.cli import main
resource.setrlimit(resource.RLIMIT_NOFILE, ({FILES}, {FILES}))
main()
"""
UPGRADE = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"


@pytest.fixture(scope="module")
def server(model):
    with serving(model, python=("-c", WITH_FEW_FILES)) as server:
        yield server
        assert server.log.splitlines()[-1].startswith("manyhot: serving")


def request(rows=1, *, is_chunked=False, headers=b""):
    body = json.dumps({"rows": ROWS[:rows]}).encode() + b"\r\n\r\n"
    head = b"POST /predict HTTP/1.1\r\n" + headers
    if not is_chunked:
        return head + b"content-LENGTH: %d\r\n\r\n%s" % (len(body), body)
    chunks = (b"%x\r\n%s\r\n" % (len(piece), piece) for piece in (body[:7], body[7:], b""))
    return head + b"Transfer-Encoding: chunked\r\n\r\n" + b"".join(chunks)


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), 60)


def megabytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s+(\d+)", status)[1]) >> 10


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.integers(0, len(ROWS)),
            st.booleans(),
            st.sampled_from([b"", UPGRADE]),
            st.sampled_from([b"", b"\r\n", b"\r\n\r\n"]),
        ),
        max_size=6,
    ),
    st.integers(1, 700) | st.integers(1, 4),
)
def test_all_requests_are_answered_in_order_however_they_are_cut(server, asked, step):
    stream = b"".join(
        request(rows, is_chunked=is_chunked, headers=headers) + gap
        for rows, is_chunked, headers, gap in asked
    )
    with connect(server) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(stream), step):
            connection.sendall(stream[start : start + step])
        connection.shutdown(socket.SHUT_WR)
        received = b"".join(iter(lambda: connection.recv(1 << 16), b""))
    answers = re.findall(rb"HTTP/1.1 200 [^{]*(\{.*?\})", received)
    assert [len(json.loads(x)["predictions"]) for x in answers] == [x[0] for x in asked]


@pytest.mark.parametrize(("excess", "status"), [(0, b"200"), (1, b"400")])
def test_a_head_has_the_stated_limit(server, excess, status):
    start = b"GET /health HTTP/1.1\r\nX: "
    with connect(server) as connection:
        connection.sendall(start.ljust(MAX_HEAD_BYTES + excess - 4, b"x") + b"\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 " + status


def test_headers_after_the_last_chunk_are_limited_too(server):
    with connect(server) as connection:
        connection.sendall(request(is_chunked=True)[:-2])
        with contextlib.suppress(ConnectionError):
            connection.sendall(b"X: " + b"x" * 8 * MAX_HEAD_BYTES)
        assert connection.recv(12) == b"HTTP/1.1 400"


@pytest.mark.parametrize("header", [b"", b"Connection: close\r\n"])
def test_a_probe_may_ask_for_the_head_alone(server, header):
    with connect(server) as connection:
        connection.sendall(b"HEAD /health HTTP/1.1\r\n%s\r\n" % header)
        assert re.fullmatch(rb"HTTP/1.1 200 .*\r\n\r\n", connection.recv(1000), re.DOTALL)


def test_a_client_may_wait_for_leave_to_send_its_body(server):
    head, gap, body = request(headers=b"Expect: 100-continue\r\n").partition(b"\r\n\r\n")
    with connect(server) as connection:
        connection.sendall(head + gap)
        assert connection.recv(1000).startswith(b"HTTP/1.1 100")
        connection.sendall(body)
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")


def test_a_client_that_reads_no_answers_is_not_read_from(server):
    idle, many = megabytes(server), b"GET /openapi.json HTTP/1.1\r\n\r\n" * 10_000
    with connect(server) as connection:
        connection.settimeout(1)
        with pytest.raises(TimeoutError):
            for _ in range(200):
                connection.sendall(many)
        assert server.post({"rows": ROWS})[0] == 200
        assert megabytes(server) < idle + 10


@pytest.mark.parametrize("said", [b"", b"POST /pre"])
def test_idle_connections_make_room_and_silent_ones_go_first(server, said):
    with contextlib.ExitStack() as stack:
        regular = stack.enter_context(connect(server))
        regular.sendall(request())
        assert regular.recv(1000).startswith(b"HTTP/1.1 200")
        for _ in range(FILES + 50):
            stack.enter_context(connect(server)).sendall(said)
        assert server.post({"rows": ROWS})[0] == 200
        if not said:
            regular.sendall(request())
            assert regular.recv(1000).startswith(b"HTTP/1.1 200")


JAVA = """
import java.net.URI;
import java.net.http.*;

class Client {
    public static void main(String[] given) throws Exception {
        var body = HttpRequest.BodyPublishers.ofString(given[1]);
        var request = HttpRequest.newBuilder(URI.create(given[0])).POST(body).build();
        var answer = HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString());
        System.out.print(answer.body());
    }
}
"""
NODE = """
const [, url, body] = process.argv;
fetch(url, {method: "POST", body}).then(answer => answer.text()).then(console.log);
"""


@pytest.mark.parametrize("client", ["curl", "curl --http2", "java", "node"])
def test_other_languages_score_with_their_defaults(server, tmp_path, monkeypatch, client):
    program, *options = client.split()
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    url, body = f"http://127.0.0.1:{server.port}/predict", json.dumps({"rows": ROWS})
    (source := tmp_path / "Client.java").write_text(JAVA)
    arguments = {"curl": [url, "-d"], "java": [source, url], "node": ["-e", NODE, url]}[program]
    done = subprocess.run([program, *options, *arguments, body], capture_output=True, check=True)
    assert json.loads(done.stdout) == server.post(body)[1]
