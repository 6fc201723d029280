"""Networks as boards really meet them: silent, absent, slow, metered or behind a proxy."""

import base64
import os
import select
import shutil
import signal
import socket
import socketserver
import threading
import time
from contextlib import suppress

import pytest
from board import HOST
from board.release import THIS_MACHINE, Publisher, agent_as
from field import (
    assert_answers,
    assert_usable,
    is_connected,
    next_link,
    open_shell,
    open_site,
    set_heartbeat,
    static_agent,
    status_kib,
)
from harness import PATIENCE, eventually


@pytest.fixture
def site(tmp_path):
    with open_site(tmp_path) as site:
        yield site


def test_both_ends_notice_vanishing_packets_and_the_shell_is_still_there(site):
    plane = site.plane
    agent = plane.add(program=site.program())
    set_heartbeat(plane, 2)
    terminal = open_shell(plane)
    terminal.type("kept=$((6 * 7)); echo set $kept\n")
    terminal.expect("set 42")

    site.filter("drop")
    # Three heartbeats are 6 s. TCP alone would take a quarter of an hour, and the default heartbeat 87 s.
    eventually(lambda: plane.node("board")["status"] == "offline" and not is_connected(agent), 25)
    assert "three heartbeats" in agent.log() and "three heartbeats" in plane.log()

    site.filter()
    plane.wait_for("board")
    eventually(lambda: plane.json("panes")[0]["state"] == "running")
    eventually(lambda: terminal.type("echo still $kept\n") or time.sleep(0.3) or "still 42" in terminal.text())


def test_a_new_link_replaces_a_half_open_one_at_once(site):
    plane = site.plane
    agent = plane.add(program=site.program())
    set_heartbeat(plane, 3600)
    before = plane.node("board")
    old_port = site.sh(f"ss -Htn dport = :{plane.port}").split()[3].rpartition(":")[2]
    site.filter(f"tcp sport {old_port} drop", f"tcp dport {old_port} drop")
    agent.kill()
    assert plane.node("board")["status"] == "online"

    agent.start()
    after = next_link(plane, before)
    assert after["id"] == before["id"] and not after["clone"]
    assert_usable(plane)
    assert "replaced by a newer connection" in plane.log()


def test_every_dial_resolves_afresh_and_tries_each_address(tmp_path):
    hosts, resolver = tmp_path / "hosts", tmp_path / "resolv.conf"
    hosts.write_text(f"{HOST} plane.test\n")
    resolver.write_text("nameserver 127.0.0.1\noptions timeout:1 attempts:1\n")
    mounts = f"mount --bind {hosts} /etc/hosts && mount --bind {resolver} /etc/resolv.conf"
    with open_site(tmp_path, host="plane.test") as site:
        plane = site.plane
        agent = plane.add(program=site.program(static_agent(), before=mounts))
        before = plane.node("board")

        hosts.write_text("")
        agent.process.send_signal(signal.SIGHUP)
        eventually(lambda: "lookup" in agent.log())
        hosts.write_text("10.77.9.9 plane.test\n")
        eventually(lambda: "unreachable" in agent.log())

        # Nothing listens on loopback's own address, which sorts first.
        site.filter(f"ip daddr 127.0.0.1 tcp dport {plane.port} counter")
        hosts.write_text(f"127.0.0.1 plane.test\n{HOST} plane.test\n")
        next_link(plane, before)
        assert site.counted()[0] > 0
        assert_usable(plane)


def test_a_fleet_returns_out_of_step_while_the_plane_answers(plane):
    join, agents = plane.join("--uses", "20"), [plane.agent(f"board-{number}") for number in range(20)]
    for agent in agents:
        agent.cli("enroll", join, "--name", agent.name)
        agent.start()
    eventually(lambda: len(plane.json("nodes", "--status", "online")) == 20)

    plane.kill()
    dials = []
    with socket.create_server(("127.0.0.1", plane.port)) as stand_in:
        stand_in.settimeout(PATIENCE)
        while len(dials) < 40:
            stand_in.accept()[0].close()
            dials.append(time.monotonic())
    # Boards in step would come in two or three waves.
    assert len({round(moment * 10) for moment in dials}) >= 6

    plane.start()

    def all_back():
        status, nodes = plane.request("GET", "/api/nodes?status=online")
        assert status == 200 and plane.request("GET", "/", token=None)[0] == 200
        return len(nodes) == 20

    eventually(all_back, 90)


def test_yes_over_a_slow_link_stays_small_and_stops_at_ctrl_c(site):
    plane, kbit = site.plane, 1000
    agent = plane.add(program=site.program(static_agent()))
    flooded, other = open_shell(plane), open_shell(plane)
    site.throttle(kbit)

    def read_until(done):
        """Raw, since modelling the screen would make this the slow reader."""
        received, deadline = b"", time.monotonic() + PATIENCE
        while not done(received):
            assert select.select([flooded.master], [], [], max(0, deadline - time.monotonic()))[0]
            received += os.read(flooded.master, 65536)
        return len(received)

    flooded.type("yes\n")
    read_until(lambda received: len(received) > 200_000)
    memory = [status_kib(process, "RssAnon") for process in (agent.process, plane.process)]
    other.type("echo live $((6 * 7))\n")
    read_until(lambda received: len(received) > 500_000)
    assert "live 42" in other.text()
    assert status_kib(agent.process, "RssAnon") < memory[0] + 256
    assert status_kib(plane.process, "RssAnon") < memory[1] + 2048

    # Bytes stand in for time, so that a busy machine does not matter: this many cross the link in a second.
    flooded.type("\x03")
    assert read_until(lambda received: received.rstrip().endswith((b"$", b"#"))) < kbit * 1000 // 8
    assert_answers(flooded)


def test_an_idle_link_uses_under_a_megabyte_a_day(site):
    plane, beats, beats_a_day = site.plane, 10, 86_400 // 30
    agent = plane.add(program=site.program())
    assert plane.node("board")["heartbeat"] in (None, 30)
    set_heartbeat(plane, 1)
    time.sleep(1.5)

    def wait_for_a_beat():
        seen = plane.node("board")["lastSeen"]
        eventually(lambda: plane.node("board")["lastSeen"] != seen)
        time.sleep(0.3)
        return time.monotonic()

    # Ten beats hold one health report, as any ten of the day do.
    site.filter("counter")
    started, before = wait_for_a_beat(), site.counted()[1]
    time.sleep(beats - 0.8)
    elapsed, used = wait_for_a_beat() - started, site.counted()[1] - before
    a_day = used / round(elapsed) * beats_a_day
    print(f"{a_day:,.0f} bytes a day")
    assert 300_000 < a_day < 1_000_000
    assert agent.log().count("connected to") == 1


class Proxy(socketserver.ThreadingTCPServer):
    """Demands a password, and leads only to the plane, whatever address is asked for."""

    daemon_threads = True

    def __init__(self, plane_port, credentials):
        super().__init__(("127.0.0.1", 0), None)
        self.plane_port, self.requests = plane_port, []
        self.expected = b"Basic " + base64.b64encode(credentials.encode())
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, client, _):
        head = b""
        while b"\r\n\r\n" not in head and (more := client.recv(4096)):
            head += more
        if self.expected not in head:
            return client.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
        self.requests.append(head.split(b" HTTP/")[0].decode())
        client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.plane_port)) as plane:
            while chunk := (source := select.select([client, plane], [], [])[0][0]).recv(65536):
                (plane if source is client else client).sendall(chunk)


def test_the_only_way_out_is_a_proxy_with_a_password(tmp_path):
    with open_site(tmp_path, host="plane.test", expose=False) as site, Proxy(site.plane.port, "me:p@ss:w") as proxy:
        plane, port = site.plane, proxy.server_address[1]
        site.network.expose(port)
        publisher, installed = Publisher(tmp_path), shutil.copy(static_agent(), tmp_path)
        agent = plane.agent(program=site.program(installed), env={"LIMPET_AGENT_SUPERVISOR": "test"})
        join = plane.join()
        refusal = agent.cli("enroll", join, "--proxy", f"http://me:mistyped@{HOST}:{port}", status=1).stderr
        assert "407" in refusal and "password" in refusal and "mistyped" not in refusal

        agent.cli("enroll", join, "--name", "board", "--proxy", f"http://me:p%40ss%3Aw@{HOST}:{port}")
        agent.cli("update", "pin", publisher.public_file)
        agent.start()
        plane.wait_for("board")
        assert_usable(plane)
        plane.cli("release", "upload", publisher.release("7.0.1", {THIS_MACHINE: agent_as("7.0.1", THIS_MACHINE)}))
        plane.cli("update", "board")
        assert plane.wait_for("board")["agentVersion"] == "7.0.1"
        assert set(proxy.requests) == {f"CONNECT plane.test:{plane.port}"}
        agent.stop()
        assert "p%40ss" not in agent.cli("status").stdout + agent.log()
