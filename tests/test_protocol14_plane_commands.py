"""What our plane asks of the peer's node, and what it makes of the answers."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from harness import eventually
from peer import frames, shapes
from peer.crypto import b64, unb64
from peer.machine import Refusal, stamp
from peer.planes import serving

PANE = {"subshellId": "ab"}
RUNTIME = {
    "startedAt": "2026-09-15T09:00:00.000Z",
    "configPath": "/c",
    "agentLogPath": "/l",
    "binaryPath": "/b",
    "supervised": True,
    "logPath": None,
    "logHint": "journalctl --user -u subshell",
    "tmuxPath": "/usr/bin/tmux",
    "logging": {"debug": True, "source": "setting"},
    "service": {
        "manager": "systemd",
        "installed": True,
        "state": "running",
        "definitionPath": "/u",
        "pid": 7,
        "enabled": True,
        "linger": None,
        "paneSafety": "keeps",
    },
}
# type: (fields, a sound answer)
EXCHANGES = {
    "launch": (frames.launch("echo é😀", "/", cols=80, rows=24, mcp={"path": "/m", "fileContent": "{}"}), None),
    "terminate": (PANE, None),
    "kill": (PANE, None),
    "prompt_deliver": (PANE | {"text": "hi", "settleTimeoutMs": 9, "pollMs": 1}, {"promptDelivered": True}),
    "input": (PANE | {"data": '\x1b\0"\\😀'}, None),
    "resize": (PANE | {"cols": 1, "rows": 2}, None),
    "capture": (PANE | {"lines": 3}, "\x1b[1mscreen\n"),
    "pane_size": (PANE, {"cols": 80, "rows": 24}),
    "pane_cursor": (PANE, {"x": 0, "y": 1}),
    "log_read": (PANE | {"fromByte": 0, "maxBytes": 2**53 - 1}, {"bytes_b64": "AA==", "next": 1, "size": 1}),
    "tail_start": (PANE | {"subId": "s", "fromByte": 0}, None),
    "tail_stop": ({"subId": "s"}, None),
    "stat_dir": ({"path": "/"}, {"path": "/", "isDirectory": True}),
    "path_exists": ({"path": "."}, {"exists": False}),
    "fs_ls": (
        {"path": ""},
        {"path": "/", "parent": None, "entries": [{"name": "a", "path": "/a", "kind": "dir"}], "truncated": False},
    ),
    "write_file": (
        {"path": "/a", "chunk_b64": "+/8=", "chunk": 0, "eof": True},
        {"path": "/a", "received": 1},
    ),
    "remove_paths": ({"paths": ["/a"]}, {"removed": 1}),
    "set_allowed_dirs": ({"dirs": ["/a"]}, {"dirs": ["/a"]}),
    "service": ({"verb": "start", "force": True}, "started"),
    "agent_log_read": ({"fromByte": 0, "maxBytes": 1}, {"text": "x", "nextByte": 1, "size": 1, "truncated": False}),
    "set_server_url": ({"url": "https://plane.example"}, "https://plane.example"),
    "set_log_level": ({"debug": True}, True),
    "set_maintenance": ({"on": False, "changedAt": "2026-09-15T09:00:00.000Z"}, None),
    "update": ({"version": "1.0.0", "url": "u", "sha256": "s", "manifest": "e30=", "manifestSig": "s"}, None),
    "probe": ({"subshellIds": ["ab"]}, [{"subshellId": "ab", "alive": True, "exitCode": None, "title": "t"}]),
    "detect": ({"specs": [], "envNames": ["A"]}, {"results": [], "env": {"A": "b"}}),
    "inventory": ({}, None),
    "ping": ({}, "pong"),
}


@pytest.fixture
def plane():
    with serving() as plane:
        yield plane


@pytest.fixture
def node(plane):
    node = plane.enroll()
    plane.connect(node)
    return node


def test_every_command_arrives_whole_and_its_answer_is_parsed(plane, node):
    assert EXCHANGES.keys() == shapes.COMMANDS.keys()
    for kind, (fields, answer) in EXCHANGES.items():
        before = len(node.received(kind))
        node.handlers[kind] = lambda _, answer=answer: shapes.NO_DATA if answer is None else answer
        assert plane.command(node, type=kind, **fields) == answer
        assert node.wait_for(kind, before + 1).items() >= fields.items()
        for wrong in [7, {"path": 7}, [7]] if answer else []:
            node.handlers[kind] = lambda _, wrong=wrong: wrong
            assert plane.error(node, "/command", {"type": kind} | fields) == (502, "NODE_ANSWER_MALFORMED"), kind


def test_a_command_too_big_for_a_frame_is_not_sent(plane, node):
    node.handlers["write_file"] = lambda command: {"path": "/a", "received": len(unb64(command["chunk_b64"]))}
    chunk = {"path": "/a", "chunk_b64": b64(bytes(524_288)), "chunk": 0, "eof": True}
    assert plane.command(node, type="write_file", **chunk)["received"] == 524_288
    status, _ = plane.error(node, "/command", {"type": "input", "data": "x" * 800_000} | PANE)
    assert status in (409, 413)
    assert plane.command(node, type="ping") == "pong"


def test_concurrent_calls_leave_in_seq_order_and_find_their_own_results(plane, node):
    node.handlers["set_server_url"] = lambda _: node.SILENCE
    with ThreadPoolExecutor(16) as pool:
        answers = pool.map(lambda number: plane.command(node, type="set_server_url", url=str(number)), range(16))
        node.wait_for("set_server_url", 16)
        for command in reversed(node.received("set_server_url")):
            node.emit({"type": "result", "ref": command["ref"], "ok": True, "data": command["url"]})
        assert list(answers) == [str(number) for number in range(16)]


def test_a_result_counts_only_on_the_connection_that_was_asked(plane, node):
    other = plane.enroll()
    plane.connect(other)
    node.handlers["ping"] = lambda _: node.SILENCE
    with ThreadPoolExecutor() as pool:
        call = pool.submit(plane.error, node, "/command", {"type": "ping"})
        result = {"type": "result", "ref": node.wait_for("ping")["ref"], "ok": True, "data": "pong"}
        other.emit(result)
        plane.command(other, type="ping")
        node.connect().send(result)
        assert call.result() == (409, "NODE_OFFLINE")


def test_the_operators_verbs_reach_the_node(plane, node):
    line = {"timestamp": "2026-09-15T09:00:00.000Z", "level": "warn", "message": "a line\x1b[2J"}
    node.machine.agent_log = json.dumps(line) + "\n"
    shown = plane.cli("node", "logs", node.name)
    assert "a line" in shown and "\x1b" not in shown
    plane.cli("node", "debug", node.name, "on")
    assert node.wait_for("set_log_level")["debug"] is True
    plane.cli("node", "urls", node.name, "https://plane.example/moved")
    assert node.wait_for("set_server_url")["url"] == "https://plane.example/moved"
    assert "not supervised" in plane.cli("node", "service", node.name, "restart", "--force", status=1)
    shapes.check(node.wait_for("service"), {"verb": "restart", "force": True})
    assert plane.cli("node", "command", node.name, '{"type": "ping"}').strip() == "pong"
    assert "join string" in plane.cli("exec", node.name, "--", "true", status=1)


def test_the_runtime_report_is_shown_or_dropped(plane, node):
    def shown(runtime):
        plane.connect(node, runtime=runtime, maintenance={"on": "misshapen"})
        return json.loads(plane.cli("node", "show", node.name, "--json"))["runtime"]

    assert shown(RUNTIME) == RUNTIME
    assert shown(RUNTIME | {"supervised": "yes"}) is None
    assert shown(RUNTIME | {"logging": 7}) == RUNTIME | {"logging": {"debug": False, "source": "default"}}
    assert shown(RUNTIME | {"service": RUNTIME["service"] | {"paneSafety": "perhaps"}}) is None


def test_allowed_dirs_follow_the_node(plane, node, tmp_path):
    plane.cli("node", "allowed-dirs", node.name, str(tmp_path))
    assert node.machine.allowed_dirs == [str(tmp_path)]
    status, body = plane.api("POST", f"/api/nodes/{node.id}/panes", {"cwd": "/usr"})
    assert (status, body["message"]) == (409, "directory is outside this node's allowed directories: /usr")
    assert plane.panes() == []
    plane.disconnect(node)
    plane.cli("node", "allowed-dirs", node.name, "/usr")
    plane.connect(node)
    assert node.machine.allowed_dirs == ["/usr"]


def test_maintenance_from_either_side(plane, node):
    plane.cli("node", "maintenance", node.name, "on")
    shapes.check(node.machine.maintenance, {"on": True, "changedAt": shapes.TIME})
    assert plane.error(node, "/panes", {}) == (409, "NODE_IN_MAINTENANCE")
    just_after = datetime.fromisoformat(node.machine.maintenance["changedAt"]) + timedelta(milliseconds=1)
    node.machine.maintenance = {"on": False, "changedAt": stamp(just_after)}
    node.emit({"type": "maintenance"} | node.machine.maintenance)
    eventually(lambda: not plane.show(node)["maintenance"])
    plane.post(node, "/panes", {})


def test_maintenance_is_reconciled_by_instant(plane, node):
    def reconnect(reported):
        """Whether the plane ends up in maintenance, and what it told the node."""
        before = len(node.received("set_maintenance"))
        plane.connect(node, maintenance=reported)
        plane.command(node, type="ping")
        told = [{"on": sent["on"], "changedAt": sent["changedAt"]} for sent in node.received("set_maintenance")]
        return plane.show(node)["maintenance"], told[before:]

    first = {"on": True, "changedAt": "2026-09-15T09:00:00.000Z"}
    assert reconnect(...) == (False, [])
    assert reconnect(first) == (True, [])
    assert reconnect(first | {"changedAt": "2026-09-15T09:00:00Z"}) == (True, [])
    assert reconnect({"on": False, "changedAt": "2000-01-01T00:00:00.000Z"}) == (True, [first])
    assert reconnect({"on": False, "changedAt": "unreadable"}) == (True, [first])
    assert reconnect(...) == (True, [first])
    assert reconnect({"on": False, "changedAt": "2999-01-01T00:00:00.000Z"}) == (False, [])
    assert datetime.fromisoformat(reconnect(...)[1][0]["changedAt"]) <= datetime.now(UTC)


def test_a_program_launches_only_where_it_was_detected(plane, node):
    plane.cli("program", "set", "absent", "--", "no-such-program")
    plane.cli("program", "set", "off", "--disabled", "--", "cat")
    plane.cli("program", "set", "nap", "--env", "A=b", "--", "sleep", "600")
    node.emit({"type": "inventory", "harnesses": [{"harnessId": "absent", "installed": True}], "ts": ""})
    assert plane.error(node, "/panes", {"program": "absent"}) == (409, "PROGRAM_NOT_INSTALLED")
    assert plane.error(node, "/panes", {"program": "off"})[0] == 404
    assert node.received("launch") == []

    # The detection is still fresh, and an empty inventory does not undo it.
    detections = len(node.received("detect"))
    plane.command(node, type="inventory")
    pane = plane.post(node, "/panes", {"program": "nap"})
    launch = node.wait_for("launch")
    assert len(node.received("detect")) == detections
    assert (launch["argv"], launch["resolve"]["binaryName"]) == (["@@HARNESS_BINARY@@", "600"], "sleep")
    assert (launch["subshellId"], launch["socket"]) == (pane["id"], frames.derived_socket(pane["id"]))
    assert (launch["subshellEnv"] | launch["preset"]["env"])["A"] == "b"


def test_a_binary_that_has_gone_is_looked_for_again(plane, node):
    def missing(command):
        raise Refusal(f"harness binary missing: {command['harnessId']}")

    plane.cli("program", "set", "nap", "--", "sleep", "600")
    node.handlers["launch"] = missing
    assert plane.error(node, "/panes", {"program": "nap"})[0] == 409
    node.handlers["detect"] = lambda _: {"results": [{"harnessId": "nap", "installed": False}], "env": {}}
    assert plane.error(node, "/panes", {"program": "nap"}) == (409, "PROGRAM_NOT_INSTALLED")
    assert plane.panes() == []


def test_offline_panes_are_unreachable_until_the_report_heals_them(plane, node):
    plane.cli("program", "set", "nap", "--", "sleep", "600")
    survivor, ended, lost = (plane.post(node, "/panes", {"program": "nap"})["id"] for _ in range(3))

    def states():
        return {pane["id"]: (pane["state"], pane["exitCode"]) for pane in plane.panes()}

    plane.disconnect(node)
    assert plane.error(node, "/panes", {}) == (409, "NODE_OFFLINE")
    node.machine.panes[ended].kill()
    node.machine.panes.pop(lost).kill()
    eventually(lambda: not node.machine.panes[ended].alive)
    plane.restart()
    assert states() == dict.fromkeys([survivor, ended, lost], ("unreachable", None))
    plane.connect(node)
    assert states() == {survivor: ("running", None), ended: ("exited", 137), lost: ("crashed", None)}


def test_a_node_cannot_speak_for_anothers_pane(plane, node):
    pane, other = plane.post(node, "/panes", {})["id"], plane.enroll()
    plane.connect(other)
    other.emit({"type": "exit", "subshellId": pane, "exitCode": 1, "at": ""})
    for alive in (False, True):
        other.emit({"type": "subshells_report", "subshells": [{"subshellId": pane, "alive": alive, "exitCode": None}]})
    plane.command(other, type="ping")
    assert [(row["nodeId"], row["state"]) for row in plane.panes()] == [(node.id, "running")]


def test_the_sweep_finds_a_silent_death_and_skips_offline_nodes(plane, node):
    away = plane.enroll()
    plane.connect(away)
    unseen, dead = plane.post(away, "/panes", {})["id"], plane.post(node, "/panes", {})["id"]
    plane.disconnect(away)
    node.machine.panes.pop(dead).kill()
    assert node.wait_for("probe", timeout=90)["subshellIds"] == [dead]
    eventually(
        lambda: {pane["id"]: pane["state"] for pane in plane.panes()} == {unseen: "unreachable", dead: "crashed"}
    )
