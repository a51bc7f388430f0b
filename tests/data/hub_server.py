"""A stand-in for the hub's data sets, which counts requests and can turn them away."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

PAGE_ENTRIES = 100


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.requests = {}, []  # (name, revision) to (commit, files); (method, path, range)
        self.refuse = lambda method, path: None  # or a status and its headers; status 0 hangs up
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def environment(self, folder):
        """It is the proxy too, so that what `datasets` would ask of other hosts gets a 404 here."""
        proxies = {f"{kind}_proxy": self.url for kind in ("http", "https", "all")} | {"no_proxy": ""}
        return {
            **proxies,
            **{name.upper(): value for name, value in proxies.items()},
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(folder / "huggingface"),
            "HF_TOKEN": "",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "LMEXP_CACHE": str(folder / "lmexp"),
        }

    def push(self, name, files, branch="main"):
        commit = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        self.commits[name, branch] = self.commits[name, commit] = commit, files
        return commit

    def api_calls(self):
        return [path for _, path, _ in self.requests if path.startswith("/api/datasets/")]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        url = urlsplit(self.path)
        self.query = parse_qs(url.query)
        self.server.requests.append((self.command, url.path, self.headers.get("range")))
        if refusal := self.server.refuse(self.command, url.path):
            return refusal[0] and self.send(refusal[0], b"", refusal[1])
        match = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", url.path)
        if not match or not any(name == match[1] for name, _ in self.server.commits):
            return self.send(404, b"", {"X-Error-Code": "RepoNotFound"})
        name, action, revision, path = match[1], match[2] or "revision", match[3] or "main", match[4] or ""
        if (name, unquote(revision)) not in self.server.commits:
            return self.send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        self.commit, self.files = self.server.commits[name, unquote(revision)]
        if action == "revision":
            return self.send_json({"id": name, "sha": self.commit})
        return {"tree": self.tree, "paths-info": self.paths_info, "resolve": self.resolve}[action](unquote(path))

    do_GET = do_HEAD = do_POST = answer

    def entries(self):
        folders = {path[: slash.start()] for path in self.files for slash in re.finditer("/", path)}
        return [{"type": "directory", "path": path, "oid": "0" * 40, "size": 0} for path in sorted(folders)] + [
            {"type": "file", "path": path, "oid": hashlib.sha1(data).hexdigest(), "size": len(data)}
            for path, data in sorted(self.files.items())
        ]

    def tree(self, folder):
        prefix, recursive = f"{folder}/" if folder else "", self.query.get("recursive", [""])[0].lower() == "true"
        inside = [each for each in self.entries() if each["path"].startswith(prefix)]
        if not inside:
            return self.not_found()
        inside = [each for each in inside if recursive or "/" not in each["path"][len(prefix) :]]
        start = int(self.query.get("cursor", [0])[0])
        stop = start + PAGE_ENTRIES
        link = f'<{self.server.url}{urlsplit(self.path).path}?recursive={recursive}&cursor={stop}>; rel="next"'
        return self.send_json(inside[start:stop], {"Link": link} if stop < len(inside) else {})

    def paths_info(self, _):
        asked = json.loads(self.body) if self.body.startswith("{") else parse_qs(self.body)
        self.send_json([each for each in self.entries() if each["path"] in asked["paths"]])

    def resolve(self, path):
        if path not in self.files:
            return self.not_found()
        data = self.files[path]
        headers = {"X-Repo-Commit": self.commit, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("range", "")):
            start, stop = int(span[1]), min(int(span[2] or len(data)) + 1, len(data))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            return self.send(206, data[start:stop], headers)
        return self.send(200, data, headers)

    def not_found(self):
        self.send(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.commit})

    def send_json(self, value, headers=None):
        self.send(200, json.dumps(value).encode(), headers or {})

    def send(self, status, data, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)
