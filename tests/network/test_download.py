"""The hub's real client, against a server on loopback."""

import hashlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
from vista3d_trt import InferClass, Vista3dError
from vista3d_trt.scripts.network import architecture, weights

from tests.networks import SMALL, save_scan
from tests.verbs import SHAPE, save_weights

CHECKPOINT = "/nvidia/NV-Segment-CT/resolve/main/vista3d_pretrained_model/model.pt"


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        found = self.path == CHECKPOINT
        self.send_response(200 if found else 404)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", f'"{hashlib.sha256(self.server.content).hexdigest()}"')
        self.send_header("Content-Length", str(len(self.server.content) * found))
        self.end_headers()
        return found

    def do_GET(self):
        if self.do_HEAD():
            self.wfile.write(self.server.content)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """A hub that holds small weights, which stand in for the full network's."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.content = [], save_weights(tmp_path / "served.pt").read_bytes()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    # The client reads HF_ENDPOINT and its like only when it is imported.
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    assert huggingface_hub.hf_hub_url("a/b", "c").startswith(address)
    resolve = socket.getaddrinfo

    def only_this_server(host, port, *more, **options):
        if (host, port) != server.server_address:
            pytest.fail(f"The hub's client tried to reach {host}:{port}")
        return resolve(host, port, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_this_server)
    monkeypatch.setattr(weights, "tensor_shapes", lambda _: architecture.tensor_shapes(SMALL))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    save_scan(tmp_path / "ct.nii.gz", SHAPE)
    yield server
    server.shutdown()
    server.server_close()


def segment(scan="ct.nii.gz", **overrides):
    return InferClass("configs/infer.yaml", trt=False, device="cpu", patch_size=32, **overrides).infer_everything(scan)


def test_missing_weights_are_downloaded_once_and_later_starts_never_call_the_hub(hub):
    assert segment().is_file()
    assert Path("models/model.pt").read_bytes() == hub.content
    hub.requests.clear()
    assert segment().is_file()
    assert hub.requests == []


def test_weights_are_downloaded_into_a_bundle_root_that_exists(hub):
    Path("mine").mkdir()
    segment(bundle_root="mine")
    assert Path("mine/model.pt").read_bytes() == hub.content


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"infer#ckpt_name": "modle.pt"}, "modle.pt does not exist"),
        ({"infer#ckpt_name": "models/model.pt"}, "model.pt does not exist"),
        ({"bundle_root": "modles"}, "modles does not exist"),
        ({"huggingface#enabled": "false"}, "models/model.pt does not exist.*nvidia/NV-Segment-CT"),
    ],
)
def test_a_mistyped_path_never_brings_other_weights(hub, overrides, message):
    before = set(Path().iterdir())
    with pytest.raises(Vista3dError, match=message):
        segment(**overrides)
    assert hub.requests == []
    assert set(Path().iterdir()) == before


def test_a_refused_download_says_how_to_get_the_file_and_writes_no_mask(hub):
    with pytest.raises(Vista3dError, match=r"models/model\.pt is missing.*Save .* from .*someone/else"):
        segment(huggingface={"repo_id": "someone/else"})
    assert hub.requests[0].startswith("/someone/else/")
    assert not Path("models/model.pt").exists()
    assert not Path("models/prediction").exists()


def test_a_bad_scan_is_refused_before_the_download(hub):
    Path("bad.nii.gz").write_bytes(b"not a scan")
    with pytest.raises(Vista3dError, match=r"bad\.nii\.gz"):
        segment("bad.nii.gz")
    assert hub.requests == []
