"""What the board tests share: a plane that a board can reach, and the files of an OpenWrt image."""

import io
import json
import tarfile

from harness import Plane, eventually, free_port

from .debian import ROOT
from .network import HOST
from .release import CURRENT

IPK = ROOT / f"dist/limpet-agent_{CURRENT}-r1_mipsel_24kc.ipk"


def board_plane(folder, *options, **more):
    port = free_port()
    return Plane(folder / "plane", "--public-url", f"https://{HOST}:{port}", *options, port=port, **more)


def baked_files(**options):
    """The .ipk as an image builder leaves it, enabled and with these UCI options."""
    with tarfile.open(IPK) as ipk, tarfile.open(fileobj=io.BytesIO(ipk.extractfile("./data.tar.gz").read())) as data:
        files = {entry.name[1:]: data.extractfile(entry).read() for entry in data if entry.isfile()}
    files["/etc/rc.d/S95limpet-agent"] = files["/etc/init.d/limpet-agent"]
    config = "".join(f"\toption {name} '{value}'\n" for name, value in options.items())
    return files | {"/etc/config/limpet": f"config agent 'agent'\n{config}"}


def only_node(plane, **members):
    """Waits until the plane has one node, online and with these members."""

    def found():
        nodes = plane.json("nodes")
        assert len(nodes) <= 1, nodes
        return nodes and (members | {"status": "online"}).items() <= nodes[0].items() and nodes[0]

    return eventually(found, 120)


def update(plane, *words, status=0):
    """Runs `limpet update` to its end. Returns each node's name, state and detail."""
    done = plane.cli("--json", "update", *words, status=None, timeout=240)
    assert done.returncode == status, done.stdout + done.stderr
    rollout = json.loads(done.stdout)
    return [(node["name"], node["state"], node["detail"]) for node in rollout["nodes"]]


class Shell:
    """A terminal on a node, which remembers a variable to show that it is still the same shell."""

    def __init__(self, plane, node):
        self.terminal, self._asked = plane.terminal("shell", node), 0
        self.terminal.prompt()
        self.terminal.type("base=1000\r")
        self.assert_alive()

    def assert_alive(self):
        """Keys typed while the link is down are dropped, so this types until it is answered."""
        self._asked += 1

        def answered():
            self.terminal.type(f"\x15echo alive-$((base + {self._asked}))\r")
            try:
                self.terminal.expect(f"alive-{1000 + self._asked}", 2)
            except AssertionError:
                return False
            return True

        eventually(answered)
