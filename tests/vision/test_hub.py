"""Downloading a backbone from a local mock of the Hugging Face Hub."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file
from vision.synthetic_data import write_weights

from mtl.vision.hub import limit_hub_timeouts

# In milliseconds, this number of seconds exceeds the C int that the operating system accepts.
OVERFLOWING_TIMEOUT = 1_500_000_000


@pytest.fixture
def weights_path(tmp_path):
    return write_weights(tmp_path / "weights.safetensors", "test_resnet")


@pytest.fixture
def hub_url(weights_path):
    """The URL of a server that returns `weights_path` for every model.safetensors request."""
    content = weights_path.read_bytes()

    class WeightsHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            is_weights = self.path.endswith("/model.safetensors")
            self.send_response(200 if is_weights else 404)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content) if is_weights else 0))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            if self.path.endswith("/model.safetensors"):
                self.wfile.write(content)

    with ThreadingHTTPServer(("127.0.0.1", 0), WeightsHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_backbone_downloads_despite_overflowing_timeouts(hub_url, weights_path, tasks, tmp_path):
    # The Hub client reads these variables on import, so the test needs a new process.
    environment = os.environ | {
        "HF_ENDPOINT": hub_url,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_ETAG_TIMEOUT": str(OVERFLOWING_TIMEOUT),
        "HF_HUB_DOWNLOAD_TIMEOUT": str(OVERFLOWING_TIMEOUT),
        "no_proxy": "127.0.0.1",
    }
    script = (
        "import sys, mtl; "
        "mtl.vision.fit({'a': sys.argv[1]}, 'probe', 'test_resnet', epochs=1).save(sys.argv[2])"
    )
    model_path = tmp_path / "model.mtl"
    command = [sys.executable, "-c", script, tasks["small"], model_path]
    subprocess.run(command, env=environment, check=True, timeout=600)
    first_kernel = load_file(model_path)["auxiliary.stages.0.0.0.weight"]
    assert torch.equal(first_kernel, load_file(weights_path)["conv1.0.weight"])


def test_only_excessive_timeouts_are_limited_and_they_are_restored(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", OVERFLOWING_TIMEOUT)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 300)
    with pytest.raises(ConnectionError), limit_hub_timeouts():
        assert (constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT) == (86_400, 300)
        raise ConnectionError
    assert constants.HF_HUB_ETAG_TIMEOUT == OVERFLOWING_TIMEOUT
