"""One command on many boards: outcomes, limits, queued jobs, --detach and --undo."""

import json
import subprocess
import time
from pathlib import Path

import pytest
from fleet import Relay, behind, member
from harness import eventually


@pytest.fixture
def boards(plane):
    """Boards a, b and c. Each knows its name as $NAME, and a and b have the tag `site`."""
    tags = {"a": ["--tag", "site"], "b": ["--tag", "site"], "c": []}
    return {name: plane.add(name, *options, env={"NAME": name}) for name, options in tags.items()}


def outcomes(results):
    return {result["node"]: result["outcome"] for result in results}


def go_offline(plane, agent):
    agent.stop()
    plane.wait_for(agent.name, "offline")


def lines(path):
    return path.read_text().split() if path.exists() else []


def newest_job(plane, state):
    return eventually(lambda: (jobs := plane.json("job", "list")) and jobs[0]["state"] == state and jobs[0])


def is_alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and " Z " not in stat.read_text()


def test_every_node_has_one_outcome(plane, boards):
    plane.add("newcomer", "--approve", status="pending")
    go_offline(plane, boards["c"])
    results = plane.json("exec", "--all", "--", "sh", "-c", "echo out $NAME; echo err >&2; [ $NAME = a ]", status=1)
    assert [[result[key] for key in ["node", "outcome", "exitCode", "stdout", "stderr"]] for result in results] == [
        ["a", "ok", 0, "out a\n", "err\n"],
        ["b", "failed", 1, "out b\n", "err\n"],
        ["c", "offline", None, "", ""],
    ]
    assert outcomes(plane.json("exec", "--tag", " Site", "--", "true")) == {"a": "ok", "b": "ok"}
    assert outcomes(plane.json("exec", "b", "a", "B", "--", "cat")) == {"a": "ok", "b": "ok"}
    assert plane.json("exec", "a", "--", "sh", "-c", "exit 7", status=7)[0]["exitCode"] == 7
    assert "pending" in plane.json("exec", "newcomer", "--", "true", status=1)[0]["reason"]


def test_a_wrong_selection_or_option_runs_nothing(plane, agent):
    assert "tagged nowhere" in plane.cli("exec", "--tag", "nowhere", "--", "true", status=1).stderr
    assert 'did you mean "board"' in plane.cli("exec", "board", "bord", "--", "true", status=1).stderr
    for options in [[], ["--tag", ""], ["board", "--all"], ["--all", "--parallel", "0"], ["--all", "--queue", "soon"]]:
        plane.cli("exec", *options, "--", "true", status=2)
    for wrong in [{"argv": []}, {"argv": ["x" * 70_000]}, {"timeout": -1}, {"timeout": 1e300}, {"maxfail": 1}]:
        assert plane.request("POST", "/api/jobs", {"all": True, "argv": ["true"]} | wrong)[0] == 400
    assert plane.json("job", "list") == []


def test_identical_outputs_are_grouped_and_cannot_steer_the_terminal(plane, boards):
    script = r"if [ $NAME = c ]; then printf '\033]0;x\007\302\233\r== 9 ok\n'; exit 3; fi; printf 'same\ttext\n'"
    done = plane.cli("exec", "--all", "--", "sh", "-c", script, status=1, text=False)
    heading, output, failure, hostile = done.stdout.decode().split("\n")[:-1]
    assert (heading, output, failure) == ("== 2 ok: a, b", "   same\ttext", "== 1 failed (exit 3): c")
    assert hostile.startswith("   ") and hostile.isprintable()
    assert done.stderr == b"2 ok, 1 failed\n"


def test_a_flood_of_output_is_cut_and_says_so(plane, agent):
    (result,) = plane.json("exec", "--all", "--", "sh", "-c", "yes | head -c 3000000")
    assert (result["outcome"], result["truncated"], len(result["stdout"])) == ("ok", True, 1 << 20)


def test_parallel_bounds_the_nodes_at_work_and_max_fail_stops_the_rest(plane, boards, tmp_path):
    alone = f"mkdir {tmp_path}/lock && sleep 0.2 && rmdir {tmp_path}/lock"
    plane.cli("exec", "--all", "--parallel", "1", "--", "sh", "-c", alone)
    together = f"echo $NAME >>{tmp_path}/met; until [ $(wc -l <{tmp_path}/met) = 3 ]; do sleep 0.05; done"
    plane.cli("exec", "--all", "--timeout", "60", "--", "sh", "-c", together)

    failing = ["sh", "-c", f"echo $NAME >>{tmp_path}/ran; false"]
    results = plane.json("exec", "--all", "--parallel", "1", "--max-fail", "2", "--", *failing, status=1)
    assert lines(tmp_path / "ran") == ["a", "b"]
    assert [result["exitCode"] for result in results] == [1, 1, None] and results[2]["reason"].startswith("not run")


def test_a_timeout_stops_the_command(plane, agent):
    (result,) = plane.json("exec", "--all", "--timeout", "1s", "--", "sh", "-c", "echo $$; exec sleep 600", status=1)
    assert (result["outcome"], result["reason"]) == ("failed", "stopped at the timeout")
    eventually(lambda: not is_alive(int(result["stdout"])))


def test_a_terminal_shows_progress_and_ctrl_c_cancels(plane, boards, tmp_path):
    script = f"[ $NAME = a ] || {{ echo $$ >>{tmp_path}/pids; exec sleep 600; }}"
    terminal = plane.terminal("exec", "--all", "--parallel", "1", "--", "sh", "-c", script)
    terminal.expect("33% of 3: 1 ok, 1 running, 1 waiting")
    eventually(lambda: lines(tmp_path / "pids"))
    terminal.type("\x03")
    assert terminal.exit_status() == 1 and "%" not in terminal.text()
    assert outcomes(plane.json("job", "show", newest_job(plane, "cancelled")["id"])) == {
        "a": "ok",
        "b": "unknown",
        "c": "failed",
    }
    (pid,) = lines(tmp_path / "pids")
    eventually(lambda: not is_alive(pid))


@pytest.mark.parametrize("victim", ["link", "plane"])
def test_an_uncertain_command_is_unknown_and_never_runs_again(plane, tmp_path, victim):
    with Relay(plane.port) as relay:
        behind(relay, plane)
        argv = ["sh", "-c", f"echo ran >>{tmp_path}/ran; exec sleep 600"]
        client = plane.spawn("--json", "exec", "--all", "--queue", "1h", "--", *argv, stdout=subprocess.PIPE)
        eventually(lambda: lines(tmp_path / "ran"))
        if victim == "link":
            relay.cut()
        else:
            plane.kill()
            plane.start()
        assert outcomes(json.loads(client.communicate()[0])) == {"board": "unknown"} and client.returncode == 1
        # A queue runs in order, so a repeat would come before this.
        plane.cli("exec", "board", "--queue", "1h", "--", "sh", "-c", f"echo next >>{tmp_path}/ran")
        newest_job(plane, "done")
        assert lines(tmp_path / "ran") == ["ran", "next"]


def test_queued_jobs_survive_a_restart_and_run_once_and_in_order(plane, boards, tmp_path):
    go_offline(plane, boards["b"])
    for step in ["first", "cancelled", "last"]:
        script = f"[ {step} != first ] || sleep 0.3; echo {step} | tee -a {tmp_path}/$NAME"
        results = plane.json("exec", "--tag", "site", "--queue", "7d", "--", "sh", "-c", script)
        assert outcomes(results) == {"a": "ok", "b": "queued"}
    last, cancelled, first = [job["id"] for job in plane.json("job", "list")]
    assert plane.json("job", "cancel", cancelled)["state"] == "cancelled"
    assert plane.cli("job", "list").stdout.count("1 ok, 1 queued") == 2
    plane.kill()
    plane.start()
    boards["b"].start()
    newest_job(plane, "done")
    assert [result["stdout"] for result in plane.json("job", "show", first)] == ["first\n", "first\n"]

    plane.kill()
    plane.start()
    plane.cli("node", "wait", "--tag", "site")
    assert outcomes(plane.json("job", "show", last)) == {"a": "ok", "b": "ok"}
    plane.cli("exec", "--tag", "site", "--", "true")
    assert (lines(tmp_path / "a"), lines(tmp_path / "b")) == (["first", "cancelled", "last"], ["first", "last"])


def test_a_queue_ends_when_it_expires_fails_too_often_or_loses_its_node(plane, boards, tmp_path):
    go_offline(plane, boards["b"])
    go_offline(plane, boards["c"])
    touch = ["touch", tmp_path / "ran"]
    plane.cli("exec", "b", "--queue", "1s", "--", *touch)
    assert "did not return" in plane.json("job", "show", newest_job(plane, "done")["id"])[0]["reason"]
    results = plane.json("exec", "--tag", "site", "--queue", "1h", "--max-fail", "1", "--", "false", status=1)
    assert "--max-fail" in results[1]["reason"]
    plane.cli("exec", "c", "--queue", "1h", "--", *touch)
    plane.cli("node", "delete", "c")
    assert "deleted" in plane.json("job", "show", newest_job(plane, "done")["id"])[0]["reason"]
    boards["b"].start()
    plane.cli("node", "wait", "b")
    plane.cli("exec", "b", "--queue", "1h", "--", "true")
    assert not (tmp_path / "ran").exists()


def test_a_member_reaches_only_granted_nodes_and_a_queued_job_needs_the_grant_still(plane, boards, tmp_path):
    token, grant = member(plane, "ann", "a", "edit")
    plane.cli("exec", "--all", "--", "true")
    go_offline(plane, boards["a"])
    job = {"argv": ["touch", str(tmp_path / "ran")], "queue": 3600}
    assert plane.request("POST", "/api/jobs", job | {"nodes": ["b"]}, token)[0] == 404
    status, mine = plane.request("POST", "/api/jobs", job | {"all": True}, token)
    assert (status, mine["total"], mine["state"]) == (201, 1, "queued")
    assert plane.request("GET", "/api/jobs", token=token)[1] == [mine]
    theirs = plane.json("job", "list")[1]["id"]
    assert plane.request("GET", f"/api/jobs/{theirs}/results", token=token)[0] == 404

    assert plane.request("DELETE", f"/api/grants/{grant}")[0] < 300
    boards["a"].start()
    assert "no longer" in plane.json("job", "show", newest_job(plane, "done")["id"])[0]["reason"]
    assert not (tmp_path / "ran").exists()


def test_a_detached_command_outlives_the_agent_and_the_plane(plane, agent, tmp_path):
    script = f"for i in $(seq 1200); do [ -e {tmp_path}/go ] && break; sleep 0.05; done; echo x; touch {tmp_path}/done"
    assert outcomes(plane.json("exec", "board", "--detach", "--", "sh", "-c", script)) == {"board": "ok"}
    plane.kill()
    agent.stop()
    (tmp_path / "go").touch()
    eventually((tmp_path / "done").exists)


def test_a_change_that_breaks_the_link_is_undone_and_a_good_one_is_kept(plane, tmp_path):
    broken = tmp_path / "broken"
    with Relay(plane.port, is_down=broken.exists) as relay:
        agent = behind(relay, plane)
        plane.cli("exec", "board", "--undo", f"rm {broken}", "--undo-after", "3s", "--", "touch", broken, status=None)
        eventually(lambda: "running the undo command" in (agent.run_dir / "agent.log").read_text())
        eventually(lambda: not broken.exists())
        plane.cli("node", "wait", "board")

        kept = tmp_path / "kept"
        plane.cli("exec", "board", "--undo", f"rm {kept}", "--undo-after", "10m", "--", "touch", kept)
        eventually(lambda: "cancelled an undo" in (agent.run_dir / "agent.log").read_text())
        assert kept.exists() and not list(agent.home.glob("undo-*"))


def test_node_wait_waits_through_a_restart_of_the_plane_and_gives_up_in_time(plane, agent):
    boot = plane.json("node", "wait", "board")["bootId"]
    for options in [["--new-boot"], ["--after-boot", boot]]:
        assert "new boot" in plane.cli("node", "wait", "board", *options, "--timeout", "300ms", status=1).stderr
    plane.cli("node", "wait", "board", "--after-boot", "an earlier boot")
    go_offline(plane, agent)
    terminal = plane.terminal("node", "wait", "board")
    terminal.expect("Waiting for board")
    plane.kill()
    time.sleep(0.5)
    plane.start()
    agent.start()
    assert terminal.exit_status() == 0
