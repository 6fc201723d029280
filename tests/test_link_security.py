"""What `limpet/1` adds to protocol 14, shown on each of our programs by a peer that plays fair, and then foul."""

import time

import pytest
from peer import Closed, Node, Plane, Refused, shapes
from peer.boards import Board, linked
from peer.crypto import KeyPair
from peer.planes import serving

PING = {"type": "ping"}
LIMPET1 = {"profile": "limpet/1"}


@pytest.fixture
def plane():
    with serving() as plane:
        yield plane


@pytest.fixture
def node(plane):
    node = plane.enroll(**LIMPET1)
    plane.connect(node)
    return node


@pytest.fixture
def board():
    with linked(join=True) as board:
        yield board


def assert_undisturbed(plane, node):
    assert plane.command(node, type="ping") == "pong"
    assert node.link.end is None
    assert plane.show(node)["hostname"] == "peer-host"


def test_a_stolen_bearer_cannot_connect_or_evict(plane, node):
    with Node() as thief:
        # All that the board sends or is sent, but not the secret half of its link key.
        thief.id, thief.key, thief.ws_url = node.id, node.key, node.ws_url
        thief.pin, thief.control_key = node.pin, node.control_key
        thief.static = KeyPair(node.static.public, KeyPair.generate().secret)
        for steps in [
            lambda link: (link.handshake(), link.rekey(), link.send(thief.ready(hostname="thief"))),
            lambda link: (link.handshake(), link.send(thief.ready(hostname="thief"))),
            lambda link: link.send_plain(thief.ready(hostname="thief", agentVersion="0.1.0")),
            lambda link: link.send_plain({"t": "register", "pub": KeyPair.generate().text}),
            lambda link: link.send_kx(pub=KeyPair.generate().text),
        ]:
            link = thief.dial()
            steps(link)
            assert link.closed()[0] == 4410
            assert_undisturbed(plane, node)


def test_a_spent_setup_key_cannot_lock_a_linked_node_out(plane):
    key = plane.setup_key()
    with Node() as node:
        node.enroll(plane.url, key, **LIMPET1)
        plane.connect(node)
        with pytest.raises(Refused) as refused:
            Node().enroll(plane.url, key, encryptPublicKey=node.static.text, **LIMPET1)
        assert refused.value.body["code"] == "SETUP_KEY_CONSUMED"
        plane.connect(node)


def test_a_recorded_node_cannot_be_replayed_at_the_plane(plane, node):
    plane.connect(node, hostname="recorded")
    recording = list(node.link.sent)
    plane.connect(node)
    replay = node.dial()
    for message in recording:
        replay.send_wire(message)
    assert replay.closed()[0] == 4410
    assert_undisturbed(plane, node)


def test_the_gates_come_after_the_rekey(plane):
    node = plane.enroll(**LIMPET1)
    link = node.dial()
    link.handshake(protocolVersion=13)
    link.rekey()
    node.serve(link, protocolVersion=13)
    assert plane.wait(node, "held")["heldReason"] == "protocol v14 required (this node speaks v13)"


def test_rotation_travels_in_the_link_and_the_old_key_lasts_until_the_new_one_connects(plane, node):
    node.handlers["rotate_key"] = lambda _: shapes.NO_DATA
    assert "subshell_" not in plane.cli("node", "rotate-key", node.name)
    old, new = node.key, node.wait_for("rotate_key")["nodeKey"]
    plane.connect(node)
    node.key = new
    plane.connect(node)
    node.key = old
    with pytest.raises(Refused) as refused:
        node.dial()
    assert refused.value.status == 403


def test_rotating_now_keeps_the_pin(plane, node):
    key = plane.post(node, "/rotate-key", {"now": True})["nodeKey"]
    assert node.link.closed() == (4401, "node key rotated")
    with pytest.raises(Refused):
        node.dial()
    node.key = key
    link = node.dial()
    link.send_plain({"t": "register", "pub": KeyPair.generate().text})
    assert link.closed()[0] == 4410
    plane.connect(node)


@pytest.mark.parametrize("frame", [b"\x00", b"\x08", b"\x00\x01\x00\xff\xff\xff\xff\x0f", b"\x02\x01 trailing"])
def test_a_malformed_stream_frame_ends_only_that_link(plane, node, frame):
    hostile = plane.enroll(**LIMPET1)
    plane.connect(hostile).send(frame)
    assert hostile.link.closed()[0] == 4410
    assert_undisturbed(plane, node)


def test_the_agent_refuses_keys_that_are_not_the_join_strings():
    with Plane() as plane, Board(plane) as board:
        other = KeyPair.generate().text
        plane.edit_enrollment = lambda status, body: (status, body | {"controlEncryptPublicKey": other})
        board.join(status=1)
        assert not board.config_path.exists()


def test_a_recorded_plane_cannot_be_replayed_at_the_agent(board):
    victim = board.data_dir / "victim"
    claims = board.link.claims({"type": "remove_paths", "paths": [str(victim)]})
    board.link.send_signed(claims)
    board.link.expect("result", ok=True)
    victim.touch()
    recording, link = list(board.link.sent), board.redialed()
    for message in recording:
        link.send_wire(message)
    assert link.closed()[0] == 4410

    # Even one who holds the plane's link key, and so can seal it afresh, cannot use the envelope again.
    link = board.accept()
    link.send_signed(claims)
    assert link.expect("error")["message"] == "claims"
    assert victim.exists()


def rekey(link, **changes):
    return {"type": "rekey", "nodeEph": link.node_ephemeral, "planeEph": KeyPair.generate().text} | changes


@pytest.mark.parametrize(
    "instead",
    [
        pytest.param(lambda link: link.post(PING), id="plain protocol 14"),
        pytest.param(lambda link: link.post(rekey(link, nodeEph=KeyPair.generate().text)), id="another socket's"),
        pytest.param(lambda link: link.post(rekey(link, planeEph="A" * 43)), id="an all-zero DH"),
        pytest.param(lambda link: link.post(rekey(link), aud="node:another"), id="another node's"),
        pytest.param(lambda link: link.send({"jws": "e30.e30.AAAA"}), id="unsigned"),
    ],
)
def test_the_agent_takes_only_this_sockets_rekey(board, instead):
    link = board.redialed()
    link.handshake()
    instead(link)
    with pytest.raises(Closed) as end:
        link.receive()
    assert end.value.code == 4410


def test_the_agent_keeps_its_pin_on_4411(board):
    before = board.config_path.read_bytes()
    board.redialed().close(4411, "re-pair")
    assert board.accept().call("ping") == "pong"
    assert board.config_path.read_bytes() == before


def test_link_time_is_the_planes_and_never_falls(board):
    link, then = board.redialed(), int(time.time()) + 20 * 365 * 86_400
    link.handshake()
    link.rekey(iat=then, exp=then + 30)
    link.expect("ready")
    assert link.expect("result", ref=link.post(PING, iat=then + 100, exp=then + 130))["ok"]
    link.post(PING, iat=then, exp=then + 30)
    assert link.expect("error")["message"] == "claims"
    assert link.closed()[0] == 1000
    assert board.accept().call("ping") == "pong"


def test_a_command_must_name_its_link_and_cannot_repeat(board):
    board.link.post(PING, link=...)
    assert board.link.expect("error")["message"] == "claims"
    link = board.accept()
    claims = link.claims(PING)
    for _ in range(2):
        link.send_signed(claims)
    assert link.closed() == (1000, "seq regression")


def test_the_agent_takes_a_new_bearer_over_the_link(board):
    new = "subshell_" + "n" * 32
    assert board.link.expect("result", ref=board.link.post({"type": "rotate_key", "nodeKey": new}))["ok"]
    # A plane that was restored from a backup knows only the old key.
    assert board.relink().call("ping") == "pong"
    board.plane.node_key = new
    assert board.restart().call("ping") == "pong"
    assert new not in board.log()


def test_a_plain_plane_gets_none_of_it():
    with linked() as board:
        link = board.link
        for command in (rekey(link), {"type": "open_exec", "stream": 1, "argv": ["true"]}):
            assert link.expect("result", ref=link.post(command))["error"] == "unsupported"


def test_an_unproven_socket_gets_no_large_buffer(plane, node):
    proven = node.link
    link = node.dial()
    link.handshake()
    link.rekey()
    link.send(b"[" * 500_000)
    assert link.closed() == (4410, "handshake refused: more than 128 KiB before ready")
    node.link = proven
    assert_undisturbed(plane, node)
