"""Emulators of Azure's and Google's object stores, on loopback and with dummy credentials."""

import base64
import os
import shutil
import socket
from contextlib import contextmanager, suppress
from http import HTTPStatus

import psutil
import pytest

from distreg_flows.processes import stop_with_children
from tests.services import eventually, free_port

_PREFIXES = ("AZURE_", "GOOGLE_", "GCE_", "GCSFS_", "FSSPEC_")


@contextmanager
def _environment(**variables):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(_PREFIXES)]:
            patch.delenv(name)
        for name, value in {"DO_NOT_TRACK": "1", **variables}.items():
            patch.setenv(name, value)
        yield patch


@contextmanager
def azurite_container(folder):
    """Start Azurite, and yield the URL of a container there. Skip if it is not installed."""
    if (program := shutil.which("azurite-blob")) is None:
        pytest.skip("put Azurite's `azurite-blob` on the PATH: see docs/contributing.md")
    port, key = free_port(), base64.b64encode(b"a dummy key").decode()
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
    command += ["--inMemoryPersistence", "--skipApiVersionCheck", "--disableTelemetry"]
    settings = {"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": f"dummy:{key}"}
    with open(folder / "azurite.log", "wb") as log:
        server = psutil.Popen(command, cwd=folder, env=settings, stdout=log, stderr=log)

    def is_ready():
        assert server.poll() is None, (folder / "azurite.log").read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True
        return False

    # With a connection string, the client looks for no other credentials.
    connection = (
        f"DefaultEndpointsProtocol=http;AccountName=dummy;AccountKey={key};"
        f"BlobEndpoint=http://127.0.0.1:{port}/dummy;"
    )
    try:
        eventually(is_ready)
        with _environment(AZURE_STORAGE_CONNECTION_STRING=connection):
            from adlfs import AzureBlobFileSystem

            AzureBlobFileSystem().mkdir("container")
            yield "abfs://container"
    finally:
        stop_with_children(server, grace_seconds=10)


@contextmanager
def gcs_bucket():
    """Start gcp-storage-emulator, and yield the URL of a bucket there. Skip if it is not installed.

    The emulator ignores ``ifGenerationMatch=0``, so that is added here, as Google documents it. It
    serves one request at a time, which makes the check atomic.
    """
    emulator = pytest.importorskip("gcp_storage_emulator.server")
    from fsspec import config
    from gcp_storage_emulator.handlers import objects

    port, upload = free_port(), objects._multipart_upload

    def conditional_upload(request, response, storage):
        taken = request.data["meta"]["name"] in storage.objects.get("bucket", {})
        if taken and request.query.get("ifGenerationMatch") == ["0"]:
            response.status = HTTPStatus.PRECONDITION_FAILED
        else:
            upload(request, response, storage)

    # The client then asks no metadata server for credentials, and opens no gRPC channel.
    with _environment(
        STORAGE_EMULATOR_HOST=f"http://127.0.0.1:{port}",
        FSSPEC_GCS_TOKEN="anon",
        NO_GCE_CHECK="true",
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    ) as patch:
        patch.setitem(config.conf, "gcs", {"token": "anon"})
        patch.setattr(objects, "_multipart_upload", conditional_upload)
        patch.setattr("socketserver.TCPServer.request_queue_size", 128)
        with emulator.create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket"):
            yield "gs://bucket"
