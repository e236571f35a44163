"""A model hub and a file server on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0" * 20


class HubServer(ThreadingHTTPServer):
    """`repositories` maps hub ids to folders, and `files` other paths to their bytes."""

    def __init__(self, repositories, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories, self.files, self.requests = repositories, files, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def answer(self, path):
        """The body, and the commit that it belongs to."""
        if match := re.fullmatch(r"/api/models/([^/]+/[^/]+)(/tree)?.*", path):
            folder = self.repositories[match[1]]
            tree = [
                {"type": "file", "path": str(file.relative_to(folder)), "size": file.stat().st_size, "oid": COMMIT}
                for file in folder.rglob("*.*")
            ]
            return json.dumps(tree if match[2] else {"id": match[1], "sha": COMMIT}).encode(), COMMIT
        if match := re.fullmatch(r"/([^/]+/[^/]+)/resolve/(\w+)/(.+)", path):
            return (self.repositories[match[1]] / match[3]).read_bytes(), match[2]
        return self.files[path], COMMIT


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        try:
            status, (self.body, commit) = 200, self.server.answer(unquote(urlsplit(self.path).path))
        except KeyError:
            status, self.body, commit = 404, b"", COMMIT
        self.send_response(status)
        self.send_header("Content-Length", len(self.body))
        self.send_header("ETag", hashlib.sha1(self.body).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *_):
        pass
