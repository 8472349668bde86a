"""S3 and GCS on loopback, behind one proxy that can count, delay, refuse and drop requests.

S3 is moto, or the MinIO program that the variable FNOPT_TEST_MINIO names.
"""

import contextlib
import http.client
import http.server
import importlib.util
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.parse
from typing import Any, NamedTuple
from unittest import mock

from tests.storage import gcs

KEY, SECRET = "dummy", "dummy-secret"


def environment(url):
    """Sends every request for a bucket to `url`, with credentials that open nothing real."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": "",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": url,
        "AWS_ENDPOINT_URL_S3": "",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy-token",
        "TENSORSTORE_GCS_HTTP_URL": url,
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        "no_proxy": "127.0.0.1",
    }


def missing():
    """Why the servers cannot run, if they cannot."""
    absent = [
        name for name in ("moto", "flask", "flask_cors") if not importlib.util.find_spec(name)
    ]
    return absent and f"Tests of buckets need {', '.join(absent)}: install fnopt[test]."


class Request(NamedTuple):
    method: str
    target: str
    headers: dict[str, str]
    body: bytes

    @property
    def is_gcs(self):
        return self.target.startswith(("/storage/v1/", "/upload/storage/v1/"))

    def writes(self, name):
        path = urllib.parse.unquote(self.target).partition("&ifGeneration")[0]
        return self.method in ("PUT", "POST") and path.endswith(f"/{name}")

    def refusal(self, status, code="Refused", details=""):
        """An error as this request's cloud would word it."""
        text = f"<Error><Code>{code}</Code><Message>{details}</Message></Error>"
        return gcs.error(status) if self.is_gcs else (status, {}, text.encode())


class Exchange(NamedTuple):
    """A line of the proxy's log."""

    method: str
    target: str
    sent: int
    received: int


class Cloud(http.server.ThreadingHTTPServer):
    """The proxy. `hook(request)` gives each answer, or `None` to hang up. `forward` serves one."""

    request_queue_size = 256
    hook: Any

    def __init__(self, s3_port, is_atomic):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.gcs = f"http://127.0.0.1:{self.server_port}", gcs.Gcs()
        self._s3_port, self._is_atomic, self._lock = s3_port, is_atomic, threading.Lock()
        self._admin, self.serving = None, set()
        self.reset()

    def reset(self):
        self.hook, self.log = self.forward, []

    def settle(self):
        """Waits until no request is being served."""
        while self.serving:
            time.sleep(0.005)

    def forward(self, request):
        if request.is_gcs:
            with self._lock:
                return self.gcs(*request)
        # Moto checks a condition and writes in two steps.
        with contextlib.nullcontext() if self._is_atomic else self._lock:
            server = http.client.HTTPConnection("127.0.0.1", self._s3_port)
            with contextlib.closing(server):
                server.request(request.method, request.target, request.body, request.headers)
                answer = server.getresponse()
                return answer.status, {k.lower(): v for k, v in answer.getheaders()}, answer.read()

    def new_bucket(self, scheme, name=None):
        name = name or f"bucket-{secrets.token_hex(4)}"
        if scheme == "gs":
            self.gcs.buckets[name] = {}
        else:
            self._s3().create_bucket(Bucket=name)
        return f"{scheme}://{name}"

    def keys(self, url):
        """The rest of each key under a URL, as the cloud's own client sees them."""
        scheme, bucket, prefix = _parts(url)
        if scheme == "gs":
            keys = list(self.gcs.buckets[bucket])
        else:
            listed = self._s3().list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", [])
            keys = [item["Key"] for item in listed]
        return sorted(key.removeprefix(prefix) for key in keys if key.startswith(prefix))

    def objects(self, url):
        scheme, bucket, prefix = _parts(url)

        def content(key):
            if scheme == "gs":
                return self.gcs.buckets[bucket][key][1]
            return self._s3().get_object(Bucket=bucket, Key=key)["Body"].read()

        return {key: content(prefix + key) for key in self.keys(url)}

    def put(self, url, objects):
        """Writes objects one by one, and deletes those that are `None`."""
        scheme, bucket, prefix = _parts(url)
        for key, content in objects.items():
            if scheme == "gs":
                self.gcs.put(bucket, prefix + key, content)
            elif content is None:
                self._s3().delete_object(Bucket=bucket, Key=prefix + key)
            else:
                self._s3().put_object(Bucket=bucket, Key=prefix + key, Body=content)

    def upload(self, folder, url):
        files = (file for file in folder.rglob("*") if file.is_file())
        self.put(url, {file.relative_to(folder).as_posix(): file.read_bytes() for file in files})

    def download(self, url, folder):
        for key, content in self.objects(url).items():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(content)
        return folder

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # Clients are killed on purpose.
            super().handle_error(request, client_address)

    def _s3(self):
        import boto3

        self._admin = self._admin or boto3.client(
            "s3",
            endpoint_url=f"http://127.0.0.1:{self._s3_port}",
            region_name="us-east-1",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
        )
        return self._admin


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def serve(self):
        self.server.serving.add(self)
        try:
            self._answer()
        finally:
            self.server.serving.remove(self)

    def _answer(self):
        size = int(self.headers.get("content-length", 0))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, self.rfile.read(size))
        if len(request.body) < size or (answer := self.server.hook(request)) is None:
            self.close_connection = True
            return
        status, headers, body = answer
        self.server.log.append(Exchange(self.command, self.path, size, len(body)))
        self.send_response_only(status)
        for name, value in ({"content-length": len(body)} | headers).items():
            if name not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve


@contextlib.contextmanager
def cloud():
    """Starts the servers, and points this process and its children at them."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        if minio := os.environ.get("FNOPT_TEST_MINIO"):
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            command = [minio, "server", f"{folder}/data", "--certs-dir", f"{folder}/certs"]
            command += ["--address", f"127.0.0.1:{port}"]
        proxy = stack.enter_context(Cloud(port, is_atomic=bool(minio)))
        stack.enter_context(mock.patch.dict(os.environ, environment(proxy.url)))
        settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
        variables = os.environ | {f"MINIO_{name}": value for name, value in settings.items()}
        log = stack.enter_context(tempfile.TemporaryFile())
        server = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
        stack.enter_context(server)
        stack.callback(server.kill)
        _await(server, port, "/minio/health/cluster" if minio else "/", log)
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        stack.callback(proxy.shutdown)
        yield proxy


def _await(server, port, path, log):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        with contextlib.suppress(ConnectionError), contextlib.closing(connection):
            connection.request("GET", path)
            if connection.getresponse().status == 200:
                return
        time.sleep(0.1)
    log.seek(0)
    raise RuntimeError(f"The S3 server did not start:\n{log.read().decode()}")


def _parts(url):
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    return scheme, bucket, key and f"{key}/"
