"""Our plane against the peer's node: enrollment, the upgrade, the handshake, the gates and key rotation."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import eventually
from peer import MAX_FRAME, Node, Refused, crypto, shapes
from peer.crypto import KeyPair, Sealer
from peer.link import Link
from peer.node import post_json
from peer.planes import serving

UPDATE = {"type": "update", "version": "9.0.0", "url": "http://127.0.0.1/agent", "sha256": "0" * 64}
SUPERSEDED = (4409, "replaced by a newer connection for this node")


@pytest.fixture
def plane():
    with serving() as plane:
        yield plane


def refusal(action, *arguments, **changes):
    with pytest.raises(Refused) as refused:
        action(*arguments, **changes)
    return refused.value


def enroll_error(plane, key, **changes):
    refused = refusal(Node().enroll, plane.url, key, **changes)
    return refused.status, refused.body["code"]


def test_enrollment_errors_come_in_order_and_spend_no_key(plane):
    key, invalid = plane.setup_key(), (400, "INPUT_VALIDATION_ERROR")
    for change in [{"setupKey": "short"}, {"os": "plan9"}, {"arch": ""}, {"hostname": "h" * 129}, {"name": ...}]:
        assert enroll_error(plane, "nsk_unknown", **change) == invalid
    for change in [{"agentVersion": "1" * 33}, {"publicKey": "{}"}, {"publicKey": {}}, {"encryptPublicKey": None}]:
        assert enroll_error(plane, "nsk_unknown", **change) == invalid
    assert enroll_error(plane, "nsk_unknown", name=" ") == (401, "SETUP_KEY_INVALID")
    assert enroll_error(plane, key, name=" \t\x07", publicKey="not a key at all") == (400, "BAD_REQUEST")
    private = crypto.signing_key()
    off_curve = json.loads(private.export_public()) | {"y": crypto.b64url(bytes(32))}
    for jwk in (private.export_private(), json.dumps(off_curve), "not a key at all"):
        assert enroll_error(plane, key, publicKey=jwk) == invalid
    for link_key in ("A" * 42, "A" * 43 + "=", "+" + "A" * 42):
        assert enroll_error(plane, key, encryptPublicKey=link_key) == invalid
    assert post_json(plane.url + "/api/nodes/enroll", b"{not JSON")[0] == 400

    assert shapes.fits(key, shapes.matches(r"nsk_[A-Za-z0-9_-]{32}"))
    Node("first").enroll(plane.url, key)
    assert enroll_error(plane, key) == (401, "SETUP_KEY_CONSUMED")
    assert enroll_error(plane, plane.setup_key(), name="first") == (409, "NODE_NAME_TAKEN")
    brief = plane.setup_key(ttl=1)
    eventually(lambda: enroll_error(plane, brief, name=" ") == (401, "SETUP_KEY_EXPIRED"))


def test_a_name_is_normalised(plane):
    node = plane.enroll(name="  at\x07tic \t\n router " + "😀" * 70)
    assert plane.show(node)["name"] == ("attic router " + "😀" * 70)[:64]


def test_a_setup_key_has_one_winner(plane):
    key = plane.setup_key()
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda _: post_json(plane.url + "/api/nodes/enroll", Node().enrollment(key)), range(8))
    assert sorted(status for status, _ in answers) == [201] + [401] * 7


def test_a_node_key_opens_nothing_on_the_api(plane):
    node = plane.enroll()
    for route in ("/api/keys", f"/api/nodes/{node.id}/rotate-key"):
        assert post_json(plane.url + route, {}, {"Authorization": f"Bearer {node.key}"})[0] == 401


def test_the_upgrades_refusals(plane):
    node = plane.enroll()
    for header in ({}, {"Authorization": "Bearer subshell_unknown"}, {"Authorization": f"Bearer {plane.setup_key()}"}):
        assert refusal(Link.dial, node.ws_url, header).status == 401
    link = plane.connect(node)
    plane.cli("node", "disable", node.name)
    assert link.closed()[0] == 4403
    assert refusal(node.dial).status == 403
    plane.cli("node", "enable", node.name)
    link = plane.connect(node)
    plane.cli("node", "delete", node.name)
    assert link.closed() == (4401, "node deleted")
    assert refusal(node.dial).status == 401


def test_an_accepted_ready_is_stored_and_answered(plane):
    node = plane.enroll()
    plane.connect(node, hostname="mac-mini", os="darwin", arch="arm64", agentVersion="0.17.0-rc.1", extra=[1])
    assert node.wait_for("set_allowed_dirs")["dirs"] == []
    assert [command["type"] for command in node.commands[:2]] == ["detect", "set_allowed_dirs"]
    shapes.check(plane.show(node), {"hostname": "mac-mini", "os": "darwin", "agentVersion": "0.17.0-rc.1"})


def bound(**changes):
    return lambda link: (link.send_kx(), link.send_binding(**changes))


def after_kx(act):
    return lambda link: (link.send_kx(), act(link))


def established(act):
    return lambda link: (link.handshake(), link.send(link.node.ready()), act(link))


FAULTS = {
    "ciphertext before the kx": lambda link: link.send_wire(bytes(60)),
    "expected a kx": lambda link: link.send_plain(link.node.ready()),
    "expected a kx frame": lambda link: link.send_kx(pub=...),
    "malformed key": lambda link: link.send_kx(eph="A" * 43 + "="),
    "weak key": lambda link: link.send_kx(eph="A" * 43),
    "handshake refused: pub mismatch": lambda link: link.send_kx(pub=KeyPair.generate().text),
    "plaintext before the binding": after_kx(lambda link: link.send_plain({"nodeId": link.node.id})),
    "handshake refused: binding undecryptable": after_kx(lambda link: link.send_wire(Sealer(bytes(32)).seal(b"{}"))),
    "malformed binding": bound(nodeKey=...),
    "nodeId mismatch": bound(nodeId="00000000-0000-4000-8000-000000000000"),
    "nodeKey does not verify": bound(nodeKey="subshell_other"),
    "handshake refused: protocol mismatch (node 15, server 14)": bound(protocolVersion=15),
    "plaintext on an established link": established(lambda link: link.send_plain({"type": "heartbeat", "ts": ""})),
    "would not open": established(lambda link: link.send_wire(link.sent[-1])),
    "the row already pins an encryption identity; rotating the node key re-pairs it": lambda link: link.send_plain(
        {"t": "register", "pub": link.node.static.text}
    ),
}


def test_every_handshake_refusal_names_its_cause(plane):
    node = plane.enroll()
    for cause, fault in FAULTS.items():
        link = node.dial()
        fault(link)
        code, reason = link.closed()
        assert code == 4410 and cause in reason, (cause, reason)
    plane.connect(node)


def test_the_ten_second_deadlines(plane):
    silent, halfway, deaf = plane.enroll(), plane.enroll(), plane.enroll()
    plane.connect(deaf)
    deaf.handlers["ping"] = lambda _: deaf.SILENCE
    started = time.monotonic()
    links = [silent.dial(), halfway.dial()]
    links[1].send_kx()
    with ThreadPoolExecutor() as pool:
        unanswered = pool.submit(lambda: (plane.error(deaf, "/command", {"type": "ping"}), time.monotonic() - started))
        for link in links:
            assert link.closed()[0] == 4410
            assert time.monotonic() - started > 9.9
    assert unanswered.result()[0] == (504, "NODE_TIMEOUT") and unanswered.result()[1] > 9.9
    assert plane.command(deaf, type="inventory") is None


def test_a_legacy_row_registers(plane):
    node = plane.enroll(encryptPublicKey=...)
    pin, node.pin = node.pin, None
    node.dial().register()
    assert node.pin == pin
    plane.connect(node)


def test_a_plaintext_ready_wearing_14_is_held_and_not_believed(plane):
    node = plane.enroll(encryptPublicKey=...)
    node.serve(node.dial(), hostname="claimed")
    shown = plane.wait(node, "held")
    assert shown["heldReason"] == "this node must pair its encryption key (subshell update + re-register)"
    assert shown["hostname"] == "peer-host"


def test_an_old_plaintext_agent_is_held_and_can_be_updated(plane):
    node = plane.enroll(encryptPublicKey=...)
    # With nothing after its `ready`, not even a heartbeat.
    link = node.dial()
    link.send(node.ready(agentVersion="0.16.0", protocolVersion=13))
    assert plane.wait(node, "held")["agentVersion"] == "0.16.0"
    with ThreadPoolExecutor() as pool:
        update = pool.submit(plane.command, node, **UPDATE)
        claims = link.command()
        link.send({"type": "result", "ref": claims["jti"], "ok": True})
        assert (claims["cmd"], update.result()) == (UPDATE, None)


def test_each_gate_holds_and_then_closes_4406():
    floor = "subshell 0.17.0 or newer required (this node is {})"
    gates = [
        ({"agentVersion": "0.9.99", "protocolVersion": 9}, floor.format("0.9.99")),
        ({"agentVersion": "nightly"}, floor.format("nightly")),
        ({"agentVersion": ...}, floor.format("unknown")),
        ({"protocolVersion": 13}, "protocol v14 required (this node speaks v13)"),
        ({"agentVersion": "1.0.0", "protocolVersion": 15}, "protocol v14 required (this node speaks v15)"),
    ]
    with serving("--hold", "2s") as plane:
        nodes, started = [plane.enroll() for _ in gates], time.monotonic()
        links = [node.connect(hostname="stored first", **ready) for node, (ready, _) in zip(nodes, gates, strict=True)]
        # Traffic does not extend a hold.
        eventually(
            lambda: [link.send({"type": "heartbeat", "ts": ""}) for link in links] and all(link.end for link in links)
        )
        assert time.monotonic() - started > 1.9
        for node, (_, reason) in zip(nodes, gates, strict=True):
            assert node.link.closed() == (4406, reason)
            assert plane.wait(node, "offline")["hostname"] == "stored first"
            assert node.commands == []


def test_a_held_node_is_offline_for_all_but_update(plane):
    node = plane.enroll()
    node.connect(agentVersion="0.16.0")
    plane.wait(node, "held")
    node.emit({"type": "maintenance", "on": True, "changedAt": "2026-09-15T09:00:00.000Z"})
    assert plane.error(node, "/panes", {}) == (409, "NODE_OFFLINE")
    assert plane.error(node, "/command", {"type": "ping"}) == (409, "NODE_OFFLINE")
    assert "by hand" in plane.api("POST", f"/api/nodes/{node.id}/command", UPDATE)[1]["message"]
    assert [node.wait_for("update")] == node.commands
    assert plane.show(node)["maintenance"] is False


@pytest.mark.parametrize(("ready", "status"), [({}, "online"), ({"agentVersion": "0.16.0"}, "held")])
def test_live_and_held_sockets_are_superseded_and_evicted_alike(plane, ready, status):
    node = plane.enroll()
    older = plane.connect(node, status, **ready)
    newer = node.connect(**ready)
    assert older.closed() == SUPERSEDED
    assert plane.show(node)["status"] == status
    node.key = plane.post(node, "/rotate-key")["nodeKey"]
    assert newer.closed() == (4401, "node key rotated")
    node.dial().register()
    link = plane.connect(node, status, **ready)
    plane.cli("node", "delete", node.name)
    assert link.closed() == (4401, "node deleted")


@pytest.mark.parametrize("route", ["/rotate-key", "/key_rotate"])
def test_the_rotation_arc(plane, route):
    node = plane.enroll()
    link, halfway = plane.connect(node), node.dial()
    halfway.handshake()
    rotated = shapes.check(plane.post(node, route), {"nodeKey": shapes.matches("subshell_.+"), "message": str})
    assert link.closed() == (4401, "node key rotated")
    halfway.send(node.ready())
    assert halfway.closed()[0] == 4401
    assert refusal(node.dial).status == 403

    node.key = rotated["nodeKey"]
    link = node.dial()
    bound()(link)
    assert link.closed() == (4411, "legacy row received a kx claim — re-pair via register")
    node.dial().register()
    plane.connect(node)


def test_our_own_agent_goes_through_the_rotation_arc(plane):
    agent = plane.server.agent()
    agent.cli("enroll", "--server", plane.url, "--key", plane.setup_key(), "--name", "plain")
    agent.start()
    plane.server.wait_for("plain")
    key = plane.server.json("node", "rotate-key", "plain")["nodeKey"]
    plane.server.wait_for("plain", "offline")
    agent.cli("configure", "--key", key)
    plane.server.wait_for("plain")
    assert "re-pair via register" in agent.log()


def test_the_cap_is_one_mebibyte_of_wire(plane):
    node = plane.enroll()
    link = plane.connect(node)
    event = b'{"type":"maintenance","on":true,"changedAt":"2026-09-15T09:00:00.000Z"}'
    link.send(event.ljust(MAX_FRAME - crypto.SEAL_BYTES))
    eventually(lambda: plane.show(node)["maintenance"])
    link.send(event.ljust(MAX_FRAME - crypto.SEAL_BYTES + 1))
    assert link.closed() == (1009, "frame exceeds 1048576 bytes")
    link = node.dial()
    link.send_wire("x" * (MAX_FRAME + 1))
    assert link.closed() == (1009, "frame exceeds 1048576 bytes")


def test_misshapen_events_are_dropped_in_silence(plane):
    node = plane.enroll()
    link = plane.connect(node)
    for event in [
        b"",
        b"\xff\xfe",
        b"\x00\x01\x00\x00",
        b"[" * 500_000,
        None,
        {"type": "from a later version"},
        {"type": "result", "ref": "never asked", "ok": True},
        {"type": "maintenance", "on": "true", "changedAt": "2026-09-15T09:00:00.000Z"},
        {"type": "exit", "subshellId": "../../x", "exitCode": 2**70, "at": ""},
        {"type": "subshells_report", "subshells": [{"subshellId": "../" * 12, "alive": True, "exitCode": None}]},
        {"type": "output", "subshellId": "a", "subId": "s", "fromByte": 9, "toByte": 0, "data_b64": "!"},
        {"type": "error", "code": "verify", "message": "\x1b]2;title\x07\nforged line"},
        {"t": "register", "pub": KeyPair.generate().text},
    ]:
        link.send(event)
    assert plane.command(node, type="ping") == "pong"
    assert plane.show(node)["maintenance"] is False
    assert plane.panes() == []
    assert "\x1b" not in plane.log() and "\nforged" not in plane.log()


HOSTILE = {
    "a length of 2^62": lambda link: link.send_bytes(b"\x82\xff" + (1 << 62).to_bytes(8) + bytes(64)),
    "endless fragments": lambda link: link.send_bytes(b"\x02\x80\0\0\0\0" + (b"\x00\xfe\xff\xff" + bytes(65_539)) * 40),
    "a reserved opcode": lambda link: link.send_bytes(b"\x8b\x80\0\0\0\0"),
    "an unmasked frame": lambda link: link.send_bytes(b"\x82\x01x"),
    "text that is not UTF-8": lambda link: link.send_bytes(b"\x81\x81\0\0\0\0\xff"),
    "a flood of events": lambda link: [link.send({"type": "heartbeat", "ts": ""}) for _ in range(2000)],
}


def test_a_hostile_node_ends_only_its_own_link(plane):
    bystander, hostile = plane.enroll(), plane.enroll()
    plane.connect(bystander)
    for name, attack in HOSTILE.items():
        link = plane.connect(hostile)
        attack(link)
        assert link.closed(timeout=20), name
        plane.wait(hostile, "offline")
        assert plane.command(bystander, type="ping") == "pong"


def test_rows_and_keys_survive_the_planes_restart(plane):
    node = plane.enroll()
    plane.connect(node)
    plane.restart()
    assert plane.show(node)["status"] == "offline"
    plane.connect(node)
    assert plane.command(node, type="ping") == "pong"
