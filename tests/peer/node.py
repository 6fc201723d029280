"""The node's role: enrolling and linking step by step, then answering commands on a thread."""

import json
import threading
import time
import urllib.error
import urllib.request
import uuid

from . import crypto, shapes
from .crypto import KeyPair, SessionKeys
from .link import PATIENCE, Closed, Link, Refused, encode
from .machine import Machine, Refusal, now


def post_json(url, body, headers=None):
    """Returns (status, parsed body)."""
    request = urllib.request.Request(url, encode(body), {"Content-Type": "application/json"} | (headers or {}))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(request, timeout=PATIENCE) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as refusal:
        return refusal.code, json.load(refusal)


class Node:
    """On leaving its `with` block it fails if the plane ever sent it something that breaks the protocol."""

    SILENCE = object()  # From a handler: send no result.

    def __init__(self, name=None):
        self.name = name or f"peer-{uuid.uuid4().hex[:8]}"
        self.static = KeyPair.generate()
        self.id = self.key = self.ws_url = self.control_key = self.pin = None
        self.machine = Machine(self.emit)
        self.handlers = {}  # By command type, in place of the machine's own.
        self.commands = []  # Every verified command, in order.
        self.link, self.rekeys = None, False
        self._faults, self._seen, self._open = [], set(), []
        self._news = threading.Condition()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for link in self._open:
            link.drop()
        self.machine.power_off()
        if self._faults:
            raise self._faults[0]

    def enrollment(self, setup_key, **changes):
        """The enroll route's request. A change to `...` removes that member."""
        body = {"setupKey": setup_key, "name": self.name, "os": "linux", "arch": "x64", "hostname": "peer-host"}
        body |= {"agentVersion": "0.17.0", "publicKey": crypto.signing_key().export_public()}
        return without_gaps(body | {"encryptPublicKey": self.static.text} | changes)

    def enroll(self, url, setup_key, **changes):
        status, body = post_json(url + "/api/nodes/enroll", self.enrollment(setup_key, **changes))
        if status != 201:
            raise Refused(status, shapes.check(body, shapes.HTTP_ERROR | {"statusCode": status}))
        shapes.check(body, shapes.ENROLL_RESPONSE)
        self.id, self.key, self.ws_url = body["nodeId"], body["nodeKey"], body["wsUrl"]
        self.control_key = crypto.public_jwk(body["controlPublicKey"])
        self.pin, self.rekeys = body["controlEncryptPublicKey"], body.get("profile") == "limpet/1"
        return body

    def dial(self):
        """A socket, just upgraded."""
        link = PlaneSocket.dial(self.ws_url, {"Authorization": f"Bearer {self.key}"})
        link.node = self
        self._open.append(link)
        return link

    def ready(self, **changes):
        ready = {"type": "ready", "agentVersion": "0.17.0", "protocolVersion": 14, "os": "linux", "arch": "x64"}
        ready |= {"hostname": "peer-host", "dataDir": "/var/lib/peer", "capabilities": ["uploads"], "homeDir": "/"}
        return without_gaps(ready | {"maintenance": self.machine.maintenance or ...} | changes)

    def connect(self, **ready):
        """Handshakes, announces itself and serves."""
        link = self.dial()
        link.handshake()
        if self.rekeys:
            link.rekey()
        return self.serve(link, **ready)

    def serve(self, link, **ready):
        self.link = link
        self.machine.tails.clear()
        link.send(self.ready(**ready))
        link.send({"type": "subshells_report", "subshells": self.machine.report()})
        link.send({"type": "inventory", "harnesses": [], "ts": now()})
        threading.Thread(target=self._answer, args=(link,), daemon=True).start()
        return link

    def emit(self, event):
        self.link.send(event)

    def received(self, kind):
        return [command for command in self.commands if command["type"] == kind]

    def wait_for(self, kind, count=1, timeout=PATIENCE):
        """The `count`th command of this type, once it has run."""
        with self._news:
            assert self._news.wait_for(lambda: len(self.received(kind)) >= count or self._faults, timeout), (
                f"no {kind} among {self.commands}"
            )
        assert not self._faults, self._faults
        return self.received(kind)[count - 1]

    def _answer(self, link):
        try:
            while True:
                try:
                    claims = link.command(timeout=15)
                except TimeoutError:
                    link.send({"type": "heartbeat", "ts": now()})
                    continue
                assert claims["jti"] not in self._seen, "a jti was used twice"
                self._seen.add(claims["jti"])
                result = self._run(claims["cmd"])
                with self._news:
                    self.commands.append(claims["cmd"] | {"ref": claims["jti"]})
                    self._news.notify_all()
                if result is not self.SILENCE:
                    link.send({"type": "result", "ref": claims["jti"]} | result)
        except Closed:
            pass
        except Exception as fault:  # noqa: BLE001 - raised again on the test's thread
            with self._news:
                self._faults.append(fault)
                self._news.notify_all()

    def _run(self, command):
        kind = command["type"]
        # Only limpet/1 may add commands to the protocol's own.
        assert kind in shapes.COMMANDS or self.link.rekeyed, f"{kind} is not in protocol 14"
        handler = self.handlers.get(kind) or getattr(self.machine, f"do_{kind}", None)
        if kind in shapes.COMMANDS:
            shapes.check(command, shapes.COMMANDS[kind][0])
        if not handler:
            return {"ok": False, "error": "unsupported"}
        try:
            data = handler(command)
        except Refusal as refusal:
            return {"ok": False, "error": str(refusal)}
        if data is self.SILENCE:
            return data
        return {"ok": True} if data is shapes.NO_DATA else {"ok": True, "data": data}


def without_gaps(members):
    return {name: value for name, value in members.items() if value is not ...}


class PlaneSocket(Link):
    """The connection to the plane, as the node sees it."""

    node = ephemeral = keys = None
    seq = 0

    def send_kx(self, **changes):
        self.ephemeral = KeyPair.generate()
        self.keys = SessionKeys.of_node(self.ephemeral, crypto.link_key(self.node.pin))
        self.use_keys(self.keys.to_plane, self.keys.to_node)
        self.send_plain(without_gaps({"t": "kx", "eph": self.ephemeral.text, "pub": self.node.static.text} | changes))

    def send_binding(self, **changes):
        self.send(without_gaps({"nodeId": self.node.id, "nodeKey": self.node.key, "protocolVersion": 14} | changes))

    def handshake(self, **binding):
        self.send_kx()
        self.send_binding(**binding)
        assert self.receive() == {"t": "ok"}

    def register(self):
        self.send_plain({"t": "register", "pub": self.node.static.text})
        answer = shapes.check(self.receive(), {"t": "register-ok", "controlEncryptPublicKey": shapes.LINK_KEY})
        self.node.pin = answer["controlEncryptPublicKey"]
        assert self.closed()[0] == 1000

    def rekey(self):
        claims = self.command()
        rekey = shapes.check(
            claims["cmd"], {"type": "rekey", "nodeEph": self.ephemeral.text, "planeEph": shapes.LINK_KEY}
        )
        self.send({"type": "result", "ref": claims["jti"], "ok": True})
        self.keys = self.keys.rekeyed_by_node(self.ephemeral, self.node.static, crypto.link_key(rekey["planeEph"]))
        self.use_keys(self.keys.to_plane, self.keys.to_node)
        self.rekeyed = True

    def command(self, timeout=PATIENCE):
        """The claims of the next envelope, verified."""
        envelope = shapes.check(self.receive(timeout), {"jws": str})
        claims = shapes.check(crypto.verify(self.node.control_key, envelope["jws"]), shapes.CLAIMS)
        assert claims["aud"] == f"node:{self.node.id}", claims
        assert claims["exp"] - claims["iat"] == 30
        assert claims["iat"] <= time.time() + 5 and claims["exp"] > time.time()
        assert claims["seq"] > self.seq if self.seq else claims["seq"] == 1
        assert not self.rekeyed or claims["link"] == self.ephemeral.text
        self.seq = claims["seq"]
        return claims
