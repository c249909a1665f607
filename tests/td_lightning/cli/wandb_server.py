"""As much of a W&B server as the real client needs to create, resume and sync runs."""

import gzip
import json
import re
import threading
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROJECT = {"id": "p", "name": "td-lightning", "entity": {"id": "e", "name": "team"}}


@dataclass
class StoredRun:
    files: dict = field(default_factory=lambda: defaultdict(dict))  # the lines, by offset

    def lines(self, name):
        return [line for _, line in sorted(self.files[f"wandb-{name}"].items())]

    def values(self, key):
        rows = map(json.loads, self.lines("history.jsonl"))
        return [row[key] for row in rows if key in row]

    @property
    def summary(self):
        return json.loads(["{}", *self.lines("summary.json")][-1])


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        status, answer = 200, {}
        if self.server.is_down:
            status = 503
        elif self.path.endswith("/file_stream"):
            run = self.server.runs[self.path.split("/")[-2]]
            for name, part in json.loads(body).get("files", {}).items():
                run.files[name].update(enumerate(part["content"], part["offset"]))
        elif self.path.endswith("/graphql"):
            request = json.loads(body)
            name = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
            status, answer = self.answer(name, request.get("variables") or {})
        text = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def answer(self, operation, given):
        runs, name = self.server.runs, given.get("name") or given.get("id")
        data = {"viewer": {"id": "u", "entity": "team", "username": "someone"}}
        if operation == "UpsertBucket":
            if name in self.server.deleted:
                message = f"run {name} was previously created and deleted; try a new run id"
                return 410, {"errors": [{"message": message}]}
            runs.setdefault(name, StoredRun())
            bucket = {"id": name, "name": name, "displayName": name, "project": PROJECT}
            data = {"upsertBucket": {"bucket": bucket}}
        elif operation == "RunResumeStatus":
            data = {"model": PROJECT | {"bucket": self.progress(name) if name in runs else None}}
        elif operation == "CreateRunFiles":
            data = {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        return 200, {"data": data}

    def progress(self, name):
        run = self.server.runs[name]
        history = run.lines("history.jsonl")
        return {
            "id": name,
            "name": name,
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(history),
            "historyTail": json.dumps(history[-1:]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "config": "{}",
            "wandbConfig": '{"t": 1}',
        }

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    """A server on the loopback address, with ``runs`` by id and a set of ``deleted`` ids."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.runs, server.deleted, server.is_down = {}, set(), False
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
