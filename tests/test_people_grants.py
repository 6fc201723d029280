"""Grants and shares: what they open, how they end, and the record of it all."""

import json
import re
import socket
import subprocess
import threading
import time
from contextlib import suppress

import pyte
import pytest
from harness import LIMPET, PATIENCE, Owner, Plane, eventually, run
from people import Person, add_user, bearer, new_pane, signed_in, token_of


class Echo:
    """A service on the board that takes one connection."""

    def __enter__(self):
        self.listener, self.closed = socket.create_server(("127.0.0.1", 0)), threading.Event()
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self.serve, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.listener.close()

    def serve(self):
        with suppress(OSError), self.listener.accept()[0] as client:
            while received := client.recv(4096):
                client.sendall(received)
        self.closed.set()


def member(plane, *grant):
    """Ann with an API token, and the id of her grant."""
    add_user(plane, "ann")
    token = plane.json("token", "create", "laptop", "--user", "ann")
    return token, plane.json("user", "grant", "ann", *grant)["id"]


def test_the_strongest_grant_counts(plane):
    plane.add("north", "--tag", "Gates")
    plane.add("south")
    ann = signed_in(plane, "ann")

    def access():
        return {node["name"]: node["access"] for node in ann.ok("GET", "/api/nodes")}

    with ann.socket("/api/events") as events:
        plane.cli("user", "grant", "ANN", "--tag", " GATES", "--access", "Edit")
        assert json.loads(events.recv(PATIENCE)) == {"type": "resync"}
    plane.cli("user", "grant", "ann", "--node", "north")
    assert access() == {"north": "edit"}
    plane.cli("user", "grant", "ann", "--tag", "gates", "--access", "view")
    plane.cli("node", "rename", "north", "east")
    plane.kill()
    plane.start()
    assert access() == {"east": "view"}
    assert [grant["label"] for grant in plane.json("user", "grants", "ann")] == ["east", "gates"]

    assert "no user" in plane.cli("user", "grant", "bob", "--node", "east", status=1).stderr
    assert "1 s" in plane.cli("user", "grant", "ann", "--node", "east", "--ttl", "0", status=1).stderr
    assert plane.local("POST", "/api/grants", {"user": "ann", "node": "east", "access": "admin"})[0] == 400
    assert plane.local("DELETE", "/api/nodes/east")[0] < 300
    assert [grant["label"] for grant in plane.json("user", "grants")] == ["gates"]


def test_a_grant_to_watch_a_pane_opens_nothing_else(plane, agent):
    pane, other, ann = new_pane(plane), new_pane(plane), signed_in(plane, "ann")
    plane.cli("user", "grant", "ann", "--pane", pane[:8])
    assert [listed["id"] for listed in ann.ok("GET", "/api/panes")] == [pane]
    assert ann.ok("GET", "/api/nodes") == []
    assert ann.call("GET", f"/api/panes/{other}/attach").status == 404

    admin, watcher = bearer(plane, plane.token).watch(pane), ann.watch(pane)
    watcher.socket.send(b"echo intruder\n")
    assert watcher.socket.ping().wait(PATIENCE)
    admin.echo("owner")
    watcher.sees("owner-42")
    assert b"intruder" not in admin.output


ENDINGS = {
    "revoked": lambda plane, token, grant: plane.cli("user", "revoke", grant),
    "expired": lambda plane, *_: plane.cli("user", "grant", "ann", "--tag", "gates", "--access", "edit", "--ttl", "1"),
    "weakened": lambda plane, *_: plane.cli("user", "grant", "ann", "--tag", "gates", "--access", "view"),
    "untagged": lambda plane, *_: plane.local("PATCH", "/api/nodes/board", {"tags": []}),
    "token revoked": lambda plane, token, grant: plane.cli("token", "revoke", token["id"]),
    "user disabled": lambda plane, *_: plane.cli("user", "disable", "ann"),
    "user deleted": lambda plane, *_: plane.cli("user", "delete", "ann"),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_terminals_commands_tunnels_and_shares_are_cut_at_once(plane, tmp_path, ending):
    plane.add("board", "--tag", "gates")
    token, grant = member(plane, "--tag", "gates", "--access", "edit")
    ann, pane = bearer(plane, token["token"]), new_pane(plane)
    terminal, bystander = ann.watch(pane), bearer(plane, plane.token).watch(pane)
    terminal.echo("before")
    guest = Person(plane.url)
    guest.enter("share", token=token_of(ann.ok("POST", "/api/shares", {"pane": pane})["url"]))
    shared = guest.watch(pane)

    with Owner(tmp_path / "laptop", {"LIMPET_CONFIG_DIR": str(tmp_path / "config")}) as laptop, Echo() as echo:
        run([LIMPET, "login", plane.url, "--fingerprint", plane.fingerprint, "--token", token["token"]], laptop.env)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        verbs = [["exec", "board", "--", "cat"], ["stdio", "board", f"127.0.0.1:{echo.port}"]]
        streams = [laptop.popen([LIMPET, *words], **pipes) for words in verbs]
        for stream in streams:
            stream.stdin.write(b"ping\n")
            assert stream.stdout.readline() == b"ping\n"

        ENDINGS[ending](plane, token, grant)
        ended = time.monotonic()
        assert terminal.is_cut()
        assert [stream.wait(PATIENCE) != 0 for stream in streams] == [True, True]
        assert echo.closed.wait(PATIENCE)
        # Sooner than any ping or sweep could have done it.
        assert time.monotonic() - ended < 12
    if ending == "token revoked":
        shared.echo("guest")
    else:
        assert shared.is_cut()
    bystander.echo("after")


def test_signing_out_cuts_that_sessions_terminal(plane, agent):
    ann = signed_in(plane, "ann", "--admin")
    terminal = ann.watch(new_pane(plane))
    ann.ok("POST", "/api/auth/sign-out")
    assert terminal.is_cut()


def test_a_share_opens_a_new_shell_and_closes_it_when_revoked(plane, agent):
    link, guest = plane.cli("share", "board", "--ttl", "5m").stdout, Person(plane.url)
    assert link.startswith(f"{plane.url}/#/share/")
    entered = guest.enter("share", token=token_of(link) + "\r\n").json
    assert (entered["node"], entered["access"]) == ("board", "edit")
    terminal = guest.watch(entered["pane"])
    terminal.echo("guest")

    [share] = plane.json("share", "list")
    assert token_of(link) not in json.dumps([share, plane.json("audit")])
    assert plane.json("audit", "--action", "pane.attach")[0]["user"] == f"guest:{share['id']}"
    plane.cli("share", "revoke", share["id"])
    assert terminal.is_cut()
    assert guest.enter("share", token=token_of(link)).status == 404
    eventually(lambda: [pane["state"] for pane in plane.json("panes")] == ["exited"])


def test_a_share_of_a_running_pane_expires_and_leaves_it_running(plane, agent):
    pane, guest = new_pane(plane), Person(plane.url)
    admin = bearer(plane, plane.token).watch(pane)
    guest.enter("share", token=token_of(plane.cli("share", "--pane", pane, "--view", "--ttl", "8s").stdout))
    terminal = guest.watch(pane)
    assert terminal.notices[0] == {"type": "state", "state": "running", "canType": False}
    assert terminal.is_cut()
    admin.echo("still")
    assert plane.json("share", "list") == []
    assert plane.json("audit", "--action", "share")[0]["action"] == "share.expire"


def test_the_audit_log_says_who_did_what_to_which_node(plane, agent, tmp_path):
    plane.add("other")
    token, _ = member(plane, "--node", "board", "--access", "edit")
    ann = bearer(plane, token["token"])
    ann.watch(ann.ok("POST", "/api/nodes/board/panes", {})["id"]).socket.close()
    (tmp_path / "note").write_text("hello")
    plane.cli("cp", tmp_path / "note", f"board:{tmp_path}/copy")
    with Echo() as echo:
        plane.cli("stdio", "board", f"127.0.0.1:{echo.port}", input="x")
    plane.cli("exec", "board", "--", "true", "é" * 2000)
    plane.cli("exec", "other", "--", "true")
    plane.cli("node", "rename", "board", "gate")
    plane.kill()
    plane.start()

    entries = plane.json("audit", "--node", agent.config()["nodeId"])[::-1]
    done = [(entry["user"], entry["action"], entry["address"]) for entry in entries]
    assert done[1:7] == [
        ("local", "grant.create", None),
        ("ann", "pane.launch", "127.0.0.1"),
        ("ann", "pane.attach", "127.0.0.1"),
        ("local", "file.put", None),
        ("local", "tunnel", None),
        ("local", "exec", None),
    ]
    assert entries[6]["detail"].startswith('["true","é') and len(entries[6]["detail"].encode()) < 1030
    assert len(plane.json("audit", "--user", "Ann", "--action", "pane")) == 2
    assert re.search(r"ann +127.0.0.1 +pane.attach +board", plane.cli("audit").stdout)


def play(cast):
    header, *events = map(json.loads, cast.splitlines())
    assert header["version"] == 2
    assert [at for at, _, _ in events] == sorted(at for at, _, _ in events)
    screen = pyte.Screen(header["width"], header["height"])
    stream = pyte.Stream(screen)
    for _, kind, data in events:
        stream.feed(data) if kind == "o" else screen.resize(*map(int, data.split("x")[::-1]))
    return screen


def test_a_recording_plays_back_what_the_terminal_showed(plane, agent):
    admin = bearer(plane, plane.token)
    admin.watch(new_pane(plane)).echo("unrecorded")
    assert plane.json("recording", "list") == []

    plane.cli("recording", "on")
    terminal = admin.watch(new_pane(plane))
    terminal.socket.send(b"stty -echo; echo ready-$((1+1)); read secret; stty echo\n")
    terminal.sees("ready-2")
    terminal.socket.send(b"hunter2\n")
    terminal.socket.send(json.dumps({"type": "size", "cols": 100, "rows": 30}))
    terminal.until(lambda: {"type": "grid", "cols": 100, "rows": 30} in terminal.notices)
    terminal.echo("grüße")
    [recording] = plane.json("recording", "list")
    assert (recording["node"], recording["live"]) == ("board", True)
    assert "still" in plane.cli("recording", "delete", recording["id"], status=1).stderr

    plane.kill()
    plane.start()
    cast = plane.cli("recording", "get", recording["id"]).stdout
    screen = play(cast)
    assert screen.columns == 100 and any("grüße-42" in line for line in screen.display) and "hunter2" not in cast
    plane.cli("recording", "delete", recording["id"])
    assert list((plane.data_dir / "recordings").iterdir()) == []


def test_recordings_stay_within_their_space(tmp_path):
    with Plane(tmp_path / "plane", "--recording-space", "1") as plane:
        plane.add("board")
        plane.cli("recording", "on")
        pane, first = new_pane(plane), None
        # A recording stops at the first chunk that does not fit, so how many fill the space varies.
        for turn in range(100):
            terminal = bearer(plane, plane.token).watch(pane)
            terminal.socket.send(b"seq 12000\n")
            terminal.echo(f"turn{turn}")
            terminal.socket.close()
            # A recording lasts while anyone watches, so the next viewer must not overlap this one.
            eventually(lambda: plane.json("panes")[0]["viewers"] == 0)
            recordings = plane.json("recording", "list")
            first = first or recordings[0]["id"]
            if recordings[-1]["id"] != first:
                break
        assert recordings[0]["truncated"] and first not in [recording["id"] for recording in recordings]
        assert 800_000 < sum(path.stat().st_size for path in (plane.data_dir / "recordings").iterdir()) <= 1 << 20
        assert any(
            line.strip().isdigit() for line in play(plane.cli("recording", "get", recordings[0]["id"]).stdout).display
        )
