"""Files, tunnels, health and a reboot on the emulated MIPS router."""

import hashlib
import os
import random
import socket
import subprocess

from board import Board
from field import distant_plane
from fleet import forward, read_all
from harness import eventually


def enrolled(plane, board):
    board.sh(f"limpet-agent enroll {plane.join()} --name router", timeout=120)
    board.start_agent()
    return plane.wait_for("router")


def test_files_and_tunnels(tmp_path):
    content = random.Random(1).randbytes(1_000_000)
    tree = tmp_path / "tree"
    (tree / "etc").mkdir(parents=True)
    (tree / "image").write_bytes(content)
    (tree / "etc/config").write_text("option\n")
    (tree / "etc/config").chmod(0o640)
    (tree / "link").symlink_to("etc/config")
    with distant_plane(tmp_path) as plane, Board(tmp_path, ports=[plane.port]) as board:
        enrolled(plane, board)
        plane.cli("cp", "-r", tree, "router:/tmp")
        assert board.sh("sha256sum </tmp/tree/image").split()[0] == hashlib.sha256(content).hexdigest()
        assert board.sh("stat -c %a /tmp/tree/etc/config; cat /tmp/tree/link").split() == ["640", "option"]
        plane.cli("cp", "-r", "router:/tmp/tree", tmp_path / "back")
        subprocess.run(["diff", "-r", "--no-dereference", tree, tmp_path / "back"], check=True)
        listing = plane.request("GET", "/api/nodes/router/files?path=/tmp/tree")[1]
        assert {entry["name"]: entry["size"] for entry in listing["entries"]}["image"] == len(content)

        board.sh("setsid httpd -p 127.0.0.1:80 -h /tmp/tree")
        _, port = forward(plane, "router", 80)
        connections = [socket.create_connection(("127.0.0.1", port), timeout=120) for _ in range(8)]
        for number, connection in enumerate(connections):
            connection.sendall(b"GET /%s HTTP/1.0\r\n\r\n" % (b"link" if number else b"image"))
            connection.shutdown(socket.SHUT_WR)
        bodies = [read_all(connection).partition(b"\r\n\r\n")[2] for connection in connections]
        assert bodies == [content, *[b"option\n"] * 7]


def test_flash_health_and_a_new_boot(tmp_path):
    with distant_plane(tmp_path) as plane, Board(tmp_path, ports=[plane.port], flash=True) as board:
        board.sh("echo old >/etc/setting && chmod 600 /etc/setting")
        enrolled(plane, board)
        node = eventually(lambda: (node := plane.node("router"))["health"] and node)
        assert "malta" in node["model"].lower()
        assert node["health"]["ramTotal"] < 64 << 20 and node["health"]["flashFree"] < 2 << 20
        assert node["health"]["clockError"] < -20 * 365 * 86400

        (tmp_path / "large").write_bytes(os.urandom(3 << 20))
        assert "not enough free space" in plane.cli("cp", tmp_path / "large", "router:/etc/setting", status=1).stderr
        (tmp_path / "setting").write_text("new\n")
        plane.cli("cp", tmp_path / "setting", "router:/etc/")

        waiting = plane.terminal("node", "wait", "router", "--new-boot")
        waiting.expect("Waiting for router")
        board.cut_power()
        board.boot()
        assert waiting.process.poll() is None
        board.start_agent()
        assert waiting.exit_status() == 0 and plane.node("router")["bootId"] != node["bootId"]
        assert board.sh("cat /etc/setting; stat -c %a /etc/setting").split() == ["new", "600"]
        assert ".limpet-part" not in board.sh("ls -a /etc")
