"""Viewers of a pane on the peer's node, which our plane serves through `tail_start`, `capture` and `input`."""

import pytest
from harness import eventually
from peer import shapes
from peer.crypto import b64
from peer.machine import Refusal
from peer.planes import serving

SCRIPT = r"stty raw -echo; printf 'top\r\nsecond\033[4;3H'; exec cat"


@pytest.fixture
def plane():
    with serving() as plane:
        yield plane


@pytest.fixture
def node(plane):
    node = plane.enroll()
    plane.connect(node)
    return node


@pytest.fixture
def pane(plane, node):
    """The id of a pane that has drawn its screen, and echoes."""
    plane.cli("program", "set", "echo", "--", "sh", "-c", SCRIPT)
    pane = plane.post(node, "/panes", {"program": "echo"})["id"]
    eventually(lambda: node.machine.panes[pane].log.endswith(b"H"))
    return pane


def test_the_four_steps(plane, node, pane):
    viewer = plane.attach(pane, 100, 30)
    viewer.until("presence")
    steps = [command["type"] for command in node.commands if command["type"] in ("tail_start", "resize", "capture")]
    assert steps == ["tail_start", "resize", "capture"]
    assert [notice["type"] for notice in viewer.notices] == ["state", "grid", "replay", "presence"]
    assert viewer.grid == (100, 30)
    assert (viewer.lines(), viewer.screen.cursor.x, viewer.screen.cursor.y) == (["top", "second"], 2, 3)

    for half in ("é😀".encode()[:3], "é😀".encode()[3:] + b"!"):
        viewer.type(half)
    assert viewer.until_output(b"!") == "é😀!".encode()
    viewer.close()
    assert node.wait_for("tail_stop")["subId"] == node.received("tail_start")[0]["subId"]


def test_a_viewer_cannot_tell_the_kinds_of_node_apart(plane, node, pane):
    def seen_on(name):
        viewer = plane.attach(plane.api("POST", f"/api/nodes/{name}/panes", {"program": "echo"})[1]["id"], 90, 20)
        viewer.until("presence")
        viewer.until_screen(["top", "second"])
        viewer.type("é!".encode())
        viewer.until_screen(["top", "second", "", "  é!"])
        viewer.resize(60, 10)
        viewer.until("grid")
        return viewer.notices, viewer.screen.cursor.x, viewer.screen.cursor.y

    plane.server.add("fast")
    plain = plane.server.agent()
    plain.cli("enroll", "--server", plane.url, "--key", plane.setup_key(), "--name", "plain")
    plain.start()
    assert [plane.server.wait_for(name)["profile"] for name in ("fast", "plain")] == ["limpet/1", "plain"]
    assert seen_on("fast") == seen_on("plain") == seen_on(node.name)


def test_output_during_the_replay_is_shown_once(plane, node, pane):
    def capture_late(command):
        del node.handlers["capture"]
        node.machine.panes[pane].type("during")
        eventually(lambda: node.machine.panes[pane].log.endswith(b"during"))
        return node.machine.do_capture(command)

    node.handlers["capture"] = capture_late
    viewer = plane.attach(pane)
    viewer.until("presence")
    viewer.type(b" after")
    viewer.until_output(b"after")
    assert viewer.lines()[3] == "  during after"


def test_viewers_share_the_smallest_grid_and_see_each_other(plane, node, pane):
    wide = plane.attach(pane, 120, 20)
    wide.until("presence")
    tall = plane.attach(pane, 70, 50)
    for viewer in (wide, tall):
        viewer.until("presence", viewers=lambda present: len(present) == 2)
        assert viewer.grid == (70, 20)
    wide.type(b"shared")
    assert tall.until_output(b"shared") == b"shared"

    tall.resize(70, 50, visible=False)
    wide.until("grid", cols=120, rows=20)
    tall.resize(70, 50, visible=False, pinned=True)
    wide.until("grid", cols=70, rows=50)
    tall.resize(10, 4)
    wide.until("grid", cols=120, rows=20)
    tall.close()
    wide.until("presence", viewers=lambda present: len(present) == 1)
    assert len(node.received("tail_start")) == 1


@pytest.mark.parametrize(("answer", "grid"), [({"cols": 64, "rows": 16}, (64, 16)), (None, None)])
def test_only_a_confirmed_size_is_announced(plane, node, pane, answer, grid):
    node.handlers["pane_size"] = lambda _: answer
    viewer = plane.attach(pane, 100, 30)
    viewer.until("presence")
    assert viewer.grid == grid


def test_a_refusal_after_subscribing_ends_the_subscription(plane, node, pane):
    def refuse(_):
        raise Refusal("no server running")

    node.handlers["capture"] = refuse
    assert "no server running" in plane.attach(pane).until("error")["message"]
    node.wait_for("tail_stop")
    assert node.machine.tails == {}


def scripted_tail(plane, node, pane, text):
    """A viewer, and a function that sends any span of `text`, which the pane's log has gained, as an event."""
    node.handlers["tail_start"] = lambda _: shapes.NO_DATA
    viewer = plane.attach(pane)
    viewer.until("presence")
    log, sub_id = node.machine.panes[pane].log, node.wait_for("tail_start")["subId"]
    base = len(log)
    log += text

    def send(start, end):
        span = {"fromByte": base + start, "toByte": base + end, "data_b64": b64(text[start:end])}
        node.emit({"type": "output", "subshellId": pane, "subId": sub_id} | span)

    return viewer, send


def test_overlaps_are_trimmed_and_gaps_filled(plane, node, pane):
    viewer, send = scripted_tail(plane, node, pane, b"0123456789")
    for span in [(0, 3), (1, 5), (0, 2), (8, 10)]:
        send(*span)
    assert viewer.until_output(b"9") == b"0123456789"


def test_a_burst_just_before_the_exit_arrives_whole(plane, node, pane):
    text = b"".join(b"%03d " % number for number in range(200))
    viewer, send = scripted_tail(plane, node, pane, text)
    for start in range(0, len(text), 4):
        send(start, start + 4)
    node.emit({"type": "exit", "subshellId": pane, "exitCode": 3, "at": ""})
    assert viewer.until("exit")["exitCode"] == 3
    assert viewer.output == text


def test_a_viewer_rides_out_a_lost_link(plane, node, pane):
    viewer = plane.attach(pane)
    viewer.until("presence")
    plane.disconnect(node)
    viewer.until("state", state="unreachable")
    node.machine.panes[pane].type("meanwhile")
    eventually(lambda: node.machine.panes[pane].log.endswith(b"meanwhile"))
    plane.connect(node)
    viewer.until("state", state="running")
    viewer.until("presence")
    viewer.type(b"!")
    viewer.until_output(b"!")
    assert viewer.lines() == ["top", "second", "", "  meanwhile!"]


def test_killing_a_pane(plane, node, pane):
    viewer = plane.attach(pane)
    viewer.until("presence")
    plane.cli("kill", pane)
    viewer.until("exit")
    assert node.machine.panes == {}
