"""The agent's own verbs and files, against our plane."""

import json
import os
import signal
from pathlib import Path

import pytest
from harness import eventually, free_port


def status(agent):
    return json.loads(agent.cli("status", "--json").stdout)


def links(agent):
    return agent.log().count("info: connected to")


def test_status_tells_why_the_link_is_down_and_a_probe_evicts_nobody(plane, agent):
    eventually(lambda: status(agent)["connected"])
    assert status(agent)["pid"] == agent.process.pid
    assert "knows this board" in agent.cli("status", "--probe").stdout
    plane.cli("exec", "board", "--", "true")
    assert links(agent) == 1
    assert f"already running, as process {agent.process.pid}" in agent.cli("run", status=1).stderr
    plane.kill()
    eventually(lambda: "cannot reach the plane" in status(agent).get("error", ""))
    assert "cannot reach the plane" in agent.cli("status", "--probe", status=1).stderr


def test_configure_keeps_a_connected_board_within_reach(plane, agent):
    eventually(lambda: status(agent)["connected"])
    before, nowhere = agent.config(), f"127.0.0.1:{free_port()}"
    refusal = agent.cli("configure", "--proxy", f"http://user:hunter2@{nowhere}", status=1).stderr
    assert "nothing was changed" in refusal and "hunter2" not in refusal
    assert "in clear" in agent.cli("configure", "--server", "http://192.0.2.1", status=1).stderr
    assert agent.config() == before

    agent.cli("configure", "--server", f"pinned://{nowhere}")
    eventually(lambda: links(agent) == 2)
    assert status(agent)["url"] == before["serverUrl"]
    working = f"pinned://localhost:{plane.port}"
    agent.cli("configure", "--server", working)
    eventually(lambda: agent.config()["urls"] == [working])


def test_a_policy_set_over_the_link_reports_its_success_and_holds(plane, agent):
    shown = plane.cli("exec", "board", "--", agent.program, "policy", "set", "SSH, update", "--json").stdout
    assert json.loads(shown)["allow"] == ["update", "ssh"]
    eventually(lambda: plane.node("board")["policy"] == ["update", "ssh"] and plane.node("board")["status"] == "online")
    assert "policy allow exec" in plane.cli("exec", "board", "--", "true", status=None).stderr
    assert "is no class" in agent.cli("policy", "allow", "exce", status=2).stderr


def test_a_damaged_policy_allows_nothing_until_it_is_reset(plane, agent):
    (agent.home / "policy.json").write_text('{"version": 1, "allow": ["exec"')
    assert "policy reset" in plane.cli("exec", "board", "--", "true", status=None).stderr
    assert all("policy.json is damaged" in agent.cli("status", *form).stderr for form in ([], ["--json"]))
    agent.cli("policy", "reset")
    eventually(lambda: links(agent) == 2 and plane.cli("exec", "board", "--", "true", status=None).returncode == 0)


def test_a_run_directory_that_others_can_write_is_refused(plane):
    agent = plane.agent()
    agent.cli("enroll", "-", input=plane.join() + "\r\n")
    agent.run_dir.mkdir()
    agent.run_dir.chmod(0o777)
    assert "is not this user's own directory" in agent.cli("run", status=1).stderr


def test_a_pane_inherits_no_descriptor_and_no_ignored_signal(plane):
    agent = plane.agent()
    agent.cli("enroll", plane.join(), "--name", "board")
    agent.process = agent.popen(["sh", "-c", 'trap "" INT QUIT; exec 7>lock "$0" run', agent.program], cwd=agent.folder)
    eventually(lambda: links(agent) and plane.node("board")["status"] == "online")
    terminal = plane.terminal("shell", "board")
    terminal.prompt()
    terminal.type("test -e /proc/self/fd/7 || sh -c 'echo no''ne; exec sleep 600'\n")
    terminal.expect("none")
    terminal.type("\x03")
    terminal.prompt()


def test_the_next_start_removes_an_upload_that_a_crash_left(plane, agent):
    folder = Path(plane.node("board")["dataDir"])
    chunk = {"type": "write_file", "path": f"{folder}/big", "chunk_b64": "eA==", "chunk": 0, "eof": False}
    assert plane.local("POST", "/api/nodes/board/command", chunk)[0] == 200
    agent.kill()
    assert (folder / ".big.part").exists()
    agent.start()
    eventually(lambda: not (folder / ".big.part").exists())


def test_a_restart_does_not_cancel_an_undo_whose_command_still_runs(plane, agent, tmp_path):
    started, finish = tmp_path / "started", tmp_path / "finish"
    script = f"touch {started}; until [ -e {finish} ]; do sleep 0.1; done"
    plane.spawn("exec", "board", "--undo", "true", "--undo-after", "2m", "--", "sh", "-c", script)
    eventually(started.exists)
    agent.kill()
    plane.wait_for("board", "offline")
    agent.start()
    eventually(lambda: plane.cli("exec", "board", "--", "true", status=None).returncode == 0)
    still_armed = list(agent.home.glob("undo-*"))
    finish.touch()
    assert still_armed
    eventually(lambda: not list(agent.home.glob("undo-*")))


@pytest.mark.parametrize("power_cut", [False, True], ids=["agent killed", "power cut"])
def test_an_undo_outlives_the_agent(plane, agent, tmp_path, power_cut):
    done, go = tmp_path / "undone", tmp_path / "started"
    undo = ["--undo", f"echo once >> {done}", "--undo-after", "6s"]
    plane.spawn("exec", "board", *undo, "--", "sh", "-c", f"touch {go}; exec sleep 3")
    eventually(go.exists)
    children = Path(f"/proc/{agent.process.pid}/task/{agent.process.pid}/children").read_text().split()
    agent.kill()
    plane.kill()
    if power_cut:
        for child in children:
            os.kill(int(child), signal.SIGKILL)
    agent.start()
    eventually(lambda: done.exists() and done.read_text() == "once\n")
    assert not list(agent.home.glob("undo-*"))
