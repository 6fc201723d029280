"""Letting many boards in and cutting one off, and what the CLI does for the person typing."""

import re
import shutil
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from harness import eventually


def statuses(plane):
    return {node["name"]: node["status"] for node in plane.json("nodes")}


def test_a_key_has_a_use_count_a_lifetime_and_tags(plane):
    def lifetime(key):
        return (datetime.fromisoformat(key["expiresAt"]) - datetime.now(UTC)) / timedelta(hours=1)

    usual, many = plane.json("key", "create"), plane.json("key", "create", "--uses=3", "--ttl=30d", "--tag=A,b")
    assert (usual["uses"], round(lifetime(usual)), round(lifetime(many))) == (1, 24, 720)
    for number in range(4):
        plane.agent().cli("enroll", many["join"], "--name", f"r{number}", status=int(number == 3))
    assert [(node["name"], node["tags"]) for node in plane.json("nodes")] == [(f"r{n}", ["a", "b"]) for n in range(3)]


def test_a_pending_board_gets_nothing_until_it_is_approved_singly_or_in_bulk(plane, tmp_path):
    for name, tag in {"a": "x", "b": "y", "c": "y", "d": "z"}.items():
        plane.add(name, "--approve", "--tag", tag, status="pending")
    for words in [["exec", "a", "--", "true"], ["cp", __file__, "a:"], ["stdio", "a", "localhost:1"], ["shell", "a"]]:
        assert "pending" in plane.cli(*words, status=1).stderr
    assert plane.request("POST", "/api/nodes/a/command", {"type": "ping"})[0] == 409
    plane.cli("exec", "a", "--queue", "1h", "--", "touch", tmp_path / "ran")
    assert not (tmp_path / "ran").exists()

    plane.cli("node", "approve", "a")
    eventually((tmp_path / "ran").exists)
    plane.cli("node", "approve", "--tag", "y")
    plane.cli("node", "wait", "--all")
    assert statuses(plane) == {"a": "online", "b": "online", "c": "online", "d": "pending"}
    plane.cli("node", "approve", "--all")
    plane.cli("node", "wait", "d")


def test_a_factory_reset_board_is_approved_back_into_its_old_record(plane):
    old = plane.add("router", "--tag", "site", env={"WHO": "old"})
    before = plane.node("router")
    old.stop()
    plane.wait_for("router", "offline")
    plane.cli("exec", "router", "--queue", "1h", "--", "printenv", "WHO")
    plane.add("OpenWrt", "--approve", status="pending", env={"WHO": "reset"})
    plane.cli("node", "approve", "OpenWrt", "--into", "router")
    after = plane.json("node", "wait", "router")
    assert (after["id"], after["tags"], list(statuses(plane))) == (before["id"], ["site"], ["router"])
    job = plane.json("job", "list")[0]["id"]
    eventually(lambda: plane.json("job", "show", job)[0]["stdout"] == "reset\n")
    old.cli("status", "--probe", status=1)


def test_disable_cuts_a_board_off_at_once_and_keeps_its_history(plane, agent):
    plane.cli("exec", "--all", "--", "echo", "history")
    running = plane.spawn("exec", "board", "--", "sh", "-c", "echo; exec sleep 600", stdout=subprocess.PIPE)
    running.stdout.readline()
    assert plane.json("node", "disable", "board")["connectedAt"] is None
    assert running.wait(60) == 1
    agent.stop()
    agent.start()
    eventually(lambda: (agent.run_dir / "agent.log").read_text().count("disabled") >= 2)
    assert "disabled" in plane.cli("exec", "board", "--", "true", status=1).stderr
    assert plane.node("board")["lastSeen"] and plane.node("board")["connectedAt"] is None
    assert plane.json("job", "show", plane.json("job", "list")[0]["id"])[0]["stdout"] == "history\n"

    plane.cli("node", "enable", "board")
    agent.stop()
    agent.start()
    plane.cli("node", "wait", "board")


def test_a_clone_is_flagged_and_one_board_keeps_the_link(plane, agent):
    clone = plane.agent("clone")
    shutil.copytree(agent.home, clone.home)
    clone.start()
    flagged = eventually(lambda: (node := plane.node("board"))["clone"] and node, patience=120)
    assert "cloned" in plane.cli("nodes").stdout
    plane.cli("exec", "board", "--", "sleep", "2")
    assert plane.node("board")["connectedAt"] == flagged["connectedAt"]


def test_a_boards_name_carries_no_escape_into_any_listing(plane):
    name = "r\x1b]0;x\x07\x9b2J\u202e\n1"
    agent = plane.agent()
    agent.cli("enroll", plane.join(), "--name", name)
    agent.start()
    node = plane.json("node", "wait", "--all")[0]["id"]
    commands = [["nodes"], ["node", "show", node], ["exec", "--all", "--", "echo", name], ["job", "list"]]
    commands += [["cp", "--all", f":{name}", plane.folder], ["ssh-config"], ["inventory"], ["node", "show", "r1"]]
    for words in commands:
        done = plane.cli(*words, status=None)
        assert (shown := done.stdout + done.stderr) and shown.replace("\n", "").isprintable(), words


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completions_cover_the_fleets_verbs(plane, shell):
    script = plane.cli("completions", shell).stdout
    assert all(word in script for word in ["ssh-config", "max-fail", "new-boot"])
    if shell == "bash":
        ask = 'COMP_WORDS=(limpet forw); COMP_CWORD=1; _limpet limpet forw limpet; echo "${COMPREPLY[@]}"'
        assert subprocess.check_output(["bash"], input=f"{script}\n{ask}", text=True) == "forward\n"


def test_help_has_examples(plane):
    for verb in ["exec", "cp", "forward", "stdio", "ssh-config", "inventory", "backup", "node wait", "key create"]:
        assert re.search(rf"Examples?:\n.*limpet {verb} ", plane.cli(*verb.split(), "--help").stdout, re.DOTALL), verb
