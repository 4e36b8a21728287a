"""Tests of the messages for failed hub downloads, against a loopback server."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from huggingface_hub import constants

from reggaze.errors import InputError
from reggaze.store.model_resolver import resolve_model


@pytest.mark.parametrize(
    ("status_code", "error_code", "expected_message"),
    [
        (401, "GatedRepo", "lab/model is a gated model.*hf auth login"),
        (403, "GatedRepo", "lab/model is a gated model.*hf auth login"),
        (404, "RepoNotFound", "Repository Not Found"),
        (404, "RevisionNotFound", "Revision Not Found"),
    ],
)
def test_download_error_names_cause(monkeypatch, tmp_path, status_code, error_code, expected_message):
    class ErrorHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status_code)
            self.send_header("X-Error-Code", error_code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), ErrorHandler) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        try:
            with pytest.raises(InputError, match=expected_message):
                resolve_model("lab/model")
        finally:
            server.shutdown()
