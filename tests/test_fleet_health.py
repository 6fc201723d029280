"""Health in listings and in /metrics, and the webhook."""

import json
import os
import re
import time
from pathlib import Path

import pytest
from fleet import Relay, behind, member, serving
from harness import eventually


def reported(plane, name):
    return eventually(lambda: (node := plane.node(name))["health"] and node)


def test_health_is_the_boards_own_and_listings_filter_and_sort_by_it(plane):
    plane.add("a")
    late = plane.add("b")
    node, disk = reported(plane, "a"), os.statvfs("/tmp")
    health = node["health"]
    assert health["ramTotal"] == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") > health["ramFree"] > 0
    assert health["uptime"] == pytest.approx(float(Path("/proc/uptime").read_text().split()[0]), abs=120)
    assert health["tmpFree"] == pytest.approx(disk.f_bavail * disk.f_frsize, rel=0.5) and health["flashFree"] > 0
    assert abs(health["clockError"]) < 60 and health["load"] >= 0 and node["firmware"] and node["lastSeen"]

    reported(plane, "b")
    plane.cli("exec", "a", "--", "head", "-c", "300000", "/dev/zero")

    def names(*options):
        return [node["name"] for node in plane.json("nodes", *options)]

    assert names("--sort", "bytes") == ["b", "a"] and names("--where", "bytes>200K") == ["a"]
    assert names("--where", "ram>1M", "--where", "clock<1h") == ["a", "b"] and names("--where", "flash<1") == []
    late.stop()
    eventually(lambda: names("--status", "offline", "--where", "seen>1s") == ["b"])


def test_a_nodes_heartbeat_sets_how_soon_its_silence_is_noticed(plane):
    with Relay(plane.port) as relay:
        behind(relay, plane)
        first = reported(plane, "board")["health"]["at"]
        assert plane.json("node", "heartbeat", "board", "1s")["heartbeat"] == 1
        eventually(lambda: plane.node("board")["health"]["at"] > first)
        relay.hold_after(0)
        # The default would take 90 s.
        eventually(lambda: plane.node("board")["status"] == "offline", patience=45)


def test_metrics_need_a_token_and_show_only_its_nodes(plane, agent):
    odd = 'a "b" \\ c'
    plane.agent().cli("enroll", plane.join(), "--name", odd)
    health = reported(plane, "board")["health"]
    assert plane.request("GET", "/metrics", token=False)[0] == 401

    def scrape(token):
        status, page = plane.request("GET", "/metrics", token=token)
        lines = [line for line in page.decode().splitlines() if not line.startswith("#")]
        label = r'[a-z_]+="([^"\\]|\\["\\])*"'
        assert status == 200 and all(re.fullmatch(rf"\w+({{{label}(,{label})*}})? -?[\d.]+", line) for line in lines)
        return {series: float(value) for series, value in (line.rsplit(" ", 1) for line in lines)}

    samples = scrape(True)
    assert samples['limpet_node_up{node="board"}'] == 1 and samples[f"limpet_node_up{{node={json.dumps(odd)}}}"] == 0
    assert samples['limpet_node_memory_size_bytes{node="board"}'] == health["ramTotal"]
    assert samples['limpet_nodes{status="offline"}'] == 1 and samples["limpet_queued_commands"] == 0
    limited = scrape(member(plane, "prometheus", "board", "view")[0])
    assert limited['limpet_nodes{status="offline"}'] == 0 and limited['limpet_node_up{node="board"}'] == 1
    assert not any("\\" in series or "queued" in series for series in limited)


class Hook:
    def __init__(self):
        self.status, self.refused, self.posts = 200, 0, []

    def __call__(self, connection):
        with connection.makefile("rb") as request:
            head = b"".join(iter(request.readline, b"\r\n")).decode()
            body = json.loads(request.read(int(re.search(r"content-length: (\d+)", head, re.IGNORECASE)[1])))
        assert head.startswith("POST /hooks/SECRET?key=1 ")
        if (status := self.status) == 200:
            self.posts.append(body)
        else:
            self.refused += 1
        connection.sendall(b"HTTP/1.1 %d X\r\ncontent-length: 0\r\n\r\n" % status)

    def events(self):
        return [(event["event"], event["node"]) for post in self.posts for event in post["events"]]


@pytest.fixture
def hook():
    hook = Hook()
    with serving(hook) as port:
        hook.url = f"http://127.0.0.1:{port}/hooks/SECRET?key=1"
        yield hook


def test_the_webhook_reports_an_outage_and_the_return_once_each(plane, agent, hook):
    plane.cli("webhook", "set", f" {hook.url}\r\n", "--after", "1s")
    plane.cli("webhook", "test")
    hook.status = 500
    assert "answered 500" in plane.cli("webhook", "test", status=1).stderr
    agent.stop()
    eventually(lambda: hook.refused >= 2)
    hook.status = 200
    assert eventually(hook.events) == [("offline", "board")] and hook.posts[-1]["text"] == "Offline: board."

    time.sleep(0.5)
    plane.stop()
    plane.start()
    agent.start()
    eventually(lambda: len(hook.events()) > 1)
    assert hook.events() == [("offline", "board"), ("online", "board")]
    assert "SECRET" not in plane.log() + plane.cli("webhook", "show").stdout + plane.cli("audit").stdout
    assert "http://" in plane.cli("webhook", "set", "ftp://localhost/", status=1).stderr
    assert plane.json("webhook", "off")["url"] is None


def test_a_flap_is_not_reported(plane, agent, hook):
    gone = plane.add("gone")
    plane.cli("webhook", "set", hook.url, "--after", "10s")
    agent.stop()
    plane.wait_for("board", "offline")
    time.sleep(1.5)
    agent.start()
    gone.stop()
    assert eventually(hook.events) == [("offline", "gone")]
