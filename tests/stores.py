"""As much of S3 and of Google's store as reading takes, served on 127.0.0.1.

It has a process of its own, since Arrow makes some requests to Google's store with the GIL held.
"""

import contextlib
import json
import pickle
import re
import subprocess
import sys
import zlib
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest

SECRET = "top/Zq7x+1"
OBJECTS = {}
# The bytes of objects that it has sent, and how often it has listed.
COUNTS = {"sent": 0, "listings": 0}


class Store:
    """A bucket named `logs`. Its URLs name the endpoint and the user, so no other host is asked."""

    def __init__(self, port, scheme):
        self.port, self.scheme = port, scheme

    def put(self, objects):
        """Returns the counts since the last time."""
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("PUT", "/", pickle.dumps(objects))
            return json.load(connection.getresponse())

    def url(self, key, user="reader"):
        query = f"endpoint_override=127.0.0.1:{self.port}&scheme=http"
        if self.scheme == "s3":
            return f"s3://{user}:{SECRET}@logs/{key}?{query}&region=us-east-1"
        return f"gs://anonymous@logs/{key}?{query}&retry_limit_seconds=1"


@contextlib.contextmanager
def serving():
    """The port."""
    command = [sys.executable, __file__]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        try:
            yield int(server.stdout.readline())
        finally:
            server.kill()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_PUT(self):
        OBJECTS.update(pickle.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        counts = dict(COUNTS)
        COUNTS.update(sent=0, listings=0)
        self.answer(200, counts)

    def do_GET(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if "/b/logs" in url.path:
            self.as_google(unquote(url.path.partition("/b/logs")[2]), query)
        else:
            self.as_s3(unquote(url.path).removeprefix("/logs")[1:], query)

    do_HEAD = do_GET

    def as_s3(self, key, query):
        if "Credential=reader/" not in self.headers.get("Authorization", ""):
            self.answer(403, b"<Error><Code>AccessDenied</Code></Error>")
        elif not key:
            keys, prefixes = listed(query)
            entries = [
                f"<Contents><Key>{escape(x)}</Key><Size>{len(OBJECTS[x])}</Size></Contents>"
                for x in keys
            ]
            entries += [f"<CommonPrefixes><Prefix>{x}</Prefix></CommonPrefixes>" for x in prefixes]
            content = f"<KeyCount>{len(entries)}</KeyCount>{''.join(entries)}"
            self.answer(200, f"<ListBucketResult>{content}</ListBucketResult>".encode())
        elif key in OBJECTS:
            self.send_object(key, {"ETag": f'"{tag_of(key)}"'})
        else:
            self.answer(404, b"")

    def as_google(self, path, query):
        key = path.removeprefix("/o/")
        if path == "/o":
            keys, prefixes = listed(query)
            self.answer(200, {"items": [*map(described, keys)], "prefixes": prefixes})
        elif key not in OBJECTS or query.get("generation") not in (None, tag_of(key)):
            self.answer(404, {"error": {"code": 404, "message": "No such object"}})
        elif query.get("alt") == "media" and "denied" in key:
            self.answer(403, {"error": {"code": 403, "message": "no storage.objects.get"}})
        elif query.get("alt") == "media":
            self.send_object(key, {"x-goog-generation": tag_of(key)})
        else:
            self.answer(200, described(key))

    def send_object(self, key, headers):
        content = OBJECTS[key]
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and int(wanted[1]) >= len(content):
            self.answer(416, b"")
            return
        if wanted:
            start, size = int(wanted[1]), len(content)
            content = content[start : int(wanted[2] or size) + 1]
            headers["Content-Range"] = f"bytes {start}-{start + len(content) - 1}/{size}"
        COUNTS["sent"] += len(content) * (self.command == "GET")
        self.answer(206 if wanted else 200, content, headers)

    def answer(self, status, body, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def listed(query):
    """The keys and prefixes. With a delimiter, deeper keys show only as prefixes."""
    COUNTS["listings"] += 1
    prefix, keys, prefixes = query.get("prefix", ""), [], set()
    for key in sorted(key for key in OBJECTS if key.startswith(prefix)):
        name, slash, _ = key.removeprefix(prefix).partition("/")
        if slash and query.get("delimiter"):
            prefixes.add(f"{prefix}{name}/")
        else:
            keys.append(key)
    return keys, sorted(prefixes)


def tag_of(key):
    return str(zlib.crc32(OBJECTS[key]) + 1)


def described(key):
    found = {"bucket": "logs", "name": key, "size": len(OBJECTS[key]), "generation": tag_of(key)}
    return found | ({"contentEncoding": "gzip"} if "transcoded" in key else {})


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # Readers hang up on what they no longer want.
        print(server.server_port, flush=True)
        server.serve_forever()
