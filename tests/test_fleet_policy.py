"""The board has the last word. The plane here is the test's own, which signs whatever it likes."""

import re

import pytest
from fleet import serving
from harness import ROOT, eventually
from peer import frames
from peer.boards import linked

CLASSES = ["terminal", "exec", "files", "forward", "service", "update", "ssh"]
REFUSAL = "refused by the board's policy"
PANE = {"subshellId": "ab"}


def commands(board, port):
    """Every command by its class. Where one can leave a mark, it leaves it in the data directory."""
    marks, plane = board.data_dir, board.plane
    (marks / "program").write_text(f"#!/bin/sh\ntouch {marks}/detect\n")
    (marks / "program").chmod(0o755)
    (marks / "removable").touch()
    spec = {"id": "x", "binaryName": "program", "envOverride": "PROGRAM", "knownPaths": []}
    return {
        "terminal": {
            "launch": frames.launch(f"touch {marks}/launch", marks),
            "terminate": PANE,
            "kill": PANE,
            "prompt_deliver": PANE | {"text": "x", "settleTimeoutMs": 1, "pollMs": 1},
            "input": PANE | {"data": "x"},
            "resize": PANE | {"cols": 1, "rows": 1},
            "capture": PANE,
            "pane_size": PANE,
            "pane_cursor": PANE,
            "log_read": PANE | {"fromByte": 0, "maxBytes": 1},
            "tail_start": PANE | {"subId": "s", "fromByte": 0},
            "tail_stop": {"subId": "s"},
            "probe": {"subshellIds": []},
            "detect": {"specs": [spec], "envNames": []},
            "open_pane": PANE | {"stream": 1},
        },
        "exec": {"open_exec": {"stream": 2, "argv": ["touch", f"{marks}/open_exec"]}},
        "files": {
            "open_get": {"stream": 3, "path": f"{marks}/program", "recursive": False},
            "open_put": {"stream": 4, "path": f"{marks}/open_put", "transfer": 1},
            "write_file": {"path": f"{marks}/write_file", "chunk_b64": "", "chunk": 0, "eof": True},
            "remove_paths": {"paths": [f"{marks}/removable"]},
        }
        | {name: {"path": str(marks)} for name in ["list_files", "fs_ls", "stat_dir", "path_exists"]},
        "forward": {"open_tcp": {"stream": 5, "host": "127.0.0.1", "port": port}},
        "ssh": {"open_ssh": {"stream": 6, "request": "{}"}},
        "update": {"update": {"version": "99.0.0", "url": f"{plane.url}/agent", "sha256": "0" * 64}},
        "service": {
            "service": {"verb": "restart"},
            "agent_log_read": {"fromByte": 0, "maxBytes": 1},
            "set_allowed_dirs": {"dirs": []},
            "set_log_level": {"debug": False},
            "set_maintenance": {"on": False, "changedAt": "2026-09-15T09:00:00.000Z"},
            "set_server_url": {"url": plane.url},
            "set_server_urls": {"urls": [plane.url]},
        },
        # `rekey` has opened this link. The last of these ends it.
        "always": {"ping": {}, "inventory": {}, "rotate_key": {"nodeKey": plane.node_key}},
    }


@pytest.mark.parametrize("policy", [*CLASSES, "ssh,update"])
def test_every_command_needs_its_class(policy):
    allowed, dialed = [*policy.split(","), "always"], []
    with linked(join=True) as board, serving(dialed.append) as port:
        board.stop()
        board.cli("policy", "set", policy)
        board.env["PROGRAM"] = str(board.data_dir / "program")
        board.start()
        link, table = board.accept(), commands(board, port)
        known = re.findall(r'^ {8}[A-Z]\w+ "(\w+)" \{', (ROOT / "wire-nostd/src/command.rs").read_text(), re.MULTILINE)
        assert sorted(known) == sorted(["rekey", *(name for members in table.values() for name in members)])
        before, stored = {path.name for path in board.data_dir.iterdir()}, (board.home / "policy.json").read_bytes()

        for its_class, members in table.items():
            for name, fields in members.items():
                error = link.expect("result", ref=link.post({"type": name} | fields)).get("error", "")
                assert error.startswith(REFUSAL) == (its_class not in allowed) and error != "unsupported", (name, error)

        marks = {"terminal": {"launch", "detect"}, "exec": {"open_exec"}, "files": {"write_file", "removable"}}

        def changed():
            return before ^ {path.name for path in board.data_dir.iterdir()}

        if policy in marks:
            eventually(lambda: changed() >= marks[policy])
        elif policy == "forward":
            eventually(lambda: dialed)
        else:
            assert (changed(), dialed) == (set(), [])
        assert (board.home / "policy.json").read_bytes() == stored


def test_the_operator_is_told_why_a_locked_board_does_nothing(plane, agent, tmp_path):
    agent.cli("policy", "set", "ssh,update")
    eventually(lambda: (node := plane.node("board"))["policy"] == ["update", "ssh"] and node["status"] == "online")
    mark = tmp_path / "mark"
    for words in [
        ["exec", "board", "--", "touch", mark],
        ["exec", "--all", "--detach", "--undo", f"touch {mark}", "--undo-after", "1ms", "--", "touch", mark],
        ["cp", __file__, f"board:{mark}"],
        ["cp", f"board:{__file__}", mark],
        ["stdio", "board", f"127.0.0.1:{plane.port}"],
        ["shell", "board"],
    ]:
        done = plane.cli(*words, status=1)
        assert REFUSAL in done.stdout + done.stderr, words
    assert not mark.exists() and not list(agent.home.glob("undo-*"))
