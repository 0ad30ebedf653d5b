"""A loopback stand-in for the Hugging Face Hub, which serves folders as repositories."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_COMMIT = "c0ffee" + "0" * 34
_PATH = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/[^/?]+/?([^?]*).*")


def _answer(repositories, path):
    """Return the body for one of the three kinds of request that a download makes, or None."""
    match = _PATH.fullmatch(path)
    if not (match and match[1] in repositories):
        return None
    name, kind, file = match.groups()
    files = {each.name: each.read_bytes() for each in repositories[name].iterdir()}
    if kind == "resolve":
        return files.get(file)
    if kind == "tree":
        entries = [
            {"type": "file", "path": each, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
            for each, body in files.items()
        ]
        return json.dumps(entries).encode()
    siblings = [{"rfilename": each} for each in files]
    return json.dumps({"id": name, "sha": _COMMIT, "siblings": siblings}).encode()


@contextlib.contextmanager
def mock_hub(repositories):
    """Serve flat folders by their Hub ids, and yield the value for HF_ENDPOINT."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = _answer(repositories, self.path)
            self.send_response(404 if body is None else 200)
            self.send_header("X-Repo-Commit", _COMMIT)
            self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body or b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
