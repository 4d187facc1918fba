"""Tests corpus and model downloads against a loopback HTTP server."""

import gzip
import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import storygen_jax as sg
from storygen_jax.cli import main

EXPORT_DIRECTORY = Path(__file__).parents[1] / "formats" / "1" / "export"
COMMIT_SHA = "a" * 40
VIST_FILENAMES = [f"{split}.story-in-sequence.json" for split in ("train", "val", "test")]


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = unquote(urlsplit(self.path).path)
            http_server.requested_paths.append(path)
            body = http_server.files.get(path, b"")
            self.send_response(200 if path in http_server.files else 404)
            self.send_header("Content-Length", len(body) + http_server.missing_bytes)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT_SHA)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        http_server.files = {}
        http_server.requested_paths = []
        http_server.missing_bytes = 0
        http_server.url = f"http://127.0.0.1:{http_server.server_port}"
        threading.Thread(target=http_server.serve_forever, args=[0.01]).start()
        yield http_server
        http_server.shutdown()


def make_tar_archive(*names):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = len(name)
            tar.addfile(member, io.BytesIO(name.encode()))
    return buffer.getvalue()


def test_vist_download_extracts_only_expected_files_and_is_cached(server, tmp_path, capsys):
    server.files["/vist"] = make_tar_archive(
        *(f"sis/{name}" for name in VIST_FILENAMES), "../escaped", "sis/README"
    )
    for _ in range(2):
        assert main(["prepare", "--download=vist", f"--url={server.url}/vist", f"--output={tmp_path}/a"]) == 0
        assert capsys.readouterr().out.split() == [f"{tmp_path}/a/{name}" for name in VIST_FILENAMES]
    extracted = {path.name: path.read_text() for path in tmp_path.rglob("*") if path.is_file()}
    assert extracted == {name: f"sis/{name}" for name in VIST_FILENAMES} and server.requested_paths == [
        "/vist"
    ]


def test_conceptnet_download_is_not_decompressed(server, tmp_path):
    server.files["/edges"] = gzip.compress(b"edges")
    [path] = sg.download("conceptnet", tmp_path, f"{server.url}/edges")
    assert path.suffix == ".gz" and path.read_bytes() == server.files["/edges"]


@pytest.mark.parametrize(
    ("name", "body", "missing_bytes", "message"),
    [
        ("conceptnet", None, 0, "404"),
        ("conceptnet", b"<html>Sign in</html>", 0, "not a gzip file"),
        ("conceptnet", gzip.compress(b"edges", mtime=0), 9, "closed early"),
        ("vist", make_tar_archive("README"), 0, "contains no train"),
        ("roc_stories", None, 0, "fill in the form"),
    ],
    ids=range(5),
)
def test_failed_download_reports_cause_and_leaves_no_files(
    server, tmp_path, name, body, missing_bytes, message
):
    server.files = {"/file": body} if body else {}
    server.missing_bytes = missing_bytes
    with pytest.raises(sg.StorygenError, match=message):
        sg.download(name, tmp_path, f"{server.url}/file")
    assert not list(tmp_path.iterdir())


def test_hub_download_requires_hf_prefix_and_fetches_only_export_files(server, tmp_path):
    files = {
        str(path.relative_to(EXPORT_DIRECTORY)): path.read_bytes()
        for path in EXPORT_DIRECTORY.rglob("*")
        if path.is_file()
    }
    files["modeling.py"] = b"raise SystemExit"
    tree = [
        {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
        for name, body in files.items()
    ]
    model_info = json.dumps(
        {"id": "owner/tales", "sha": COMMIT_SHA, "siblings": [{"rfilename": name} for name in files]}
    )
    server.files = {f"/owner/tales/resolve/{COMMIT_SHA}/{name}": body for name, body in files.items()} | {
        "/api/models/owner/tales/revision/v1": model_info.encode(),
        f"/api/models/owner/tales/tree/{COMMIT_SHA}": json.dumps(tree).encode(),
    }

    def run_score_command(model):
        command = [
            sys.executable,
            "-m",
            "storygen_jax",
            "score",
            "Lost Cat",
            "It ran.",
            "--json",
            "--model",
            model,
        ]
        environment = os.environ | {
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
        }
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert "does not exist" in run_score_command("owner/tales").stderr and not server.requested_paths
    process = run_score_command("hf:owner/tales@v1")
    assert process.returncode == 0, process.stderr
    expected = sg.load(EXPORT_DIRECTORY).score("Lost Cat", "It ran.").log_probability
    assert json.loads(process.stdout)["log_probability"] == pytest.approx(expected)
    assert not any(path.endswith(".py") for path in server.requested_paths)
