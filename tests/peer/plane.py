"""The plane's role. Nothing runs by itself after the upgrade: the test takes each step, or a wrong one."""

import json
import queue
import secrets
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer
from socketserver import ThreadingMixIn

from websockets.server import ServerProtocol

from . import crypto, shapes
from .crypto import KeyPair, SessionKeys
from .link import PATIENCE, Link


class Failed(Exception):
    """A command's result had `ok: false`."""


class Plane:
    """Serves one node on loopback, under `prefix` as a reverse proxy would."""

    def __init__(self, prefix=""):
        self.signing_key, self.static = crypto.signing_key(), KeyPair.generate()
        self.setup_key = "nsk_" + secrets.token_urlsafe(24)
        self.node_id, self.node_key = str(uuid.uuid4()), "subshell_" + secrets.token_urlsafe(32)
        self.pin = None
        self.enrollments = []
        self.edit_enrollment = lambda status, body: (status, body)
        self.refuse_upgrade = None
        self.upgrades = []  # (path, Authorization) of every attempt.
        self._sockets, self._open = queue.Queue(), []
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.plane = self
        self.prefix = prefix
        self.url = f"http://127.0.0.1:{self._server.server_port}{prefix}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        for link in self._open:
            link.drop()

    def join_string(self):
        """Enrolls a node as limpet/1. The fingerprint's first half is for TLS, which this plane does not speak."""
        fingerprint = bytes(16) + crypto.keys_fingerprint(self.signing_key, self.static.public)
        return f"limpet1,{self.url},{self.setup_key},{crypto.b64url(fingerprint)}"

    def socket(self, timeout=PATIENCE):
        """The node's next socket, just upgraded."""
        try:
            return self._sockets.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError("the node did not dial") from None

    def accept(self, rekey=False):
        """The node's next socket, established and past its `ready`."""
        link = self.socket()
        link.handshake()
        if rekey:
            link.rekey()
        link.ready = link.event()
        assert link.ready["type"] == "ready"
        return link

    def _enroll(self, request):
        self.enrollments.append(request)
        if not shapes.fits(request, shapes.ENROLL_REQUEST):
            return error(400, "INPUT_VALIDATION_ERROR")
        if request["setupKey"] != self.setup_key:
            return error(401, "SETUP_KEY_INVALID")
        crypto.public_jwk(request["publicKey"])
        self.pin = request.get("encryptPublicKey")
        return 201, {
            "nodeId": self.node_id,
            "nodeKey": self.node_key,
            "controlPublicKey": self.signing_key.export_public(),
            "controlEncryptPublicKey": self.static.text,
            "wsUrl": self.url.replace("http", "ws", 1) + "/ws/node",
        } | ({"profile": "limpet/1"} if request.get("profile") == "limpet/1" else {})


def error(status, code):
    message = code.lower().replace("_", " ")
    return status, {"errId": secrets.token_hex(6), "code": code, "message": message, "statusCode": status}


class NodeSocket(Link):
    """A node's connection, as the plane sees it."""

    def __init__(self, plane, sock, protocol):
        super().__init__(sock, protocol)
        self.plane = plane
        self.seq = 0
        self.backlog = []  # Events that arrived while another was awaited.
        self.ready = self.keys = self.node_ephemeral = None
        self.standing_claims = {}

    def read_claim(self):
        """Reads `kx` and the sealed binding, and checks both."""
        kx = shapes.check(self.receive(), {"t": "kx", "eph": shapes.LINK_KEY, "pub": self.plane.pin})
        self.node_ephemeral = kx["eph"]
        self.keys = SessionKeys.of_plane(self.plane.static, crypto.link_key(kx["eph"]))
        self.use_keys(self.keys.to_node, self.keys.to_plane)
        shapes.check(
            self.receive(), {"nodeId": self.plane.node_id, "nodeKey": self.plane.node_key, "protocolVersion": 14}
        )

    def handshake(self):
        self.read_claim()
        self.send({"t": "ok"})

    def register(self):
        """Serves a `register` in full, and returns the key that it claimed."""
        self.plane.pin = shapes.check(self.receive(), {"t": "register", "pub": shapes.LINK_KEY})["pub"]
        self.send_plain({"t": "register-ok", "controlEncryptPublicKey": self.plane.static.text})
        self.close()
        return self.plane.pin

    def rekey(self, **claims):
        ephemeral = KeyPair.generate()
        ref = self.post({"type": "rekey", "nodeEph": self.node_ephemeral, "planeEph": ephemeral.text}, **claims)
        shapes.check(self.receive(), {"type": "result", "ref": ref, "ok": True})
        publics = crypto.link_key(self.node_ephemeral), crypto.link_key(self.plane.pin)
        self.keys = self.keys.rekeyed_by_plane(ephemeral, *publics)
        self.use_keys(self.keys.to_node, self.keys.to_plane)
        self.rekeyed = True
        self.standing_claims["link"] = self.node_ephemeral

    def claims(self, cmd, **changes):
        """The next envelope's claims. A change to `...` removes that claim."""
        self.seq += 1
        now = int(time.time())
        usual = {"iss": "subshell-control", "aud": f"node:{self.plane.node_id}", "jti": str(uuid.uuid4())}
        usual |= {"iat": now, "exp": now + 30, "seq": self.seq, "cmd": cmd}
        return {name: value for name, value in (usual | self.standing_claims | changes).items() if value is not ...}

    def send_signed(self, claims):
        self.send({"jws": crypto.sign(self.plane.signing_key, claims)})

    def post(self, cmd, **changes):
        """Sends a command without waiting, and returns its `ref`."""
        claims = self.claims(cmd, **changes)
        self.send_signed(claims)
        return claims.get("jti")

    def event(self, timeout=PATIENCE):
        event = self.receive(timeout)
        return shapes.check(event, shapes.EVENTS[event["type"]])

    def expect(self, kind, timeout=PATIENCE, **members):
        """Takes the earliest event of this type that has these members."""
        deadline, seen = time.monotonic() + timeout, 0
        while True:
            if seen == len(self.backlog):
                self.backlog.append(self.event(max(0.001, deadline - time.monotonic())))
            if shapes.fits(self.backlog[seen], {"type": kind} | members):
                return self.backlog.pop(seen)
            seen += 1

    def pending(self, kind):
        """Takes every event of this type that the node sent before it answered a ping."""
        self.call("ping")
        taken = [event for event in self.backlog if event["type"] == kind]
        self.backlog = [event for event in self.backlog if event["type"] != kind]
        return taken

    def call(self, kind, **fields):
        """Runs a command and returns its `data`, whose shape is checked. Raises `Failed` with its `error`."""
        result = self.expect("result", ref=self.post({"type": kind} | fields))
        if not result["ok"]:
            raise Failed(result["error"])
        shapes.check(result.get("data", shapes.NO_DATA), shapes.COMMANDS[kind][1])
        return result.get("data")

    def refusal(self, kind, **fields):
        """The `error` of a command that must fail."""
        result = self.expect("result", ref=self.post({"type": kind} | fields))
        assert not result["ok"], result
        return result["error"]


class _Server(ThreadingMixIn, HTTPServer):
    daemon_threads = True

    def shutdown_request(self, request):
        request.close()  # No shutdown(): an upgraded socket lives on in its duplicate.


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        plane = self.server.plane
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != plane.prefix + "/api/nodes/enroll":
            return self._answer(*error(404, "NOT_FOUND"))
        if self.headers.get_content_type() != "application/json":
            return self._answer(*error(400, "INPUT_VALIDATION_ERROR"))
        self._answer(*plane.edit_enrollment(*plane._enroll(request)))

    def do_GET(self):
        plane = self.server.plane
        plane.upgrades.append((self.path, self.headers["Authorization"]))
        if not self.path.endswith("/ws/node"):
            return self._answer(*error(404, "NOT_FOUND"))
        if plane.refuse_upgrade or self.headers["Authorization"] != f"Bearer {plane.node_key}":
            return self._answer(*error(plane.refuse_upgrade or 401, "UNAUTHORIZED"))
        protocol = ServerProtocol(max_size=None)
        head = [self.requestline, *(f"{name}: {value}" for name, value in self.headers.items()), "", ""]
        protocol.receive_data("\r\n".join(head).encode())
        protocol.send_response(protocol.accept(*protocol.events_received()))
        self.wfile.write(b"".join(protocol.data_to_send()))
        self.close_connection = True
        link = NodeSocket(plane, self.connection.dup(), protocol)
        plane._open.append(link)
        plane._sockets.put(link)

    def _answer(self, status, body):
        payload = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(payload)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(payload)

    def log_message(self, *_):
        pass
