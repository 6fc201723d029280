"""Protocol 14's pane commands: one suite, run on the keeper and on tmux."""

import os
import re
import shutil
import signal
import uuid
from pathlib import Path

import pytest
from harness import eventually
from peer import Plane, frames
from peer.boards import Board, linked
from peer.crypto import b64, unb64

ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|[()].|[=>78])")
RAW_CAT = "stty raw -echo; printf ready; exec cat"


@pytest.fixture(params=["keeper", "tmux"])
def board(request):
    with linked("--panes", request.param, env={"AGENT_ONLY": "secret", "LANG": "C.UTF-8"}) as board:
        yield board


class Pane:
    def __init__(self, board, script, cwd="/", **changes):
        launch = frames.launch(script, cwd, **changes)
        self.board, self.id = board, launch["subshellId"]
        board.link.call("launch", **launch)

    def call(self, kind, **fields):
        return self.board.link.call(kind, subshellId=self.id, **fields)

    def log(self):
        return unb64(self.call("log_read", fromByte=0, maxBytes=10**9)["bytes_b64"])

    def wait_for(self, wanted):
        return eventually(lambda: wanted in (log := self.log()) and log)

    def screen(self, **fields):
        return [line.rstrip() for line in ESCAPES.sub("", self.call("capture", **fields)).rstrip().splitlines()]

    def probe(self):
        return self.board.link.call("probe", subshellIds=[self.id])[0]

    def tail(self, sub_id, start, until):
        """The bytes of the `output` events from `start`, which must follow on without gap or overlap."""
        data = b""
        while not data.endswith(until):
            event = self.board.link.expect("output", subshellId=self.id, subId=sub_id)
            chunk = unb64(event["data_b64"])
            assert (event["fromByte"], event["toByte"]) == (start + len(data), start + len(data) + len(chunk))
            assert 0 < len(chunk) <= 196_608
            data += chunk
        return data


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_argv_and_cwd_arrive_untouched(board, tmp_path):
    cwd = tmp_path / "a 'dir' #{pane_id};"
    cwd.mkdir()
    words = ["two words", "ends;", ";", "$HOME", "'\"\\", "#{pane_id}", "", "-x", "é😀", "a\nb", "x@@HARNESS_BINARY@@"]
    script = 'printf "<%s>" "$PWD" "$@" > said; echo done; exec sleep 600'
    Pane(board, "", cwd, argv=["@@HARNESS_BINARY@@", "-c", script, "sh", *words]).wait_for(b"done")
    assert (cwd / "said").read_text() == "".join(f"<{word}>" for word in [cwd, *words])


def test_the_environment_is_layered_on_nothing(board):
    mcp = board.data_dir / "mcp/pane.json"
    pane = Pane(
        board,
        "env; echo done; exec sleep 600",
        subshellEnv={"A": "pane;", "B": "pane", "C": "pane", "USER": "pane"},
        preset_env={"B": "preset", "C": "preset"},
        mcp={"path": str(mcp), "fileContent": '{"é": 1}', "env": {"C": "mcp"}},
    )
    env = dict(line.split("=", 1) for line in pane.wait_for(b"done").decode().splitlines()[:-1])
    assert [env[name] for name in ("A", "B", "C", "USER", "LANG")] == ["pane;", "preset", "mcp", "pane", "C.UTF-8"]
    assert env["TERM"] and env["PATH"]
    assert not {"AGENT_ONLY", "LIMPET_AGENT_HOME", "TMUX"} & env.keys()
    assert mcp.read_text() == '{"é": 1}'


def test_refused_launches_leave_nothing(board, tmp_path):
    def refusal(cwd="/", **changes):
        return board.link.refusal("launch", **frames.launch("exec sleep 600", cwd, **changes))

    assert refusal(resolve={"binaryName": "no-such-program"}, harnessId="mine") == "harness binary missing: mine"
    assert refusal(mcp={"path": f"{tmp_path}/mcp.json", "fileContent": ""}) == "mcp path refused"
    assert refusal(subshellEnv={"BAD NAME": ""})
    assert refusal(cwd=tmp_path / "missing")
    assert refusal(argv=[])
    assert board.relink().expect("subshells_report")["subshells"] == []


def test_a_second_launch_of_a_live_id_leaves_the_first_alone(board):
    pane = Pane(board, RAW_CAT)
    pane.wait_for(b"ready")
    assert board.link.refusal("launch", **frames.launch("true", "/", subshellId=pane.id))
    pane.call("input", data="still here")
    assert pane.wait_for(b"here") == b"readystill here"
    assert [row["alive"] for row in board.relink().expect("subshells_report")["subshells"]] == [True]


def test_a_panes_directory_becomes_writable(board, tmp_path):
    upload = {"path": f"{tmp_path}/work/upload", "chunk_b64": b64(b"x"), "chunk": 0, "eof": True}
    (tmp_path / "work").mkdir()
    assert board.link.refusal("write_file", **upload) == f"path refused: {upload['path']}"
    Pane(board, "exec sleep 600", tmp_path / "work")
    board.link.call("write_file", **upload)
    assert board.link.call("remove_paths", paths=[upload["path"]]) == {"removed": 1}


def test_input_is_literal_and_in_order(board):
    pane = Pane(board, RAW_CAT)
    pane.wait_for(b"ready")
    pieces = ["Enter", "C-c", "a;", ";", "\\;", "", "-l", "\x1b[A\x03\x00\x7f\r\n\t", "é😀", "#{pane_id}", "~ $x '\""]
    pieces += [f"{number}," for number in range(200)] + ["long" * 10_000, "end"]
    refs = [board.link.post({"type": "input", "subshellId": pane.id, "data": piece}) for piece in pieces]
    assert [board.link.expect("result") for _ in refs] == [{"type": "result", "ref": ref, "ok": True} for ref in refs]
    assert pane.wait_for(b"end") == ("ready" + "".join(pieces)).encode()


def test_a_pane_that_reads_nothing_does_not_block_the_queue(board):
    pane = Pane(board, "stty raw -echo; printf ready; exec sleep 600")
    pane.wait_for(b"ready")
    for _ in range(8):
        board.link.post({"type": "input", "subshellId": pane.id, "data": "x" * 100_000})
    assert board.link.call("ping") == "pong"
    pane.call("kill")


def test_a_keystroke_starts_no_process(board):
    pane = Pane(board, RAW_CAT)
    pane.wait_for(b"ready")
    pane.call("input", data="first")

    def faults_of_children():
        return int(Path(f"/proc/{board.process.pid}/stat").read_text().rpartition(") ")[2].split()[8])

    # Every finished child adds its page faults here. The exit watch may run one now and then.
    changes, last = 0, faults_of_children()
    for _ in range(100):
        pane.call("input", data="k")
        changes += last != (last := faults_of_children())
    assert changes < 20
    pane.wait_for(b"k" * 100)


def test_size_and_resize(board):
    assert Pane(board, "exec sleep 600").call("pane_size") == {"cols": 80, "rows": 24}
    assert Pane(board, "exec sleep 600", cols=100).call("pane_size") == {"cols": 80, "rows": 24}
    pane = Pane(board, "trap 'stty size' WINCH; stty size; while :; do sleep 0.05; done", cols=100, rows=30)
    assert pane.call("pane_size") == {"cols": 100, "rows": 30}
    pane.wait_for(b"30 100")
    pane.call("resize", cols=61, rows=17)
    assert pane.call("pane_size") == {"cols": 61, "rows": 17}
    pane.wait_for(b"17 61")


def test_an_absurd_size_harms_nothing(board):
    pane = Pane(board, RAW_CAT)
    pane.wait_for(b"ready")
    for cols, rows in [(65_535, 65_535), (2**40, 1), (1, 1)]:
        board.link.post({"type": "resize", "subshellId": pane.id, "cols": cols, "rows": rows})
        pane.call("input", data=f"😀é\r\n{cols}.")
        pane.wait_for(f"{cols}.".encode())
    pane.call("resize", cols=80, rows=24)
    assert pane.call("pane_size") == {"cols": 80, "rows": 24}


def test_capture_and_cursor(board):
    pane = Pane(board, r"printf 'gone\033[2J\033[Hone\r\n\033[31mtwo\033[m é\033[5;8H'; exec sleep 600")
    eventually(lambda: pane.call("pane_cursor") == {"x": 7, "y": 4})
    assert pane.screen() == ["one", "two é"]
    assert re.search(r"\x1b\[(\d+;)*31mtwo", pane.call("capture"))


def test_capture_reaches_into_history(board):
    pane = Pane(board, "seq 40; printf end; exec sleep 600", cols=40, rows=10)
    eventually(lambda: pane.screen()[-1:] == ["end"])
    assert pane.screen() == [*map(str, range(32, 41)), "end"]
    assert pane.screen(lines=5) == [*map(str, range(27, 41)), "end"]


def test_log_read(board):
    pane = Pane(board, r"printf '01234\377\000789'; exec sleep 600")
    pane.wait_for(b"789")
    assert pane.call("log_read", fromByte=3, maxBytes=4) == {"bytes_b64": b64(b"34\xff\0"), "next": 7, "size": 10}
    for start in (10, 99):
        assert pane.call("log_read", fromByte=start, maxBytes=4) == {"bytes_b64": "", "next": 10, "size": 10}


def test_tails(board):
    link, pane = board.link, Pane(board, RAW_CAT)
    pane.wait_for(b"ready")
    pane.call("tail_start", subId="a", fromByte=0)
    pane.call("tail_start", subId="b", fromByte=2)
    pane.call("input", data="1")
    assert (pane.tail("a", 0, b"1"), pane.tail("b", 2, b"1")) == (b"ready1", b"ady1")

    pane.call("tail_start", subId="a", fromByte=4)
    link.call("tail_stop", subId="b")
    link.call("tail_stop", subId="never started")
    pane.call("input", data="2")
    assert pane.tail("a", 4, b"2") == b"y12"
    assert link.pending("output") == []

    link = board.relink()
    pane.call("input", data="3")
    pane.wait_for(b"3")
    assert link.pending("output") == []


def test_a_tail_waits_for_its_pane_and_ends_with_the_last_words(board):
    pane_id = str(uuid.uuid4())
    board.link.call("tail_start", subshellId=pane_id, subId="early", fromByte=0)
    pane = Pane(board, "printf 'last words'; exit 7", subshellId=pane_id)
    assert board.link.expect("exit", subshellId=pane_id)["exitCode"] == 7
    assert any(event["type"] == "output" for event in board.link.backlog)
    assert pane.tail("early", 0, b"words") == b"last words"


def test_a_flood_stays_bounded_and_off_flash(board):
    stored = {path: path.stat().st_mtime_ns for path in board.stored_files()}
    pane = Pane(board, "yes 0123456789012345678901234567890123456789 | head -c 6000000; printf end; exec sleep 600")
    eventually(lambda: "end" in pane.call("capture"))
    size = eventually(lambda: (size := pane.call("log_read", fromByte=0, maxBytes=1)["size"]) == 6_146_344 and size)
    assert unb64(pane.call("log_read", fromByte=size - 3, maxBytes=9)["bytes_b64"]) == b"end"
    oldest = pane.call("log_read", fromByte=0, maxBytes=100)
    assert oldest["next"] - len(unb64(oldest["bytes_b64"])) > 0
    assert sum(path.stat().st_blocks * 512 for path in board.run_dir.rglob("*")) < 2_000_000
    assert {path: path.stat().st_mtime_ns for path in board.stored_files()} == stored


def test_prompt_deliver(board):
    slow = Pane(board, r"printf '\033[1m \033[m'; sleep 0.3; printf '> '; read line; echo got:$line; exec sleep 600")
    assert slow.call("prompt_deliver", text="hello;", settleTimeoutMs=20_000, pollMs=20.5) == {"promptDelivered": True}
    assert slow.wait_for(b"got:hello;").endswith(b"> hello;\r\ngot:hello;\r\n")
    blank = Pane(board, "exec sleep 600")
    assert blank.call("prompt_deliver", text="x", settleTimeoutMs=100, pollMs=20) == {"promptDelivered": False}
    assert blank.log() == b""


def test_commands_run_in_arrival_order_across_a_reconnect(board, tmp_path):
    pane = Pane(board, "while [ ! -e go ]; do sleep 0.02; done; printf '> '; exec cat > typed", tmp_path)
    slow = {"type": "prompt_deliver", "subshellId": pane.id, "text": "first", "settleTimeoutMs": 25_000, "pollMs": 20}
    board.link.post(slow)
    board.link.post({"type": "input", "subshellId": pane.id, "data": "second\r"})
    board.link.close()
    link = board.plane.accept()
    ref = link.post({"type": "input", "subshellId": pane.id, "data": "third\r"})
    (tmp_path / "go").touch()
    assert link.expect("result")["ref"] == ref
    eventually(lambda: (tmp_path / "typed").exists() and "third" in (tmp_path / "typed").read_text())
    assert (tmp_path / "typed").read_text() == "first\nsecond\nthird\n"


def test_probe(board):
    pane = Pane(board, r"printf '\033]2;a title\007shown'; exec sleep 600")
    eventually(lambda: pane.probe().get("command") == "sleep" and "shown" in pane.probe()["capture"])
    live, missing = board.link.call("probe", subshellIds=[pane.id, "ab"])
    assert (live["subshellId"], live["alive"], live["exitCode"], live["title"]) == (pane.id, True, None, "a title")
    assert missing == {"subshellId": "ab", "alive": False, "exitCode": None}


def test_a_probe_too_big_for_a_frame_leaves_out_every_capture(board):
    pane = Pane(board, "head -c 19000 /dev/zero | tr '\\0' x; printf end; exec sleep 600", cols=200, rows=100)
    eventually(lambda: "end" in pane.call("capture"))
    rows = board.link.call("probe", subshellIds=[pane.id] * 60)
    assert [(row["alive"], "capture" in row) for row in rows] == [(True, False)] * 60


def test_a_missing_pane(board):
    link, pane = board.link, {"subshellId": "ab"}
    assert link.call("kill", **pane) is None
    assert link.call("pane_size", **pane) is None
    assert link.call("pane_cursor", **pane) is None
    assert link.call("log_read", fromByte=5, maxBytes=5, **pane) == {"bytes_b64": "", "next": 0, "size": 0}
    assert link.call("prompt_deliver", text="x", settleTimeoutMs=50, pollMs=10, **pane) == {"promptDelivered": False}
    for kind, fields in {
        "terminate": {},
        "capture": {},
        "input": {"data": "x"},
        "resize": {"cols": 9, "rows": 9},
    }.items():
        assert link.refusal(kind, **pane, **fields)


@pytest.mark.parametrize("verb", ["terminate", "kill"])
def test_ending_a_pane_sends_no_exit(board, verb):
    pane = Pane(board, "echo $$ .; exec sleep 600")
    pid = int(pane.wait_for(b".").split()[0])
    pane.call(verb)
    eventually(lambda: not running(pid))
    assert pane.probe()["alive"] is False
    later = Pane(board, "exit 0")
    assert board.link.expect("exit")["subshellId"] == later.id
    assert board.link.pending("exit") == []


def test_a_natural_death_is_reported_once_and_then_forgotten(board):
    pane = Pane(board, "printf ready; read line; exit 42")
    pane.wait_for(b"ready")
    pane.call("input", data="\r")
    assert board.link.expect("exit", subshellId=pane.id)["exitCode"] == 42
    assert board.link.pending("exit") == []
    assert pane.probe()["alive"] is False
    assert board.relink().expect("subshells_report")["subshells"] == []
    Pane(board, "printf again; exec sleep 600", subshellId=pane.id).wait_for(b"again")


def test_panes_outlive_the_agent_and_the_report_tells_of_each(board, tmp_path):
    survivor = Pane(board, RAW_CAT, subshellId="bb")
    doomed = Pane(board, "echo $$ .; while [ ! -e go ]; do sleep 0.02; done; exit 9", tmp_path, subshellId="aa")
    pid = int(doomed.wait_for(b".").split()[0])
    survivor.wait_for(b"ready")
    board.process.kill()
    board.exit_status()
    (tmp_path / "go").touch()
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))
    assert board.restart().expect("subshells_report")["subshells"] == [
        {"subshellId": "aa", "alive": False, "exitCode": 9},
        {"subshellId": "bb", "alive": True, "exitCode": None},
    ]
    survivor.call("input", data="!")
    assert survivor.wait_for(b"!") == b"ready!"


def test_a_lost_keeper_or_tmux_server_is_an_exit_without_a_code(board):
    pane = Pane(board, "echo $PPID .; exec sleep 600")
    os.kill(int(pane.wait_for(b".").split()[0]), signal.SIGKILL)
    assert board.link.expect("exit", subshellId=pane.id)["exitCode"] is None


def test_programs_that_end_at_once_all_report_their_codes(board):
    for code in range(30):
        pane = Pane(board, f"exit {code}")
        assert board.link.expect("exit", subshellId=pane.id)["exitCode"] == code


def test_one_failed_tmux_probe_kills_nothing(tmp_path):
    calls, blip, wrapper = tmp_path / "calls", tmp_path / "blip", tmp_path / "tmux"
    wrapper.write_text(f'#!/bin/sh\nrm {blip} 2>&- && exit 1\necho >> {calls}\nexec {shutil.which("tmux")} "$@"\n')
    wrapper.chmod(0o755)
    with linked("--panes", "tmux", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}) as board:
        pane = Pane(board, "exec sleep 600")
        blip.touch()
        eventually(lambda: not blip.exists())
        before = calls.stat().st_size
        eventually(lambda: calls.stat().st_size > before)
        assert pane.probe()["alive"]
        assert board.link.pending("exit") == []


def test_tmux_is_looked_for_before_the_setup_key_is_spent(tmp_path):
    with Plane() as plane, Board(plane, {"PATH": str(tmp_path)}) as board:
        assert "tmux" in board.enroll("--panes", "tmux", status=1)
        assert plane.enrollments == []
        board.enroll()
