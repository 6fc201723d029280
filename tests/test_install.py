"""Getting the agent onto a board: the pasted line, the packages, the service and first boot."""

import shlex
import socket
import struct
import sys
import threading

import pytest
from board import Board, dist_agent
from board.release import CURRENT, MIPSEL, THIS_MACHINE, Publisher, agent_as, sha256
from board.site import IPK, Shell, board_plane, only_node, update
from harness import ROOT, Plane, eventually, free_port, run

sys.path.insert(0, str(ROOT / "tools"))
import packages

from targets import TARGETS

SUPERVISED = {"LIMPET_AGENT_SUPERVISOR": "test"}

# What opkg does with a package, since Debian has no opkg for the board.
OPKG = """#!/bin/sh
set -e
cd "$(mktemp -d)" && tar -xzf "$1"
if [ -d /tmp/installed ]; then
    export PKG_UPGRADE=1
    /tmp/installed/prerm upgrade
    /etc/init.d/limpet-agent stop  # as the scripts of a package from the feed do
    rm /usr/bin/limpet-agent
fi
mkdir -p /tmp/installed && tar -xzf control.tar.gz -C /tmp/installed && tar -xzf data.tar.gz -C /
/tmp/installed/postinst configure
sleep 2
echo finished
"""


def test_the_pasted_line_installs_on_2_mb_of_flash_and_updates_twice(tmp_path):
    publisher = Publisher(tmp_path)
    with (
        board_plane(tmp_path) as plane,
        Board(tmp_path, ports=[plane.port], agent=False, flash=True, init="openwrt") as board,
    ):
        assert plane.json("key", "create")["install"] is None
        agents = {triple: dist_agent(triple).read_bytes() for triple in [MIPSEL, THIS_MACHINE]}
        plane.cli("release", "upload", publisher.release(CURRENT, agents))
        line = plane.json("key", "create")["install"]

        board.sh("head -c 1400000 /dev/urandom >/filler")
        status, said = board.run(line)
        assert status == 1 and "KiB free and needs" in said, said
        board.sh("rm /filler")
        assert "Enrolled as gate 3" in board.sh(f"{line} --name 'gate 3'"), "the key was not spent on a full board"
        node = only_node(plane, name="gate 3", target=MIPSEL)

        for version in ["7.0.1", "7.0.2"]:
            shell = Shell(plane, "gate 3")
            plane.cli("release", "upload", publisher.release(version, {MIPSEL: agent_as(version, MIPSEL)}))
            assert update(plane, "--all") == [("gate 3", "updated", None)]
            shell.assert_alive()

        # sysupgrade: a blank flash, and whatever the keep lists name.
        board.sh("/etc/init.d/limpet-agent stop; tar -cf /tmp/kept.tar $(cat /lib/upgrade/keep.d/*)")
        board.sh("rm -r /etc/limpet /etc/config /etc/init.d /etc/rc.d /lib/upgrade /usr/bin/limpet-agent")
        board.sh("tar -xf /tmp/kept.tar -C / && sync")
        board.cut_power()
        board.boot()
        eventually(lambda: plane.node("gate 3")["bootId"] != node["bootId"])
        only_node(plane, id=node["id"], agentVersion="7.0.2")


@pytest.mark.parametrize("flash", [True, False], ids=["on 2 MB of flash", "with room to upgrade"])
def test_the_ipk_installs_runs_and_is_upgraded_through_itself(tmp_path, flash):
    upgrade = packages.ipk("mipsel_24kc", agent_as("7.0.1", MIPSEL), "7.0.1")
    files = {"/sbin/opkg": OPKG, "/opt/first.ipk": IPK, "/opt/next.ipk": upgrade}
    with (
        board_plane(tmp_path) as plane,
        Board(tmp_path, ports=[plane.port], agent=False, files=files, flash=flash, init="openwrt") as board,
    ):
        board.sh("opkg /opt/first.ipk")
        board.sh(f"limpet-agent enroll {plane.join()}")
        runtime = plane.node(only_node(plane, agentVersion=CURRENT)["id"])["runtime"]
        assert runtime["supervised"] and runtime["service"]["enabled"]
        assert runtime["service"]["paneSafety"] == "keeps"

        shell = Shell(plane, "router")
        if not flash:
            assert plane.cli("exec", "router", "--", "opkg", "/opt/next.ipk").stdout == "finished\n"
            only_node(plane, agentVersion="7.0.1")
            shell.assert_alive()

        board.sh("/tmp/installed/prerm remove")
        plane.wait_for("router", "offline")
        assert board.sh("ls /etc/rc.d") == ""


def test_under_systemd_panes_survive_restarts_updates_and_the_debs_upgrade(tmp_path):
    publisher = Publisher(tmp_path)
    files = {"/opt/agent": dist_agent(MIPSEL), "/opt/next": agent_as("7.0.2", MIPSEL)}
    files |= {f"/opt/{script}": ROOT / f"systemd/debian/limpet-agent.{script}" for script in ["postinst", "prerm"]}
    with board_plane(tmp_path) as plane:
        files["/boot/firmware/limpet.txt"] = f"\ufeffjoin = {plane.join()}\r\nPublisher={publisher.key}\r\nname=pi\r\n"
        with Board(tmp_path, ports=[plane.port], agent=False, files=files, init="systemd") as board:
            board.sh("mount -o remount,noexec /run; mount -o remount,size=64m /; /opt/agent service install")
            service = plane.node(only_node(plane, name="pi")["id"])["runtime"]["service"]
            assert (service["manager"], service["enabled"], service["paneSafety"]) == ("systemd", True, "keeps")
            assert board.sh("ls /boot/firmware") == ""
            shell = Shell(plane, "pi")

            for restart in [
                lambda: board.sh("limpet-agent service restart"),
                lambda: board.sh("systemctl kill --kill-whom=main -s KILL limpet-agent"),
                lambda: plane.cli("node", "service", "pi", "restart"),
            ]:
                connected = plane.node("pi")["connectedAt"]
                restart()
                eventually(lambda: plane.node("pi")["connectedAt"] not in (connected, None))  # noqa: B023
                shell.assert_alive()

            plane.cli("release", "upload", publisher.release("7.0.1", {MIPSEL: agent_as("7.0.1", MIPSEL)}))
            assert update(plane, "pi") == [("pi", "updated", None)]
            shell.assert_alive()

            board.sh("mv /opt/next /usr/bin/limpet-agent && /opt/postinst configure 7.0.1")
            only_node(plane, agentVersion="7.0.2")
            shell.assert_alive()

            plane.cli("node", "service", "pi", "uninstall")
            plane.wait_for("pi", "offline")
            assert "does not start at boot" in board.sh("limpet-agent service status")
            board.sh("/opt/postinst configure")
            plane.wait_for("pi")
            board.sh("/opt/prerm remove")
            plane.wait_for("pi", "offline")


def elf(bits, order, machine):
    return b"\x7fELF" + bytes([bits // 32, "<>".index(order) + 1]) + bytes(12) + struct.pack(f"{order}H", machine)


@pytest.fixture
def echoing_plane(plane, tmp_path):
    """Its release's agents only say which they are, and what they were asked."""
    agents = {triple: f'#!/bin/busybox ash\necho {triple} "$@"\n'.encode() for triple in TARGETS}
    plane.publisher, plane.agents = Publisher(tmp_path), agents
    plane.cli("release", "upload", plane.publisher.release("7.0.1", agents))
    return plane


ARM = elf(32, "<", 40)
MACHINES = [
    (elf(32, ">", 8), "", "mips-unknown-linux-musl"),
    (elf(32, "<", 8), "", MIPSEL),
    (ARM, "model name\t: ARMv7 Processor rev 0 (v7l)\nFeatures\t: half thumb edsp", "armv7-unknown-linux-musleabi"),
    (ARM, "model name\t: ARMv6-compatible (v6l)\nFeatures\t: half vfp edsp", "arm-unknown-linux-musleabihf"),
    (ARM, "Features\t: half vfp edsp vfpv3 vfpv3d16 tls", "armv7-unknown-linux-musleabihf"),
    (ARM, "Features\t: fp asimd evtstrm", "armv7-unknown-linux-musleabihf"),
    (elf(64, "<", 183), "Features\t: fp asimd", "aarch64-unknown-linux-musl"),
    (elf(64, "<", 62), "", THIS_MACHINE),
    (ARM, "model name\t: Feroceon 88FR131 rev 1 (v5l)\nFeatures\t: swp half thumb", None),
    (elf(64, ">", 8), "", None),
    (elf(32, "<", 3), "", None),
]


def test_the_installer_picks_the_agent_by_elf_header_and_fpu(echoing_plane, tmp_path):
    key = echoing_plane.json("key", "create")
    digest = key["install"].split("d=")[1][:64]
    (tmp_path / "install.sh").write_bytes(echoing_plane.request("GET", f"/api/downloads/{digest}", token=None)[1])
    pretend = "mount --bind sh /bin/sh && mount --bind cpuinfo /proc/cpuinfo"
    script = f"cd {shlex.quote(str(tmp_path))} && {pretend} && exec busybox ash install.sh {key['join']}"
    for header, cpuinfo, triple in MACHINES:
        (tmp_path / "sh").write_bytes(header)
        (tmp_path / "cpuinfo").write_text(cpuinfo + "\n")
        done = run(["unshare", "-rm", "busybox", "ash", "-c", script], echoing_plane.env, status=0 if triple else 1)
        enroll = f"enroll {key['join']} --publisher {echoing_plane.publisher.key}"
        assert done.stdout == (f"{triple} service install\n{triple} {enroll}\n" if triple else "")
        assert triple or "no agent is built for this processor" in done.stderr


@pytest.mark.parametrize("missing", ["wget", "curl"])
def test_the_pasted_line_runs_nothing_that_was_changed_on_the_way(echoing_plane, tmp_path, missing):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / missing).symlink_to("/bin/false")
    env = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin"}
    line = echoing_plane.json("key", "create")["install"]
    paste = ["unshare", "-r", "sh", "-c", line]
    assert f"{THIS_MACHINE} service install" in run(paste, env).stdout

    for digest in [sha256(echoing_plane.agents[THIS_MACHINE]), line.split("d=")[1][:64]]:
        (echoing_plane.data_dir / "releases" / digest).write_text("#!/bin/sh\necho changed\n")
        assert run(paste, env, status=1).stdout == ""


def flashed(plane, join):
    agent = plane.agent(program=dist_agent(THIS_MACHINE), env=SUPERVISED)
    agent.home.mkdir()
    (agent.home / "limpet.txt").write_text(join)
    agent.start()
    return agent


def test_one_image_on_50_boards_gives_50_nodes(plane):
    join = plane.join("--uses", "50")
    plane.stop()
    boards = [flashed(plane, join) for _ in range(50)]
    eventually(lambda: all("not enrolled" in board.log() for board in boards))
    plane.start()
    eventually(lambda: len(plane.json("nodes", "--status", "online")) == 50, 120)
    assert len({node["name"] for node in plane.json("nodes")}) == 50
    assert len({board.config()["encryptKeyPair"]["publicKey"] for board in boards}) == 50
    assert not any((board.home / "limpet.txt").exists() for board in boards)


def test_a_lost_reply_at_first_boot_makes_no_second_node(tmp_path):
    def lose_the_first_reply():
        with listener.accept()[0] as board, socket.create_connection(("127.0.0.1", plane.port)) as server:
            request = b""
            while not request.endswith(b"}"):
                request += board.recv(65536)
            server.sendall(request)
            replies.append(server.recv(65536))
        listener.close()

    port, replies = free_port(), []
    listener = socket.create_server(("127.0.0.1", port))
    with Plane(tmp_path / "plane", tls="off") as plane:
        thread = threading.Thread(target=lose_the_first_reply)
        thread.start()
        flashed(plane, plane.join().replace(",", f",http://127.0.0.1:{port},", 1))
        thread.join()
        assert replies[0].startswith(b"HTTP/1.1 201")
        only_node(plane)
