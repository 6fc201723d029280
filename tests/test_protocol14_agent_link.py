"""Our agent against the peer's plane: enrollment, the handshake, envelopes and close codes."""

import json
import time

import pytest
from harness import eventually
from peer import MAX_FRAME, Plane, crypto, shapes
from peer import plane as roles
from peer.boards import Board, linked
from peer.crypto import KeyPair, Sealer

PING = {"type": "ping"}


@pytest.fixture
def board():
    with linked() as board:
        yield board


def test_enrollment_keeps_what_the_plane_gave_and_shows_no_secret():
    with Plane(prefix="/behind/proxy") as plane, Board(plane) as board:
        shown = board.enroll("--name", "attic")
        [request] = plane.enrollments
        assert (request["name"], request["os"], request["arch"]) == ("attic", "linux", "x64")
        config = board.config()
        assert config["nodeKey"] == plane.node_key
        assert config["encryptKeyPair"]["publicKey"] == request["encryptPublicKey"]
        assert config["controlEncryptPublicKey"] == plane.static.text
        assert board.config_path.stat().st_mode & 0o777 == 0o600

        board.start()
        link = plane.accept()
        assert plane.upgrades == [("/behind/proxy/ws/node", f"Bearer {plane.node_key}")]
        link.call("set_log_level", debug=True)
        shown += board.cli("status") + board.cli("status", "--json") + json.dumps(link.ready) + board.log()
        for secret in (plane.node_key, plane.setup_key, config["encryptKeyPair"]["privateKey"]):
            assert secret not in shown


@pytest.mark.parametrize(("given", "dialed"), [("/elsewhere/ws/node", "/elsewhere/ws/node"), (None, "/base/ws/node")])
def test_the_given_socket_url_wins_over_the_derived_one(given, dialed):
    with Plane(prefix="/base") as plane, Board(plane) as board:

        def edit(status, body):
            url = body.pop("wsUrl")
            return status, body | ({"wsUrl": url.replace("/base/ws/node", given)} if given else {})

        plane.edit_enrollment = edit
        board.enroll()
        board.start()
        plane.accept()
        assert plane.upgrades[0][0] == dialed


def without(member):
    return lambda status, body: (status, {name: value for name, value in body.items() if name != member})


@pytest.mark.parametrize(
    "edit",
    [
        pytest.param(lambda _, body: (200, body), id="200"),
        pytest.param(lambda *_: (201, b"<html>"), id="not JSON"),
        pytest.param(lambda *_: roles.error(401, "SETUP_KEY_EXPIRED"), id="expired"),
        pytest.param(lambda *_: roles.error(409, "NODE_NAME_TAKEN"), id="name taken"),
        pytest.param(lambda _, body: (201, body | {"controlPublicKey": "{}"}), id="unusable JWK"),
        pytest.param(lambda _, body: (201, body | {"controlEncryptPublicKey": "AAAA"}), id="short link key"),
        *(
            pytest.param(without(member), id=f"no {member}")
            for member in ("nodeId", "nodeKey", "controlPublicKey", "controlEncryptPublicKey")
        ),
    ],
)
def test_only_a_complete_201_enrolls(edit):
    with Plane() as plane, Board(plane) as board:
        plane.edit_enrollment = edit
        assert len(board.enroll(status=1).strip().splitlines()) == 1
        assert not board.config_path.exists()


def test_ready_then_report_then_inventory(board):
    link = board.link
    shapes.check(link.ready, {"agentVersion": "0.17.0", "protocolVersion": 14, "os": "linux", "arch": "x64"})
    assert link.ready["capabilities"] == ["uploads"]
    assert link.ready["selfInvoke"] == {"command": link.ready["runtime"]["binaryPath"], "args": []}
    assert link.ready["runtime"]["configPath"] == str(board.config_path)
    assert link.ready["runtime"]["supervised"] is False
    assert "maintenance" not in link.ready
    assert link.event() == {"type": "subshells_report", "subshells": []}
    shapes.check(link.event(), {"type": "inventory", "harnesses": lambda found: found == []})


def test_heartbeats_keep_an_idle_link_up(board):
    board.link.expect("heartbeat")
    assert board.link.call("ping") == "pong"


def test_every_socket_has_a_fresh_ephemeral(board):
    first = board.link.node_ephemeral
    assert board.relink().node_ephemeral != first


@pytest.mark.parametrize("status", [401, 403])
def test_a_refused_upgrade_is_tried_again(board, status):
    before = board.config_path.read_bytes()
    board.plane.refuse_upgrade = status
    board.link.drop()
    eventually(lambda: str(status) in board.log())
    board.plane.refuse_upgrade = None
    assert board.plane.accept().call("ping") == "pong"
    assert board.config_path.read_bytes() == before


@pytest.mark.parametrize("established", [False, True], ids=["before the ack", "established"])
@pytest.mark.parametrize("code", [1000, 1009, 4401, 4403, 4410])
def test_these_closes_mean_redial_with_the_same_config(board, code, established):
    before = board.config_path.read_bytes()
    link = board.link if established else board.redialed()
    link.close(code, "the plane's own words")
    assert board.plane.accept().call("ping") == "pong"
    assert board.config_path.read_bytes() == before
    assert "the plane's own words" in board.log()


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (4406, "subshell 0.18.0 or newer required (this node is 0.17.0)"),
        (4409, "replaced by a newer connection for this node"),
    ],
)
def test_these_closes_end_the_agent(board, code, reason):
    before = board.config_path.read_bytes()
    board.link.close(code, reason)
    assert board.exit_status() == 1
    assert reason in board.log()
    assert len(board.plane.upgrades) == 1
    assert board.config_path.read_bytes() == before


def test_4411_before_the_ack_drops_the_pin_and_registers_the_same_key(board):
    plane, before = board.plane, board.config()
    link = board.redialed()
    link.read_claim()
    link.close(4411, "legacy row received a kx claim — re-pair via register")
    link = plane.socket()
    assert board.config() == {name: value for name, value in before.items() if name != "controlEncryptPublicKey"}
    plane.static = KeyPair.generate()
    assert link.register() == before["encryptKeyPair"]["publicKey"]
    assert plane.accept().call("ping") == "pong"
    assert board.config() == before | {"controlEncryptPublicKey": plane.static.text}


def test_4411_on_an_established_link_keeps_the_pin(board):
    before = board.config_path.read_bytes()
    board.link.close(4411, "too late")
    board.plane.accept()
    assert board.config_path.read_bytes() == before


def test_a_first_pairing_stores_its_key_before_it_claims_it(board):
    board.start_without("encryptKeyPair", "controlEncryptPublicKey")
    link = board.plane.socket()
    claimed = link.receive()["pub"]
    assert board.config()["encryptKeyPair"]["publicKey"] == claimed
    link.drop()
    link = board.plane.socket()
    link.send_wire(b"binary frames are ignored while registering")
    assert link.register() == claimed
    assert board.plane.accept().call("ping") == "pong"


def test_a_pin_without_a_key_pair_is_refused(board):
    board.start_without("encryptKeyPair")
    assert board.plane.socket().closed()[0] == 4410
    assert "encryptKeyPair" not in board.config()


HANDSHAKE_FAULTS = {
    "plaintext ack": lambda link: link.send_plain({"t": "ok"}),
    "ack under another key": lambda link: link.send_wire(Sealer(bytes(32)).seal(b'{"t":"ok"}')),
    "command before the ack": lambda link: link.post(PING),
    "empty frame": lambda link: link.send_wire(b""),
    "unasked register-ok": lambda link: link.send_plain(
        {"t": "register-ok", "controlEncryptPublicKey": KeyPair.generate().text}
    ),
}
STREAM_FAULTS = {
    "plaintext": lambda link: link.send_plain({"jws": crypto.sign(link.plane.signing_key, link.claims(PING))}),
    "flipped bit": lambda link: link.send_wire(bytes([(sealed := link.sealer.seal(b"{}"))[0] ^ 1]) + sealed[1:]),
    "repeated frame": lambda link: link.send_wire(link.sent[-1]),
    "skipped frame": lambda link: (link.sealer.seal(b"{}"), link.post(PING)),
    "short frame": lambda link: link.send_wire(b"short"),
}


@pytest.mark.parametrize("fault", HANDSHAKE_FAULTS | STREAM_FAULTS)
def test_a_broken_link_is_closed_4410_and_redialed(board, fault):
    before, link = board.config_path.read_bytes(), board.link
    if fault in HANDSHAKE_FAULTS:
        link = board.redialed()
        link.read_claim()
    (HANDSHAKE_FAULTS | STREAM_FAULTS)[fault](link)
    assert link.closed()[0] == 4410
    assert board.plane.accept().call("ping") == "pong"
    assert board.config_path.read_bytes() == before


def padded_ping(link, wire_bytes):
    claims = link.claims(PING)
    envelope = json.dumps({"jws": crypto.sign(link.plane.signing_key, claims)}).encode()
    link.send(envelope.ljust(wire_bytes - crypto.SEAL_BYTES))
    return claims["jti"]


def test_the_cap_is_one_mebibyte_of_wire(board):
    link = board.link
    assert link.expect("result", ref=padded_ping(link, MAX_FRAME))["data"] == "pong"
    link.send_wire("x" * (MAX_FRAME + 1))
    assert link.call("ping") == "pong"
    # A dropped ciphertext leaves a hole in the stream, so the frame after it cannot open.
    padded_ping(link, MAX_FRAME + 1)
    link.post(PING)
    assert link.closed()[0] == 4410
    assert board.plane.accept().call("ping") == "pong"


def test_received_stream_tags_are_not_checked(board):
    link = board.link
    for tag in (1, 2, 3):  # PUSH, REKEY, FINAL
        claims = link.claims(PING)
        link.send_wire(link.sealer.seal(json.dumps({"jws": crypto.sign(link.plane.signing_key, claims)}).encode(), tag))
        assert link.expect("result", ref=claims["jti"])["ok"]
    assert link.call("ping") == "pong"


def assert_rejected(link, reason):
    assert link.pending("error") == [{"type": "error", "code": "verify", "message": reason}]
    assert link.pending("result") == []


def test_bad_signatures(board):
    link, key = board.link, board.plane.signing_key
    head, payload, signature = crypto.sign(key, link.claims(PING)).split(".")
    other_payload = crypto.b64url(json.dumps(link.claims(PING)).encode())
    public_as_secret = crypto.jwk.JWK(kty="oct", k=crypto.b64url(key.export_public().encode()))
    for forged in [
        crypto.sign(crypto.signing_key(), link.claims(PING)),
        crypto.sign(crypto.signing_key(), link.claims({"type": "?"}, aud="checked later", seq=0)),
        crypto.sign(public_as_secret, link.claims(PING), {"alg": "HS256", "typ": "JWT"}),
        crypto.b64url(b'{"alg":"none"}') + f".{payload}.",
        f"{head}.{other_payload}.{signature}",
        f"{head}.{payload}.{signature[:-2]}",
        f"{head}.{payload}.{crypto.b64url(bytes(64))}",
        f"{head}.{payload}.{signature}.",
        f"{head}.{payload}",
        "",
    ]:
        link.send({"jws": forged})
        assert_rejected(link, "signature")


def test_bad_claims(board):
    link, now = board.link, int(time.time())
    for change in [
        {"iss": "someone-else"},
        {"iss": ...},
        {"aud": "node:another"},
        {"aud": board.plane.node_id},
        {"aud": ["node:another"]},
        {"aud": ...},
        {"exp": now},
        {"exp": ...},
        {"iat": now + 600, "exp": now + 630},
        {"exp": now - 1, "seq": 0, "jti": 7},
    ]:
        link.post(PING, **change)
        assert_rejected(link, "claims")


def test_malformed_envelopes_and_commands(board):
    link, pane = board.link, {"subshellId": "ab"}
    for frame in [{}, {"jws": 7}, {"jws": None}, [], b"not JSON", b"[" * 100_000]:
        link.send(frame)
        assert_rejected(link, "malformed")
    for change in [{"jti": 7}, {"jti": ...}, {"seq": "9"}, {"seq": ...}]:
        link.post(PING, **change)
        assert_rejected(link, "malformed")
    for cmd in [
        None,
        "ping",
        {},
        {"type": 7},
        {"type": "input"} | pane,
        {"type": "input", "data": 7} | pane,
        {"type": "resize", "cols": 0, "rows": 24} | pane,
        {"type": "resize", "cols": 80.5, "rows": 24} | pane,
        {"type": "capture", "lines": None} | pane,
        {"type": "capture", "lines": 0} | pane,
        {"type": "log_read", "fromByte": -1, "maxBytes": 1} | pane,
        {"type": "log_read", "fromByte": 0, "maxBytes": 0} | pane,
        {"type": "prompt_deliver", "text": "", "settleTimeoutMs": 0, "pollMs": 1} | pane,
        {"type": "write_file", "path": "/x", "chunk_b64": "AA", "chunk": 0, "eof": True},
        {"type": "write_file", "path": "/x", "chunk_b64": "-_-_", "chunk": 0, "eof": True},
        {"type": "remove_paths", "paths": [7]},
        {"type": "service", "verb": "reboot"},
        {"type": "set_server_url", "url": ""},
        {"type": "set_log_level", "debug": "true"},
        {"type": "set_maintenance", "on": True},
        {"type": "detect", "specs": []},
        {"type": "detect", "specs": [{"id": "a", "binaryName": "a"}], "envNames": []},
        {"type": "launch"} | pane,
        {"type": "update", "version": "", "url": "u", "sha256": "s"},
        {"type": "update", "version": "1.0.0", "url": "u"},
    ]:
        link.post(cmd)
        assert_rejected(link, "malformed")


def test_envelopes_that_other_planes_may_send(board):
    link, now = board.link, int(time.time())
    for change in [
        {"aud": ["node:another", f"node:{board.plane.node_id}"]},
        {"iat": now + 4},
        {"jti": 'any "string" will do: é😀' + "x" * 300},
        {"extra": {"members": [1.5, None]}, "cmd": {"extra": [{}], "type": "ping"}},
    ]:
        claims = link.claims(PING) | change
        link.send_signed(json.dumps(dict(reversed(claims.items())), indent=1).replace(":a", "\\u003aa").encode())
        assert link.expect("result", ref=claims["jti"])["data"] == "pong"
    link.seq += 1000
    assert link.call("ping") == "pong"


def test_an_unknown_command_is_unsupported(board):
    assert board.link.refusal("archive_create", paths=[]) == "unsupported"


def test_a_replay_gets_the_cached_result_and_does_not_run(board):
    link, victim = board.link, board.data_dir / "victim"
    victim.touch()
    claims = link.claims({"type": "remove_paths", "paths": [str(victim)]})
    link.send_signed(claims)
    first = link.expect("result")
    assert first["data"] == {"removed": 1}
    victim.touch()
    link.send_signed(claims)
    assert (link.expect("error")["message"], link.expect("result")) == ("replay", first)
    link = board.relink()
    link.send_signed(claims)
    assert (link.expect("error")["message"], link.expect("result")) == ("replay", first)
    assert victim.exists()


def test_a_jti_pushed_out_of_the_ring_still_never_runs_twice(board):
    link, victim = board.link, board.data_dir / "victim"
    claims = link.claims({"type": "remove_paths", "paths": [str(victim)]}, exp=int(time.time()) + 600)
    link.send_signed(claims)
    for _ in range(2100 // 100):
        for ref in [link.post(PING) for _ in range(100)]:
            assert link.expect("result", ref=ref)["ok"]
        time.sleep(0.05)  # A ring's worth within one second could not be told from replays.
    victim.touch()
    link = board.relink()
    link.send_signed(claims)
    assert link.expect("error")["message"] == "replay"
    assert link.call("ping") == "pong"
    assert victim.exists()


def test_a_seq_regression_ends_the_link_and_spends_the_jti(board):
    link = board.link
    link.call("ping")
    stale = link.claims(PING, seq=1)
    link.send_signed(stale)
    assert link.expect("error")["message"] == "seq"
    assert link.closed() == (1000, "seq regression")
    link = board.plane.accept()
    link.send_signed(stale)
    link.seq = 1
    assert_rejected(link, "replay")


def test_a_stopped_agent_says_shutdown(board):
    board.process.terminate()
    assert board.link.closed() == (1000, "shutdown")
    assert board.exit_status() == 0


def test_status_probe_links_once_and_leaves(board):
    board.stop()
    probe = board.spawn("status", "--probe")
    link = board.plane.socket()
    link.handshake()
    assert link.closed() == (1000, "status probe")
    assert probe.wait() == 0


def test_configure_installs_a_rotated_key(board):
    plane, before = board.plane, board.config()
    board.stop()
    plane.node_key = "subshell_" + "r" * 43
    assert plane.node_key not in board.cli("configure", "--key", plane.node_key)
    assert board.config() == before | {"nodeKey": plane.node_key}
    board.start()
    assert plane.accept().call("ping") == "pong"


def test_unenroll_forgets_the_keys(board):
    board.stop()
    board.cli("unenroll")
    assert not any(board.plane.node_key.encode() in path.read_bytes() for path in board.stored_files())
    assert "enroll" in board.cli("run", status=1)
