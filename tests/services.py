"""Real servers on loopback, and small data to send through them."""

import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pandas as pd
import psutil
import pytest

from deploy.up import is_reachable
from distreg_flows.processes import stop_with_children

ROOT = Path(__file__).resolve().parents[1]
PATIENCE = 300
ACCESS_KEY, SECRET_KEY = "AKIADUMMYACCESSKEY00", "dummy-secret-that-must-not-be-stored"
FIXED = {"ridge": 1e-3, "length_scale": 2.0, "kernel": "gaussian"}


def long_table(first, count, shift=0.0, points=30):
    """Make bags from ``b<first>`` on, labelled with their spread. A bag depends on its id alone."""
    frames = []
    for index in range(first, first + count):
        random = np.random.default_rng(index)
        spread = random.uniform(1, 3)
        x1, x2 = random.normal(shift, spread, (2, points))
        frames.append(pd.DataFrame({"bag": f"b{index}", "x1": x1, "x2": x2, "y": spread}))
    return pd.concat(frames, ignore_index=True)


def write_config(folder, **sections):
    """Write a config that needs no search, overridden by `sections`. None leaves a key out."""
    base = {
        "data": {"study": "study", "files": "inbox/*.csv", "target": "y"},
        "embedding": {"name": "sliced", "n_directions": 8, "n_quantiles": 8},
        "regression": FIXED,
    }
    lines = []
    for name in {**base, **sections}:
        values = {**base.get(name, {}), **sections.get(name, {})}
        lines += [f"[{name}]"]
        lines += [f"{k} = {json.dumps(v)}" for k, v in values.items() if v is not None]
    path = folder / "config.toml"
    path.write_text("\n".join(lines))
    return path


def deliver(folder, name, table):
    """Write a CSV file under a folder."""
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(folder / name, index=False)
    return folder / name


def distreg(*arguments, **environment):
    """Run the command in a new process, and wait for it."""
    return subprocess.run(
        [sys.executable, "-m", "distreg_dask", *map(str, arguments)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition):
    """Call `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} never came true"
        time.sleep(0.3)
    return value


def open_under(folder):
    """List the files in a folder that this process has open, even those that have no name."""
    paths = map(os.path.realpath, Path("/proc/self/fd").iterdir())
    return [path for path in paths if Path(path).is_relative_to(folder)]


def have_ended(processes):
    """An orphan stays a zombie where no process collects it, as in many containers."""

    def has_ended(process):
        with suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(has_ended, processes))


@contextmanager
def background(log, *arguments, **environment):
    """Run Python until the block ends, and then end it and its children."""
    with open(log, "wb") as file:
        process = psutil.Popen(
            [sys.executable, *map(str, arguments)],
            env={**os.environ, **environment},
            stdout=file,
            stderr=file,
        )
    try:
        yield process
    finally:
        stop_with_children(process, grace_seconds=60)


class OutsideCluster(ExitStack):
    """A ``dask scheduler`` and its ``dask worker``s, as separate commands."""

    _LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")

    def __init__(self, folder, protocol="tcp", preload=None, **environment):
        super().__init__()
        port = free_port()
        self.address = f"{protocol}://127.0.0.1:{port}"
        self._folder, self._protocol, self._environment = folder, protocol, environment
        self._workers = 0
        self.scheduler = self._start("scheduler", "scheduler", "--port", port, preload=preload)

    def add_worker(self, preload=None, **environment):
        """Start a worker of one process, and return once it has joined."""
        self._workers += 1
        name = f"worker-{self._workers}"
        arguments = ("worker", self.address, "--nthreads", 1, "--no-nanny", "--name", name)
        worker = self._start(name, *arguments, preload=preload, **environment)
        eventually(lambda: "Registered to" in (self._folder / f"{name}.log").read_text())
        return worker

    def _start(self, name, *arguments, preload, **environment):
        arguments += ("--preload", preload) if preload else ()
        command = ("-m", "dask", *arguments, "--protocol", self._protocol, *self._LOOPBACK)
        log = self._folder / f"{name}.log"
        return self.enter_context(background(log, *command, **self._environment, **environment))


class S3:
    """Moto behind a wrapper that checks the access key, and can be made to fail or to stall.

    `interfere` is called with each request's method and path; a true result makes it a 500.
    `imitate` is called with each WSGI request, which it may alter, to imitate another server. It
    may return the status and the body of an answer to give instead of Moto's.
    """

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._one_at_a_time = threading.Lock()  # Moto's conditional PUT is not atomic; S3's is.
        self.interfere = self.imitate = None
        self.server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.environment = _s3_environment(self.server.port)

    @contextmanager
    def bucket(self):
        """Yield the URL of a new bucket, with this process's environment pointing at the server."""
        try:
            with _new_bucket(self.environment) as url:
                yield url
        finally:
            self.interfere = self.imitate = None

    def contents(self, url):
        """Return every object of a bucket, read from the server's own memory."""
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        bucket = s3_backends[DEFAULT_ACCOUNT_ID]["aws"].buckets[url.removeprefix("s3://")]
        return [key.value for key in bucket.keys.values()]

    def _answer(self, request, respond):
        if ACCESS_KEY not in request.get("HTTP_AUTHORIZATION", ""):
            return _reply(request, respond, *s3_error(403, "InvalidAccessKeyId"))
        if self.interfere and self.interfere(request["REQUEST_METHOD"], request["PATH_INFO"]):
            return _reply(request, respond, *s3_error(500, "InternalError"))
        if self.imitate and (answer := self.imitate(request)):
            return _reply(request, respond, *answer)
        with self._one_at_a_time:
            return list(self._moto(request, respond))


def s3_error(status, code):
    """Return the status and the body of an S3 server's refusal."""
    return status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"


def _reply(request, respond, status, body):
    request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
    respond(f"{status} {HTTPStatus(status).phrase}", [("Content-Type", "application/xml")])
    return [body.encode()]


def _s3_environment(port):
    return {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
    }


@contextmanager
def _new_bucket(environment):
    from s3fs import S3FileSystem

    name = f"bucket-{os.urandom(4).hex()}"
    with pytest.MonkeyPatch.context() as patch:
        for variable in [key for key in os.environ if key.startswith("AWS_")]:
            patch.delenv(variable)
        for variable, value in environment.items():
            patch.setenv(variable, value)
        S3FileSystem.clear_instance_cache()
        S3FileSystem().mkdir(name)
        try:
            yield f"s3://{name}"
        finally:
            S3FileSystem.clear_instance_cache()


@contextmanager
def minio_bucket(folder):
    """Start MinIO, and yield the URL of a bucket there. Skip the test if it is not installed."""
    if (program := shutil.which("minio")) is None:
        pytest.skip("put MinIO's `minio` on the PATH; .ci/run does so if micromamba is installed")
    port = free_port()
    settings = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_CI_CD": "on",  # It then reserves little memory.
    }
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "minio"]
    with open(folder / "minio.log", "wb") as log:
        server = psutil.Popen(command, env=settings, stdout=log, stderr=log)

    def is_ready():
        assert server.poll() is None, (folder / "minio.log").read_text()
        return is_reachable(f"http://127.0.0.1:{port}/minio/health/cluster")

    try:
        eventually(is_ready)
        with _new_bucket(_s3_environment(port)) as url:
            yield url
    finally:
        stop_with_children(server, grace_seconds=10)


@contextmanager
def counting_relay():
    """Put a relay before the S3 server of the environment, and yield its list of the requests."""
    from s3fs import S3FileSystem

    requests, port = [], urlsplit(os.environ["AWS_ENDPOINT_URL"]).port

    class Relay(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def relay(self):
            target = urlsplit(self.path)
            prefix = parse_qs(target.query).get("prefix")
            requests.append(f"LIST /{prefix[0]}" if prefix else f"{self.command} {target.path}")
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            with closing(HTTPConnection("127.0.0.1", port)) as server:
                server.request(self.command, self.path, body, dict(self.headers))
                reply = server.getresponse()
                content = reply.read()
            self.send_response_only(reply.status)
            length = reply.headers["Content-Length"] or len(content)
            for name, value in reply.getheaders():
                if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                    self.send_header(name, value)
            self.send_header("Content-Length", length)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    class RelayServer(ThreadingHTTPServer):
        request_queue_size = 64

    with RelayServer(("127.0.0.1", 0), Relay) as relay, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=relay.serve_forever, args=[0.05], daemon=True).start()
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.server_port}")
        S3FileSystem.clear_instance_cache()
        try:
            yield requests
        finally:
            S3FileSystem.clear_instance_cache()
            relay.shutdown()


@contextmanager
def s3_server():
    s3 = S3()
    thread = threading.Thread(target=s3.server.serve_forever, daemon=True)
    thread.start()
    try:
        yield s3
    finally:
        s3.server.shutdown()
        thread.join()
