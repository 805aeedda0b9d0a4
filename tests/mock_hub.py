"""A Hugging Face hub on loopback that serves local directories."""

import hashlib
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import urlsplit

GATED_MESSAGE = "Access to this model is restricted. You must accept its license."

_REPOSITORY = r"(?P<name>[^/]+/[^/]+)"
_ROUTES = [
    rf"/api/models/{_REPOSITORY}(?:/(?P<endpoint>revision|tree)/(?P<revision>[^/]+))?",
    rf"/{_REPOSITORY}/resolve/(?P<revision>[^/]+)/(?P<file>.+)",
]


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.main_commits = {}
        self.gated_names = set()
        self.requests = []

    def add_commit(self, name, directory, commit="a" * 40):
        """Serve the files of `directory` as `commit`, and move `main` to it."""
        paths = [path for path in directory.rglob("*") if path.is_file()]
        files = {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
        self.commits[name, commit] = files
        self.main_commits[name] = commit


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        matches = (re.fullmatch(pattern, urlsplit(self.path).path) for pattern in _ROUTES)
        route = next((match.groupdict() for match in matches if match), {})
        if route.get("name") not in hub.main_commits:
            return self.send_content(404, {"X-Error-Code": "RepoNotFound"})
        name = route["name"]
        commit = hub.main_commits[name] if route["revision"] in (None, "main") else route["revision"]
        files = hub.commits.get((name, commit))
        if files is None:
            return self.send_content(404, {"X-Error-Code": "RevisionNotFound"})
        if "file" in route:
            return self.send_file(name, commit, files.get(route["file"]))
        body = {"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
        if route["endpoint"] == "tree":
            body = [
                {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for path, content in files.items()
            ]
        return self.send_content(200, {}, json.dumps(body).encode())

    do_HEAD = do_GET

    def send_file(self, name, commit, content):
        if name in self.server.gated_names:
            self.send_content(401, {"X-Error-Code": "GatedRepo", "X-Error-Message": GATED_MESSAGE})
        elif content is None:
            self.send_content(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            self.send_content(
                200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}, content
            )

    def send_content(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_mock_hub():
    with MockHub() as hub:
        Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
