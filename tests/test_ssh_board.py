"""Leased SSH on an emulated MIPS router, whose clock says 2000, with Dropbear."""

import time

from board import HOST, Board
from harness import Plane, eventually, free_port
from ssh_network import DROPBEAR_ON_MIPS, Network


def test_a_lease_runs_expires_and_is_fenced_after_a_power_cut(tmp_path):
    port = free_port()
    with (
        Plane(tmp_path / "plane", "--public-url", f"https://{HOST}:{port}", port=port) as plane,
        Network(plane, f"pinned://127.0.0.1:{port},{plane.fingerprint}") as network,
        Board(tmp_path, ports=[port], packages=DROPBEAR_ON_MIPS, flash=True) as board,
    ):
        network.emulated(board, "r1")

        def shell(*options):
            client = network.root.spawn("connect", "r1", *options)
            client.stdin.write("setsid sleep 999 >/dev/null & echo $(uname -m) $(date +%Y) $(id -un)\n")
            words = client.stdout.readline().split()
            assert words[::2] == ["mips", "HyperNetService"], client.communicate()
            return client, words[1]

        def sleepers():
            return board.sh("ps | grep -c '[s]leep 999' || true").strip()

        client, year = shell("--seconds", "30")
        (row,) = network.root.json("sessions")
        assert (year, sleepers()) == ("2000", "1")
        board.sh("date -s '2037-01-01 00:00'")
        assert (client.wait(60), "time is up" in client.stderr.read()) == (255, True)
        assert time.time() > row["expiresAt"] / 1000 - 4
        assert sleepers() == "0"

        shell()
        board.cut_power()
        board.boot()
        network.start_emulated(board)
        eventually(lambda: '"connected":true' in board.sh("limpet-agent status --json"))
        assert "limpet ssh fence" in network.root.refusal("connect", "r1")
        network.root.cli("fence", "r1")
        assert network.root.works("r1")
