"""A stand-in for wandb's server, on loopback, that answers what the real client needs to log a run."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.down = False
        self.bodies = []
        self.runs = {}  # by id
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def graphql(self, query, variables):
        project = {"id": "p", "name": "lmexp", "entity": {"id": "e", "name": "team"}}
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"]
            run = self.runs.setdefault(name, {"history": [], "exit_codes": []})
            run.update({key: value for key, value in variables.items() if value is not None})
            bucket = {"id": name, "name": name, "displayName": run.get("displayName"), "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if "RunResumeStatus" in query:
            return {"model": project | {"bucket": self.resume_status(variables["name"])}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        if "viewer" in query:
            return {"viewer": {"id": "u", "entity": "team", "username": "team", "teams": {"edges": []}}}
        return {}

    def resume_status(self, name):
        if name not in self.runs:
            return None
        run = self.runs[name]
        return {
            "id": name,
            "name": name,
            "config": run["config"],
            "historyLineCount": len(run["history"]),
            "historyTail": json.dumps([json.dumps(line) for line in run["history"][-1:]]),
            "summaryMetrics": "{}",
            "logLineCount": 0,
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "wandbConfig": '{"t": 1}',
        }

    def file_stream(self, name, body):
        run = self.runs[name]
        if history := body.get("files", {}).get("wandb-history.jsonl"):
            run["history"][history["offset"] :] = map(json.loads, history["content"])
        if body.get("complete"):
            run["exit_codes"].append(body["exitcode"])


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        self.server.bodies.append(body)
        if self.server.down:
            self.reply(503, {})
        elif self.path == "/graphql":
            request = json.loads(body)
            self.reply(200, {"data": self.server.graphql(request["query"], request.get("variables"))})
        elif self.path.endswith("/file_stream"):
            self.server.file_stream(self.path.split("/")[-2], json.loads(body))
            self.reply(200, {})
        else:
            self.reply(404, {})

    def reply(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
