"""A plane, one pasted line, and a shell on the board."""

import json
import os
import signal
import stat
import subprocess

import pytest
from harness import LIMPET, Owner, Plane, Terminal, end_listeners, eventually, free_port, run

DETACH = "\x1d"


def open_shell(plane, **options):
    terminal = plane.terminal("shell", "board", **options)
    terminal.prompt()
    return terminal


def only_pane(plane):
    (pane,) = plane.json("panes")
    return pane


def test_a_shell_answers_and_its_exit_status_is_ours(plane, agent):
    terminal = open_shell(plane)
    terminal.type("echo $((6 * 7))x; exit 3\r")
    assert terminal.exit_status() == 3
    assert "42x" in terminal.text() and terminal.is_restored()
    assert (only_pane(plane)["state"], only_pane(plane)["exitCode"]) == ("exited", 3)


def test_detach_and_attach_restore_the_screen_and_cursor(plane, agent):
    first = open_shell(plane)
    first.type(r"printf '\033[2J\033[5;10Hmark\033[9;3H'; read line" + "\r")
    first.expect(lambda text: text.strip() == "mark" and (first.screen.cursor.y, first.screen.cursor.x) == (8, 2))
    seen = first.text()
    first.type(DETACH)
    assert first.exit_status() == 0 and first.is_restored()
    second = plane.terminal("attach", only_pane(plane)["id"][:8])
    second.expect(lambda text: text == seen and (second.screen.cursor.y, second.screen.cursor.x) == (8, 2))


def test_viewers_share_the_smallest_grid_and_follow_resizes(plane, agent):
    def expect_size(terminal, size):
        eventually(lambda: terminal.type("clear; stty size\r") or size in terminal.text())

    wide = open_shell(plane, cols=120, rows=40)
    expect_size(wide, "40 120")
    narrow = plane.terminal("attach", only_pane(plane)["id"], cols=90, rows=50)
    expect_size(wide, "40 90")
    narrow.expect("40 90")
    narrow.resize(70, 20)
    expect_size(wide, "20 70")
    narrow.type(DETACH)
    expect_size(wide, "40 120")


@pytest.mark.parametrize("victim", ["agent", "plane", "client"])
def test_a_shell_survives_kill_9(plane, agent, victim):
    terminal = open_shell(plane)
    terminal.type("kept=alive; echo set$?\r")
    terminal.expect("set0")
    if victim == "client":
        terminal.process.kill()
        terminal = plane.terminal("attach", only_pane(plane)["id"])
    else:
        process = {"agent": agent, "plane": plane}[victim]
        process.kill()
        terminal.expect("unreachable")
        process.start()
    terminal.expect(lambda text: "set0" in text and "unreachable" not in text)
    terminal.type("echo still-$kept\r")
    terminal.expect("still-alive")


def test_an_exit_while_the_plane_is_down_is_not_lost(plane, agent):
    terminal = open_shell(plane)
    flag = agent.folder / "flag"
    terminal.type(f"echo waiting$?; until [ -e {flag} ]; do sleep 0.1; done; rm {flag}; exit 9\r")
    terminal.expect("waiting0")
    plane.kill()
    flag.touch()
    eventually(lambda: not flag.exists())
    plane.start()
    assert terminal.exit_status() == 9


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_leaves_the_terminal_restored(plane, agent, how):
    terminal = open_shell(plane)
    assert not terminal.is_restored()
    terminal.process.send_signal(how)
    assert terminal.exit_status() == 1 and terminal.is_restored()
    assert only_pane(plane)["state"] == "running"


def test_a_flood_arrives_whole(plane, agent):
    output = plane.cli("shell", "board", input="seq 1000001 1300000; exit\n").stdout
    assert [line[-7:] for line in output.splitlines() if line[-7:].isdigit()][-300000:] == [
        str(number) for number in range(1000001, 1300001)
    ]


def test_a_stalled_viewer_holds_up_nobody_and_catches_up(plane, agent):
    typist = open_shell(plane)
    stalled = plane.terminal("attach", only_pane(plane)["id"])
    stalled.prompt()
    typist.type(DETACH)
    stalled.process.send_signal(signal.SIGSTOP)
    done = agent.folder / "done"
    keys = f"seq 2000000; echo over$?; touch {done}\n".encode()
    reader = plane.spawn("attach", only_pane(plane)["id"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    reader.stdin.write(keys)
    reader.stdin.flush()
    eventually(done.exists)
    stalled.process.send_signal(signal.SIGCONT)
    stalled.expect("2000000\nover0")


def test_kill_ends_a_pane_and_tells_its_viewer(plane, agent):
    terminal = open_shell(plane)
    plane.cli("kill", only_pane(plane)["id"])
    assert terminal.exit_status() != 0 and terminal.is_restored()
    assert only_pane(plane)["state"] == "exited"


def test_a_program_that_exits_at_once_still_shows_its_output(plane, agent):
    plane.cli("program", "set", "brief", "--", "sh", "-c", "echo said; exit 5")
    assert "said" in plane.cli("shell", "board", "--program", "brief", status=5).stdout


def test_exec_passes_bytes_and_status_exactly(plane, agent):
    sent = os.urandom(3_000_000)
    script = "cat; printf 'e\\0r' >&2; exit 7"
    done = plane.cli("exec", "board", "--", "sh", "-c", script, input=sent, text=False, status=7)
    assert (done.stdout, done.stderr) == (sent, b"e\0r")


def test_exec_never_lets_a_shell_read_argv(plane, agent):
    words = ["a b", "$HOME", "; echo no", "*", "'\"\\", "", "ünï\n", "--json"]
    assert plane.cli("exec", "board", "--", "printf", "%s|", *words).stdout == "".join(f"{word}|" for word in words)


def test_exec_reports_a_missing_program_a_signal_and_a_timeout(plane, agent):
    assert "no-such-program" in plane.cli("exec", "board", "--", "no-such-program", status=127).stderr
    plane.cli("exec", "board", "--", "sh", "-c", "kill -9 $$", status=137)
    assert "timeout" in plane.cli("exec", "board", "--timeout", "200ms", "--", "sleep", "600", status=124).stderr


def test_exec_dies_with_its_client(plane, agent):
    client = plane.spawn("exec", "board", "--", "sh", "-c", "echo $$; exec sleep 600", stdout=subprocess.PIPE)
    pid = int(client.stdout.readline())
    client.kill()
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))


def test_a_laptop_uses_the_same_api_over_pinned_tls(plane, agent, tmp_path):
    laptop = {"LIMPET_CONFIG_DIR": str(tmp_path / "laptop"), "LIMPET_TOKEN": plane.token}
    run([LIMPET, "login", plane.url, "--fingerprint", plane.fingerprint], laptop)
    del laptop["LIMPET_TOKEN"]
    assert run([LIMPET, "exec", "board", "--", "echo", "far"], laptop).stdout == "far\n"
    assert plane.request("GET", "/api/nodes", token=None)[0] == 401
    assert plane.request("GET", "/api/nodes", token=agent.config()["nodeKey"])[0] == 401


def test_state_is_private_and_never_printed(plane, agent):
    config = agent.config()
    for path in [*agent.home.iterdir(), plane.data_dir / "keys.json"]:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600, path
    shown = [agent.cli("status").stdout, agent.cli("status", "--json").stdout, agent.log(), plane.log()]
    shown += [plane.cli("node", "logs", "board").stdout, json.dumps(plane.node("board"))]
    for secret in [config["nodeKey"], config["encryptKeyPair"]["privateKey"]]:
        assert not any(secret in text for text in shown)


def test_demo_enrolls_this_machine_and_comes_back_on_another_port(tmp_path):
    env = {"LIMPET_DATA_DIR": str(tmp_path / "data"), "LIMPET_AGENT_RUN_DIR": str(tmp_path / "run")}
    with Owner(tmp_path, env | {"SHELL": "/bin/sh"}) as owner:
        try:
            for started in [1, 2]:
                owner.process = owner.popen([LIMPET, "demo", "--listen", f"127.0.0.1:{free_port()}"])
                eventually(lambda started=started: owner.log().count("Ctrl-C stops") == started)
                terminal = Terminal(owner, [LIMPET, "shell", "demo"])
                terminal.prompt()
                terminal.type("exit 4\r")
                assert terminal.exit_status() == 4
                assert len(json.loads(run([LIMPET, "nodes", "--json"], owner.env).stdout)) == 1
                assert owner.stop() == 0
        finally:
            end_listeners(tmp_path / "run")


def test_the_plane_keeps_its_keys_and_refuses_to_replace_them(tmp_path):
    with Plane(tmp_path) as plane:
        keys, fingerprint = plane.data_dir / "keys.json", plane.fingerprint
        assert "another plane" in plane.cli("serve", "--listen", "127.0.0.1:0", status=1).stderr
        plane.stop()
        whole = keys.read_bytes()
        keys.write_bytes(whole[:200])
        assert "restore it from a backup" in plane.cli("serve", *plane.options, status=1).stderr
        assert keys.read_bytes() == whole[:200]
        keys.unlink()
        assert "restore it from a backup" in plane.cli("serve", *plane.options, status=1).stderr
        keys.write_bytes(whole)
        plane.start()
        assert plane.fingerprint == fingerprint
