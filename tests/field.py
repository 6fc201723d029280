"""A board whose network and storage a test can break: a real agent in namespaces of its own."""

import json
import os
import re
import shlex
from contextlib import closing, contextmanager
from pathlib import Path

from board import HOST, dist_agent
from board.network import Network
from board.release import THIS_MACHINE
from harness import AGENT, Plane, eventually, free_port, run


def wrapper(path, argv, before=""):
    """A program that stands in for the agent. `before` is shell, run in a mount namespace that the agent inherits."""
    if before:
        argv = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{before} && exec "$0" "$@"', *argv]
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, argv))} "$@"\n')
    path.chmod(0o755)
    return path


def static_agent():
    """The binary that ships, for tests of its memory and its system calls."""
    return dist_agent(THIS_MACHINE)


def status_kib(process, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


def set_heartbeat(plane, seconds, name="board"):
    assert plane.local("PATCH", f"/api/nodes/{name}", {"heartbeat": seconds})[0] == 200


def is_connected(agent):
    """The agent's own view."""
    return json.loads(agent.cli("status", "--json", status=None).stdout)["connected"]


def next_link(plane, since, name="board"):
    """Waits for a newer link than the one that the node `since` shows."""
    return eventually(lambda: (node := plane.wait_for(name))["connectedAt"] != since["connectedAt"] and node, 90)


def open_shell(plane, name="board"):
    terminal = plane.terminal("shell", name)
    terminal.prompt()
    return terminal


def assert_answers(terminal):
    number = int.from_bytes(os.urandom(3))
    terminal.type(f"echo answer $(({number} + 1))\n")
    terminal.expect(f"answer {number + 1}")


def assert_usable(plane, name="board"):
    assert plane.cli("exec", name, "--", "echo", "here").stdout == "here\n"
    terminal = open_shell(plane, name)
    assert_answers(terminal)
    terminal.type("exit 7\n")
    assert terminal.exit_status() == 7


@contextmanager
def distant_plane(folder, host=HOST):
    """A plane on loopback that tells boards to find it at `host`."""
    port = free_port()
    with Plane(folder / "plane", "--public-url", f"https://{host}:{port}", port=port) as plane:
        yield plane


class Site:
    """A network namespace with the board in it. Its only ways out are the ports that `network.expose` opens."""

    def __init__(self, plane, network):
        self.plane, self.network = plane, network
        self.sh("ip link set lo mtu 1500")

    def sh(self, command):
        return run([*self.network.prefix, "sh", "-ec", command], os.environ).stdout

    def program(self, agent=AGENT, before=""):
        inner = wrapper(self.plane.folder / "inside", [agent], before)
        return wrapper(self.plane.folder / "agent", [*self.network.prefix, inner])

    def filter(self, *rules):
        """Replaces the firewall. Packets meet it on arrival, so their sender is told nothing."""
        chain = "; ".join(["type filter hook input priority 0", *rules])
        self.sh("nft flush ruleset; nft " + shlex.quote(f"table inet test {{ chain input {{ {chain}; }}; }}"))

    def counted(self):
        """Packets and bytes that the first rule with a `counter` has seen."""
        return tuple(map(int, re.search(r"packets (\d+) bytes (\d+)", self.sh("nft list ruleset")).groups()))

    def throttle(self, kbit):
        """Limits each direction, behind a deep queue."""
        self.sh("tc qdisc add dev lo root handle 1: htb")
        for number, end in enumerate(["sport", "dport"], 1):
            self.sh(f"tc class add dev lo parent 1: classid 1:{number} htb rate {kbit}kbit")
            self.sh(f"tc filter add dev lo parent 1: u32 match ip {end} {self.plane.port} 0xffff flowid 1:{number}")


@contextmanager
def open_site(folder, host=HOST, expose=True):
    with closing(Network()) as network, distant_plane(folder, host) as plane:
        if expose:
            network.expose(plane.port)
        yield Site(plane, network)
