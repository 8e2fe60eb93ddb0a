"""As much of the Hugging Face hub as a download needs, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api


def _hash(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        route = re.fullmatch(r"(?:/api/models)?/some/([^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not route or not (revisions := ({"model": self.server.revisions} | self.server.others).get(route[1])):
            return self._reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        kind, given, name = route[2], route[3] or "main", route[4]
        revision = next((each for each in revisions if given in (each, _hash(each.encode()))), None)
        if revision is None:
            return self._reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files, commit = revisions[revision], _hash(revision.encode())
        if kind == "resolve":
            if self.command == "GET":
                self.server.fetched.append(name)
            return self._reply(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{_hash(files[name])}"'})
        if kind == "tree":
            reply = [{"type": "file", "path": n, "size": len(data), "oid": _hash(data)} for n, data in files.items()]
        else:
            reply = {"id": f"some/{route[1]}", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self._reply(200, json.dumps(reply).encode(), {})

    do_HEAD = do_GET

    def _reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_hub(revisions):
    """Serves some/model, whose `revisions` have each file's bytes by its path. `fetched` lists what was downloaded.

    `others` has the revisions of more repositories of that owner, by name.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.revisions, server.fetched, server.url = revisions, [], f"http://127.0.0.1:{server.server_port}"
        server.others = {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def use_hub(server, cache, monkeypatch):
    # The library reads its variables when it is imported.
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
    for name, value in (settings | {"HF_HUB_CACHE": cache, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
