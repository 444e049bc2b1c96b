"""A real S3 server, a web server, and a proxy that delays or spoils requests. All listen on 127.0.0.1 only."""

import contextlib
import http.client
import http.server
import os
import re
import subprocess
import sys
import threading
import time
import urllib.parse
from pathlib import Path

KEY_ID, SECRET = "DUMMYKEYID", "dummy-secret-key"

_MOTO = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.disable()
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


def environment(endpoint):
    """Variables under which nothing asks any other server, nor reads the user's own credentials."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


class S3:
    """moto in a process of its own, with boto3 to look at what it holds."""

    def __enter__(self):
        import boto3

        self._process = subprocess.Popen(
            [sys.executable, "-c", _MOTO],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | environment("http://127.0.0.1:9"),
        )
        self.port = int(self._process.stdout.readline())
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://127.0.0.1:{self.port}",
            aws_access_key_id=KEY_ID,
            aws_secret_access_key=SECRET,
        )
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.communicate()

    def put(self, url, content, **settings):
        bucket, key = _split(url)
        self.client.put_object(Bucket=bucket, Key=key, Body=content, **settings)

    def delete(self, url):
        bucket, key = _split(url)
        self.client.delete_object(Bucket=bucket, Key=key)

    def upload(self, folder, url, **settings):
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            self.put(f"{url}/{path.relative_to(folder).as_posix()}", path.read_bytes(), **settings)

    def keys(self, url):
        bucket, prefix = _split(url + "/")
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return [each["Key"].removeprefix(prefix) for page in pages for each in page.get("Contents", [])]

    def contents(self, url):
        bucket, prefix = _split(url + "/")
        return {
            key: self.client.get_object(Bucket=bucket, Key=prefix + key)["Body"].read()
            for key in self.keys(url)
        }


def _split(url):
    return url.removeprefix("s3://").split("/", 1)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        line = f"{self.command} {self.path}"
        with server.counting(line):
            time.sleep(server.delay)
            fault = server.fault_for(line)
            if isinstance(fault, int):
                status, headers, content = fault, {}, f"No, not {self.path}".encode()
            else:
                status, headers, content = server.answer(self, body)
        self.close_connection = fault in ("drop", "cut")
        if fault != "drop":
            self.send_response_only(status)
            for name, value in ({"content-length": len(content)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    do_HEAD = do_PUT = do_DELETE = do_GET

    def log_message(self, *arguments):
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.delay = 0
        self.requests = []
        self.most_at_once = self._at_once = 0
        self.faults = []
        self._lock = threading.Lock()

    def spoil(self, pattern, fault, times=-1):
        """Give requests such as "GET /a/b" a status, "drop" or "cut" the reply, or call a function first."""
        self.faults.append([pattern, fault, times])

    def fault_for(self, line):
        with self._lock:
            rule = next((rule for rule in self.faults if rule[2] and re.search(rule[0], line)), None)
            if rule is None:
                return None
            rule[2] -= 1
        return rule[1]() if callable(rule[1]) else rule[1]

    @contextlib.contextmanager
    def counting(self, line):
        with self._lock:
            self.requests.append(line)
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        try:
            yield
        finally:
            with self._lock:
                self._at_once -= 1

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class Proxy(_Server):
    def __init__(self, port):
        super().__init__()
        self._port = port

    def answer(self, request, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            headers = {name: value for name, value in request.headers.items() if name.lower() != "expect"}
            connection.request(request.command, request.path, body, headers)
            reply = connection.getresponse()
            headers = {name.lower(): value for name, value in reply.getheaders()}
            for name in ("connection", "transfer-encoding"):
                headers.pop(name, None)
            return reply.status, headers, reply.read()


class Web(_Server):
    """Serves a folder, with ranges and ETags and without listings. With a `query`, only to those who give it."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.query = ""
        self.absent = 404
        self.has_ranges = True

    def answer(self, request, body):
        address = urllib.parse.urlsplit(request.path)
        path = self.folder / urllib.parse.unquote(address.path).lstrip("/")
        if address.query != self.query:
            return 403, {}, b""
        if not path.is_file():
            return self.absent, {}, b""
        content, headers = path.read_bytes(), {"etag": f'"{path.stat().st_mtime_ns}"'}
        if not (self.has_ranges and (asked := request.headers["Range"])):
            return 200, headers, content
        first, last = asked.removeprefix("bytes=").split("-")
        span = range(len(content))[
            slice(int(first), int(last or len(content)) + 1) if first else slice(-int(last), None)
        ]
        headers["content-range"] = f"bytes {span.start}-{span.stop - 1}/{len(content)}"
        return 206, headers, content[span.start : span.stop]
