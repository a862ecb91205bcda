"""Downloads, from a hub of the test's own on this machine."""

import hashlib
import http.server
import json
import os
import threading

import pytest
from helpers import python

COMMIT = "1" * 40


@pytest.fixture
def hub(standin):
    """Serves the Voxtral stand-in under the published name, unless `status` is set."""
    files = {path.name: path.read_bytes() for path in standin("voxtral").iterdir()} | {
        "consolidated.safetensors": b"a copy"
    }

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            listing = [
                {"type": "file", "path": name, "rfilename": name, "size": len(data), "oid": "0"}
                for name, data in files.items()
            ]
            info = listing if "/tree/" in path else {"id": "x", "sha": COMMIT, "siblings": listing}
            body = json.dumps(info).encode() if path.startswith("/api/") else files[path.rpartition("/")[2]]
            self.send_response(server.status)
            headers = {"Content-Length": len(body), "X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
            for name, value in (headers | server.headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            server.paths.append(path)
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.headers, server.paths = 200, {}, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def export_voxtral(hub, tmp_path, *options):
    settings = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "cache"),
        "HF_TOKEN": "hf_secret",
    }
    return python("-m", "etkit", "export", "--recipe", "voxtral", *options, cwd=tmp_path, env=os.environ | settings)


def test_the_headline_command_skips_the_second_copy(hub, tmp_path):
    outcome = export_voxtral(hub, tmp_path)
    assert outcome.status == 0, outcome.err
    assert any(path.endswith("/model.safetensors") for path in hub.paths) and not any(
        "consolidated" in path for path in hub.paths
    )
    assert "Downloading" in outcome.err and " 0 MB" not in outcome.err
    manifest = json.loads((tmp_path / "voxtral-pte/etkit.json").read_text())
    assert (manifest["source"]["revision"], manifest["recipe"]["quantize"]) == (COMMIT, "int4")
    for file in (tmp_path / "voxtral-pte").iterdir():
        assert b"hf_secret" not in file.read_bytes() and str(tmp_path).encode() not in file.read_bytes()


def test_a_revision_is_asked_for_and_its_commit_recorded(hub, tmp_path):
    assert export_voxtral(hub, tmp_path, "--revision", "v2", "--no-check", "--quantize", "int8").status == 0
    assert any(path.endswith("/revision/v2") for path in hub.paths) and not any("/main" in path for path in hub.paths)
    assert json.loads((tmp_path / "voxtral-pte/etkit.json").read_text())["source"]["revision"] == COMMIT


def test_a_download_that_broke_off_is_named(hub, tmp_path):
    assert export_voxtral(hub, tmp_path, "--no-check", "--quantize", "int8", "-o", "first").status == 0
    next((tmp_path / "cache").rglob("model.safetensors")).unlink()
    hub.shutdown(), hub.server_close()
    export_voxtral(hub, tmp_path).assert_error(1, "only part of", "can't be reached")


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [(403, "GatedRepo", "gated"), (404, "RepoNotFound", "misspelt"), (None, "", "can't be reached")],
)
def test_a_model_that_does_not_download(status, code, cause, hub, tmp_path):
    hub.status, hub.headers = status, {"X-Error-Code": code}
    if status is None:
        hub.shutdown(), hub.server_close()
    outcome = export_voxtral(hub, tmp_path)
    outcome.assert_error(1, "mistralai/Voxtral-Mini-3B-2507", cause, "--model FOLDER")
    assert len(outcome.err.splitlines()) == 2 and not (tmp_path / "voxtral-pte").exists()
