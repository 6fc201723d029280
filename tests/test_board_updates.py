"""Updates on an emulated MIPS router, whose agent is in a read-only image beneath 2 MB of JFFS2."""

import json
import threading
import time
from types import SimpleNamespace

import pytest
from board import Board, dist_agent
from board.release import CURRENT, MIPSEL, THIS_MACHINE, Publisher, agent_as, impostor, restamped
from board.site import Shell, baked_files, board_plane, only_node, update
from harness import eventually

NAME = "router-525400123456"


@pytest.fixture
def router(tmp_path):
    """It has enrolled itself at first boot."""
    publisher = Publisher(tmp_path)
    with board_plane(tmp_path) as plane:
        files = baked_files(join=plane.join(), publisher=publisher.key)
        with Board(tmp_path, ports=[plane.port], files=files, flash=True, init="openwrt") as board:
            node = only_node(plane, name=NAME, agentVersion=CURRENT)

            def publish(version, agent=None, by=publisher):
                plane.cli("release", "upload", by.release(version, {MIPSEL: agent or agent_as(version, MIPSEL)}))

            def reboot():
                earlier = plane.node(NAME)["bootId"]
                board.cut_power()
                board.boot()
                eventually(lambda: plane.node(NAME)["bootId"] != earlier, 120)
                return only_node(plane, id=node["id"])["agentVersion"]

            try:
                yield SimpleNamespace(plane=plane, board=board, publisher=publisher, publish=publish, reboot=reboot)
            finally:
                print(board.run("cat /tmp/agent.log; df /")[1])


def test_first_boot_then_two_updates_in_a_row_with_terminals_open(router):
    plane, board = router.plane, router.board
    assert board.run("grep -r nsk_ /etc")[0] == 1, "the setup key is forgotten"
    shells = []
    # The third has a terminal open under each earlier version, and the flash has been cycled once.
    for version in ["7.0.1", "7.0.2", "7.0.3"]:
        shells.append(Shell(plane, NAME))
        router.publish(version)
        assert update(plane, NAME) == [(NAME, "updated", None)]
        assert plane.node(NAME)["agentVersion"] == version
        for shell in shells:
            shell.assert_alive()
    assert board.sh("ls /var/run/limpet-*/unpacked | wc -l; ls /usr/bin") == "1\nlimpet-agent\n"
    assert router.reboot() == "7.0.3"


def test_every_bad_update_ends_with_the_old_version_online(router, tmp_path):
    plane, board = router.plane, router.board
    shell = Shell(plane, NAME)

    def assert_fails(version, detail):
        ((_, state, said),) = update(plane, NAME, "--version", version, status=1)
        assert (state, said[: len(detail)]) == ("failed", detail)
        only_node(plane, agentVersion=CURRENT)
        shell.assert_alive()
        assert board.sh("ls /usr/bin; cmp /usr/bin/limpet-agent /rom/usr/bin/limpet-agent") == "limpet-agent\n"

    router.publish("7.0.1", by=Publisher(tmp_path, "stranger"))
    assert_fails("7.0.1", "release manifest signature failed verification")

    # The plane would not offer an older release, so this goes as a raw command.
    router.publish("0.16.0")
    older = router.publisher.offer("0.16.0", MIPSEL, agent_as("0.16.0", MIPSEL))
    status, refusal = plane.local("POST", f"/api/nodes/{NAME}/command", {"type": "update"} | older)
    assert (status, refusal["message"]) == (409, "not a newer version")

    router.publish("7.0.2", agent_as("7.0.2", THIS_MACHINE))
    assert_fails("7.0.2", "installed binary reports a different version")

    router.publish("7.0.3", impostor("7.0.3", "kill -SEGV $$"))
    assert_fails("7.0.3", f"back on {CURRENT}: the new version exited 3 times, last with status 139")

    # A real agent that the plane's version floor refuses, behind a script that claims to be newer.
    too_old = restamped(dist_agent(MIPSEL).read_bytes(), "0.16.0")
    unwrap = 'tail -n +4 "$0" >/tmp/old; chmod +x /tmp/old; exec /tmp/old "$@"'
    router.publish("7.0.4", impostor("7.0.4", unwrap) + too_old)
    assert_fails("7.0.4", f"back on {CURRENT}: the plane refused the new version (4406)")

    router.publish("7.0.5")
    board.sh("rm /tmp/old; cat /dev/urandom >/filler; true")
    assert_fails("7.0.5", "download failed")
    assert "KiB free and needs" in plane.cli("node", "logs", NAME).stdout

    # The flash fills only after the check for room.
    board.sh("rm /filler; (until grep -q '7.0.5: on trial' /tmp/agent.log; do usleep 50000; done; "
             "head -c 1300000 /dev/urandom >/filler) >/dev/null 2>&1 &")  # fmt: skip
    assert_fails("7.0.5", f"back on {CURRENT}: ")
    assert "No space left" in board.sh("grep '7.0.5: rolled back' /tmp/agent.log")

    connected = plane.node(NAME)["connectedAt"]
    board.sh("""rm /filler; echo "option trial '3'" >>/etc/config/limpet; /etc/init.d/limpet-agent restart""")
    eventually(lambda: plane.node(NAME)["connectedAt"] not in (connected, None))
    router.publish("7.0.6", impostor("7.0.6", "exec sleep 600"))
    assert_fails("7.0.6", f"back on {CURRENT}: the new version was not accepted within 3 s")


def test_a_power_cut_at_each_step_leaves_a_whole_version(router):
    """The version to fall back on is itself an update on flash, so the cuts put a real replacement at risk."""
    plane, board = router.plane, router.board
    router.publish("7.0.1")
    update(plane, NAME)
    router.publish("7.0.2")

    def when(condition):
        return lambda: board.sh(f"until {condition}; do usleep 10000; done 2>/dev/null", 120)

    def while_downloading():
        assert halfway.wait(120)

    def stall(total):
        if total > 800_000 and not halfway.is_set():
            halfway.set()
            time.sleep(2)

    halfway = threading.Event()
    board.network.on_download = stall
    steps = {
        "downloading": while_downloading,
        "packing": when("[ -e /var/run/limpet-*/update/*.packed ]"),
        "recorded": when('grep -q \'"to":"7.0.2"\' /etc/limpet/update.json'),
        "on trial": when("grep -q '7.0.2 starting' /tmp/agent.log"),
        "writing flash": when("[ $(stat -c %s /usr/bin/limpet-agent.new || echo 0) -gt 100000 ]"),
        "written but not renamed": when("set -- /var/run/limpet-*/unpacked/*.*; [ -e $1 ]"),
    }
    for step, reached in steps.items():
        plane.local("POST", "/api/updates/rollout", {"all": True})
        reached()
        assert router.reboot() == "7.0.1", step
        assert update(plane, "--watch", status=1)[0][1] == "failed", step
        assert board.sh("ls /usr/bin") == "limpet-agent\n", step
    assert json.loads(board.sh("limpet-agent update --json"))["last"]["outcome"] == "failed"

    plane.local("POST", "/api/updates/rollout", {"all": True})
    when("grep -q '7.0.2: committed' /tmp/agent.log")()
    assert router.reboot() == "7.0.2"
    assert update(plane, "--watch") == [(NAME, "updated", None)]
