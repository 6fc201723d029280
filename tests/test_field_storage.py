"""Flash that wears out, fills up, turns read-only or loses power."""

import itertools
import shutil
import signal
import subprocess

import pytest
from field import assert_usable, is_connected, next_link, static_agent, wrapper
from harness import AGENT, end_listeners, eventually, run

STEPS = ["open", "write", "fsync", "rename", "recvfrom"]
"""The system calls between which what the board has stored, or has heard from the plane, can differ."""


def change_times(home):
    """A folder's own time shows even a file that came and went."""
    return {path: path.stat().st_ctime_ns for path in [home, *home.rglob("*")]}


def test_reconnects_and_terminals_write_no_flash(plane):
    """benches/soak.py makes the same check after far more of both."""
    agent = plane.add(program=static_agent())
    before, log = change_times(agent.home), agent.folder / "output.log"
    program = {"name": "brief", "binary": "true", "args": [], "env": {}, "enabled": True}
    assert plane.request("PUT", "/api/programs/brief", program)[0] in (200, 201)
    for links in range(2, 32):
        agent.process.send_signal(signal.SIGHUP)
        eventually(lambda links=links: log.read_bytes().count(b"connected to") >= links)
        eventually(lambda: plane.request("POST", "/api/nodes/board/panes", {"program": "brief"})[0] == 201)
    assert_usable(plane)
    assert change_times(agent.home) == before


FULL = "cd {0} && mount -t tmpfs -o size=64k,mode=700 small {0} && cp -a . {0} && cd / && ! cp /dev/zero {0}/filler"


@pytest.mark.parametrize(
    ("place", "fault"),
    [("home", "mount --bind -r {0} {0}"), ("home", FULL), ("run_dir", FULL)],
    ids=["flash read-only", "flash full", "tmp full"],
)
def test_the_link_and_terminals_work_without_storage(plane, tmp_path, place, fault):
    agent = plane.agent()
    agent.cli("enroll", plane.join(), "--name", "board")
    agent.run_dir.mkdir(mode=0o700, exist_ok=True)
    broken = getattr(agent, place)
    agent.program = wrapper(tmp_path / "agent", [AGENT], before=fault.format(broken))
    agent.start()
    before = plane.wait_for("board")
    assert plane.cli("exec", "board", "--", "sh", "-c", f"echo x >{broken}/probe", status=None).returncode != 0
    assert_usable(plane)

    # A new key that the board cannot keep must not lock it out.
    plane.cli("node", "rotate-key", "board", status=None)
    agent.process.send_signal(signal.SIGHUP)
    next_link(plane, before)
    eventually(lambda: plane.cli("exec", "board", "--", "true", status=None).returncode == 0)


def cutting(call, nth):
    """strace, killing its process on the way into the nth such call."""
    return ["strace", "-o", "/dev/null", "-e", f"trace={call}", "-e", f"inject={call}:signal=KILL:when={nth}"]


def at_every_step(attempt):
    """`attempt(strace)` tells whether the power was cut."""
    cuts = {call: next(nth for nth in itertools.count() if not attempt(cutting(call, nth + 1))) for call in STEPS}
    assert cuts["fsync"] and cuts["rename"], cuts


def was_cut(agent, strace, *words):
    status = run([*strace, agent.program, *words], agent.env, status=None).returncode
    assert status in (0, -signal.SIGKILL)
    return status != 0


def reboot(plane, agent):
    agent.kill()
    end_listeners(agent.run_dir)
    shutil.rmtree(agent.run_dir)
    plane.wait_for(agent.name, "offline")
    agent.start()
    return plane.wait_for(agent.name)


def test_a_reboot_brings_back_the_same_node(plane, agent):
    before = plane.node("board")
    assert plane.local("POST", "/api/nodes/board/panes", {})[0] == 201
    after = reboot(plane, agent)
    assert [node["id"] for node in plane.json("nodes")] == [before["id"]] and not after["clone"]
    eventually(lambda: all(pane["state"] in ("exited", "crashed") for pane in plane.json("panes")))
    assert_usable(plane)


def test_power_cut_at_any_step_of_enrolling(plane):
    names = []

    def attempt(strace):
        names.append(f"board-{len(names)}")
        agent, join = plane.agent(names[-1], program=static_agent()), plane.join()
        cut = was_cut(agent, strace, "enroll", join, "--name", agent.name)
        if not (agent.home / "config.json").exists():
            # The same line again, though its one use may be spent.
            agent.cli("enroll", join, "--name", agent.name)
        agent.start()
        plane.wait_for(agent.name)
        agent.kill()
        return cut

    at_every_step(attempt)
    assert sorted(node["name"] for node in plane.json("nodes")) == sorted(names)


def test_power_cut_at_any_step_of_saving(plane):
    agent = plane.add(program=static_agent())

    def policy():
        return agent.cli("policy", "--json").stdout

    agent.cli("policy", "deny", "forward")
    new = policy()
    agent.cli("policy", "allow", "forward")
    old = policy()

    def attempt(strace):
        cut = was_cut(agent, strace, "policy", "deny", "forward")
        assert policy() in (old, new)
        agent.cli("policy", "allow", "forward")
        return cut

    at_every_step(attempt)
    reboot(plane, agent)


def test_power_cut_at_any_step_of_rotating_the_key(plane):
    agent = plane.add(program=static_agent())

    def has_replaced(old_key):
        return old_key not in (agent.home / "config.json").read_text() and is_connected(agent)

    def attempt(strace):
        old_key = agent.config()["nodeKey"]
        tracer = agent.popen([*strace, "-p", agent.process.pid], stderr=subprocess.PIPE)
        assert b"attached" in tracer.stderr.readline()
        plane.cli("node", "rotate-key", "board", status=None)
        eventually(lambda: agent.process.poll() is not None or has_replaced(old_key))
        tracer.terminate()
        tracer.communicate()
        cut = agent.process.poll() is not None
        reboot(plane, agent)
        return cut

    at_every_step(attempt)
    assert_usable(plane)


def test_what_is_stored_reaches_flash_before_its_name_does(plane):
    """A kill leaves the page cache alone, so the tests above hold for a real cut only given this order."""
    agent = plane.agent(program=static_agent())
    trace = run(["strace", "-y", "-e", "trace=fsync,rename", agent.program, "enroll", plane.join()], agent.env).stderr
    calls = [line for line in trace.splitlines() if line.startswith(("fsync", "rename"))]
    renames = [at for at, call in enumerate(calls) if call.startswith("rename")]
    assert renames
    for at in renames:
        assert calls[at - 1].startswith("fsync") and calls[at].split('"')[1] in calls[at - 1]
        assert calls[at + 1].startswith("fsync") and f"<{agent.home}>" in calls[at + 1]
