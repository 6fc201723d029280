"""The product's plane, with the peer's nodes enrolled at it, and viewers of their panes."""

import json
import socket
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import harness
import pyte
from harness import eventually
from websockets.sync.client import connect

from . import shapes
from .link import PATIENCE
from .node import Node


@contextmanager
def serving(*options):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        yield Operator(stack.enter_context(harness.Plane(folder, *options, tls="off")), stack)


class Operator:
    def __init__(self, server, stack):
        self.server, self._stack = server, stack
        self.url, self.api, self.log = server.url, server.local, server.log

    def cli(self, *words, status=0):
        """Runs a verb, and returns all that it printed."""
        done = self.server.cli(*words, status=status)
        return done.stdout + done.stderr

    def restart(self):
        self.server.stop()
        self.server.start()

    def setup_key(self, **options):
        return self.api("POST", "/api/keys", options)[1]["key"]

    def enroll(self, **changes):
        node = self._stack.enter_context(Node())
        node.enroll(self.url, self.setup_key(), **changes)
        return node

    def connect(self, node, status="online", **ready):
        """Returns the node's link once the plane has taken in its `ready` and its report."""
        greeted = len(node.received("set_allowed_dirs"))
        link = node.connect(**ready)
        if status == "online":
            node.wait_for("set_allowed_dirs", greeted + 1)
            self.command(node, type="inventory")
        self.wait(node, status)
        return link

    def disconnect(self, node):
        node.link.drop()
        self.wait(node, "offline")

    def show(self, node):
        return self.api("GET", f"/api/nodes/{node.id}")[1]

    def wait(self, node, status):
        return eventually(lambda: (shown := self.show(node))["status"] == status and shown)

    def panes(self):
        return self.api("GET", "/api/panes")[1]

    def post(self, node, route, body=None):
        status, answer = self.api("POST", f"/api/nodes/{node.id}{route}", body)
        assert status in (200, 201), answer
        return answer

    def error(self, node, route, body):
        """The status and code of a request that must fail."""
        status, answer = self.api("POST", f"/api/nodes/{node.id}{route}", body)
        return status, shapes.check(answer, shapes.HTTP_ERROR)["code"]

    def command(self, node, **command):
        return self.post(node, "/command", command)["data"]

    def attach(self, pane, cols=80, rows=24):
        local = socket.socket(socket.AF_UNIX)
        local.connect(str(self.server.data_dir / "api.sock"))
        url = f"ws://localhost/api/panes/{pane}/attach?cols={cols}&rows={rows}"
        return Viewer(self._stack.enter_context(connect(url, sock=local, unix=True, max_queue=None)))


class Viewer:
    def __init__(self, connection):
        self._connection = connection
        self.type, self.close = connection.send, connection.close
        self.notices, self.grid = [], None
        self.output = b""  # Since the last replay.
        self.screen = pyte.Screen(80, 24)
        self._parser, self._replaying = pyte.ByteStream(self.screen), False

    def resize(self, cols, rows, **flags):
        self._connection.send(json.dumps({"type": "size", "cols": cols, "rows": rows} | flags))

    def lines(self):
        return [line.rstrip() for line in "\n".join(self.screen.display).rstrip().splitlines()]

    def until(self, kind, **members):
        while not shapes.fits(notice := self._next(), {"type": kind} | members):
            pass
        return notice

    def until_output(self, ending):
        while not self.output.endswith(ending):
            self._next()
        return self.output

    def until_screen(self, lines):
        while self.lines() != lines:
            self._next()

    def _next(self):
        message = self._connection.recv(PATIENCE)
        if isinstance(message, bytes):
            self._parser.feed(message)
            self.output += b"" if self._replaying else message
            return None
        notice = json.loads(message)
        self.notices.append(notice)
        self._replaying = notice["type"] == "replay"
        if self._replaying:
            self.screen.reset()
            self.output = b""
        if notice["type"] == "grid":
            self.grid = notice["cols"], notice["rows"]
            self.screen.resize(notice["rows"], notice["cols"])
        return notice
