"""URLs, against as much of S3 as reading takes, served on this machine."""

import gzip
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import pandas as pd
import pytest
from logs import assert_same_examples, click_rows, csv_text, printed, read, refusal, write

from manyhot.data.formats.remote import _URL

ROWS = click_rows(300)
SECRET = "top/Zq7x+1"
OBJECTS = {
    "day 1.csv": csv_text(ROWS).encode(),
    "day.csv.gz": gzip.compress(csv_text(ROWS).encode()),
    "day.parquet": pd.DataFrame(ROWS).to_parquet(),
    "parts/_SUCCESS": b"",
    "parts/country=DE/part-0.csv": csv_text(ROWS[:100]).encode(),
    "parts/country=US/part-0.parquet": pd.DataFrame(ROWS[100:]).to_parquet(),
    "delta/_delta_log/0.json": b"{}",
    "delta/part-0.parquet": pd.DataFrame(ROWS).to_parquet(),
}


class Bucket(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        key, query = unquote(url.path).removeprefix("/logs").lstrip("/"), dict(parse_qsl(url.query))
        if "Credential=reader/" not in self.headers.get("Authorization", ""):
            self.answer(403, b"<Error><Code>AccessDenied</Code></Error>")
        elif not key:
            self.answer(200, listing(query.get("prefix", "")))
        elif key not in OBJECTS:
            self.answer(404, b"")
        elif wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self.answer(206, OBJECTS[key][int(wanted[1]) : int(wanted[2]) + 1])
        else:
            self.answer(200, OBJECTS[key])

    do_HEAD = do_GET

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def listing(prefix):
    entries = {}
    for key in (key for key in OBJECTS if key.startswith(prefix)):
        name, slash, _ = key.removeprefix(prefix).partition("/")
        folder = f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>"
        file = f"<Contents><Key>{key}</Key><Size>{len(OBJECTS[key])}</Size></Contents>"
        entries[name] = folder if slash else file
    content = f"<KeyCount>{len(entries)}</KeyCount>{''.join(entries.values())}"
    return f"<ListBucketResult>{content}</ListBucketResult>".encode()


@pytest.fixture(scope="module")
def url():
    """With its endpoint, region and credentials, so that the client asks no other host."""
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        query = f"endpoint_override=127.0.0.1:{server.server_port}&scheme=http&region=us-east-1"
        yield lambda key, user="reader": f"s3://{user}:{SECRET}@logs/{key}?{query}"
        server.shutdown()


@pytest.mark.parametrize("key", ["day 1.csv", "day.csv.gz", "day.parquet"])
def test_an_object_is_read_as_a_file_is(tmp_path, url, key):
    logs = write(tmp_path / "log", ROWS), url(key)
    assert_same_examples(*(read(log, label="click")[1] for log in logs))


def test_a_prefix_is_a_folder_with_its_columns(tmp_path, url):
    rows = [row | {"country": "DE" if n < 100 else "US"} for n, row in enumerate(ROWS)]
    logs = write(tmp_path / "log", rows), url("parts")
    assert_same_examples(*(read(log, label="click")[1] for log in logs))


def test_the_secret_is_neither_printed_nor_saved(tmp_path, url):
    training = "train", "--label", "click", "--out", tmp_path / "m"
    said = [
        refusal(*training, url("none.csv")),
        refusal(*training, url("day.parquet", user="other")),
        refusal(*training, url("delta")),
        printed(*training, url("day.parquet")),
    ]
    assert "s3://logs/none.csv: No such file" in said[0]
    assert "cannot read s3://logs/day.parquet" in said[1]
    assert "s3://logs/delta is a Delta Lake table" in said[2]
    saved = (x.read_text("latin-1") for x in (tmp_path / "m").rglob("*") if x.is_file())
    assert not any("Zq7x" in text for text in [*said, *saved])


def test_a_port_is_no_password():
    found = _URL.fullmatch("hdfs://master:8020/user/ann@corp/log.csv")
    assert found.group("login", "host", "path") == (None, "master:8020", "/user/ann@corp/log.csv")


def test_other_urls_are_refused_with_a_way_round(tmp_path):
    assert "pipe any other in" in refusal("train", "ftp://127.0.0.1/log", "--out", tmp_path / "m")
