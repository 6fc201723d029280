"""Our agent's answers to the commands that need no pane. Those that do are in test_panes.py."""

import json
import os

import pytest
from peer import Plane, frames
from peer.boards import linked
from peer.crypto import b64

STAMP = "2026-09-15T09:00:00.000Z"


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def write(link, path, data, chunk=0, eof=True):
    return link.call("write_file", path=str(path), chunk_b64=b64(data), chunk=chunk, eof=eof)


@pytest.fixture
def board():
    with linked() as board:
        yield board


def test_inventory_sends_its_event_first(board):
    link = board.link
    link.pending("inventory")
    link.call("inventory")
    assert [event["harnesses"] for event in link.backlog if event["type"] == "inventory"] == [[]]


@pytest.mark.parametrize("bad", ["../../../../x", "", "a" * 65, "g", "ab\n"])
def test_a_bad_pane_id_reaches_no_path(board, bad):
    for kind, fields in {
        "launch": frames.launch("true", "/"),
        "terminate": {},
        "kill": {},
        "prompt_deliver": {"text": "x", "settleTimeoutMs": 1, "pollMs": 1},
        "input": {"data": "x"},
        "resize": {"cols": 1, "rows": 1},
        "capture": {},
        "pane_size": {},
        "pane_cursor": {},
        "log_read": {"fromByte": 0, "maxBytes": 1},
        "tail_start": {"subId": "s", "fromByte": 0},
    }.items():
        assert board.link.refusal(kind, **fields | {"subshellId": bad}) == "invalid subshell id", kind
    assert board.link.refusal("probe", subshellIds=["ab", bad]) == "invalid subshell id"


def test_stat_dir_and_path_exists(board, tmp_path):
    link, odd = board.link, tmp_path / 'sp ace "é😀\\'
    odd.mkdir()
    (tmp_path / "link").symlink_to(odd)
    (tmp_path / "file").touch()
    assert link.call("stat_dir", path=f"{tmp_path}/link/") == {"path": str(odd), "isDirectory": True}
    assert link.refusal("stat_dir", path=f"{tmp_path}/none") == f"ENOENT: {tmp_path}/none"
    assert link.refusal("stat_dir", path=f"{tmp_path}/file") == f"ENOTDIR: {tmp_path}/file"
    for path, exists in {
        odd: True,
        tmp_path / "file": True,
        tmp_path / "none": False,
        ".": True,
        "a\0b": False,
    }.items():
        assert link.call("path_exists", path=str(path)) == {"exists": exists}


def test_fs_ls(board, tmp_path):
    link = board.link
    for name in ("plain", ".hidden"):
        (tmp_path / name).mkdir()
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to("plain")
    (tmp_path / "dangling").symlink_to("none")
    listing = link.call("fs_ls", path=str(tmp_path))
    listing["entries"].sort(key=lambda entry: entry["name"])
    assert listing == {
        "path": str(tmp_path),
        "parent": str(tmp_path.parent),
        "entries": [{"name": name, "path": f"{tmp_path}/{name}", "kind": "dir"} for name in ("link", "plain")],
        "truncated": False,
    }
    assert link.call("fs_ls", path=f"{tmp_path}/link")["path"] == f"{tmp_path}/plain"
    assert link.call("fs_ls", path=f"{tmp_path}/file")["entries"] == []
    assert link.call("fs_ls", path="/")["parent"] is None
    assert link.call("fs_ls", path="")["path"] == link.ready["homeDir"]
    for path, code in {"relative": "EINVAL", f"{tmp_path}/plain/..": "EINVAL", f"{tmp_path}/none": "ENOENT"}.items():
        assert link.refusal("fs_ls", path=path) == f"{code}: {path}"


def test_fs_ls_stops_at_a_thousand(board, tmp_path):
    for number in range(1000):
        (tmp_path / str(number)).mkdir()
    assert board.link.call("fs_ls", path=str(tmp_path))["truncated"] is False
    (tmp_path / "one more").mkdir()
    listing = board.link.call("fs_ls", path=str(tmp_path))
    assert (len(listing["entries"]), listing["truncated"]) == (1000, True)


def test_an_answer_too_big_for_a_frame_is_an_error(board, tmp_path):
    deep = tmp_path.joinpath(*["d" * 250] * 6)
    for number in range(800):
        (deep / str(number)).mkdir(parents=True)
    assert board.link.refusal("fs_ls", path=str(deep))
    assert board.link.call("ping") == "pong"


def test_write_file_in_chunks_across_a_reconnect(board):
    target, chunk = board.data_dir / "new/dir/upload", os.urandom(524_288)
    part = target.with_name(".upload.part")
    write(board.link, target, b"a false start", eof=False)
    assert write(board.link, target, chunk, eof=False) == {"path": str(target), "received": len(chunk)}
    assert (part.exists(), target.exists()) == (True, False)
    link = board.relink()
    error = link.refusal("write_file", path=str(target), chunk_b64="", chunk=2, eof=True)
    assert error == "write_file chunk 2 has no open stream"
    assert write(link, target, b"end", chunk=1)["received"] == len(chunk) + 3
    assert (target.read_bytes(), target.stat().st_mode & 0o777, part.exists()) == (chunk + b"end", 0o600, False)
    error = link.refusal("write_file", path=str(target), chunk_b64="", chunk=2, eof=True)
    assert error == "write_file chunk 2 has no open stream"
    assert write(link, target, b"")["received"] == 0
    assert target.read_bytes() == b""


def test_writes_and_removals_stay_under_the_roots(board, tmp_path):
    link, data, outside = board.link, board.data_dir, tmp_path / "outside"
    outside.mkdir()
    (outside / "file").write_text("kept")
    (data / "inside").touch()
    (data / "door").symlink_to(outside)
    (data / "last").symlink_to(data / "inside")
    for path in [
        f"{outside}/file",
        f"{data}/door/file",
        f"{data}/door/new/file",
        f"{data}/last",
        f"{data}/sub/../inside",
        f"{data}-sibling/file",
        "relative",
        str(board.config_path),
    ]:
        assert link.refusal("write_file", path=path, chunk_b64="", chunk=0, eof=True) == f"path refused: {path}"
        assert link.refusal("remove_paths", paths=[f"{data}/inside", path]) == f"path refused: {path}"
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("file", "kept")]
    (data / "dir").mkdir()
    assert link.call("remove_paths", paths=[f"{data}/inside", f"{data}/missing", f"{data}/dir"]) == {"removed": 1}
    assert (data / "dir").exists()


def test_a_planted_link_does_not_carry_an_upload_outside(board, tmp_path):
    link, data, precious = board.link, board.data_dir, tmp_path / "precious"
    precious.write_text("kept")
    (data / ".first.part").symlink_to(precious)
    link.post({"type": "write_file", "path": f"{data}/first", "chunk_b64": b64(b"x"), "chunk": 0, "eof": True})
    write(link, data / "second", b"x", eof=False)
    (data / "second").symlink_to(precious)
    error = link.refusal("write_file", path=f"{data}/second", chunk_b64="", chunk=1, eof=True)
    assert error == f"path refused: {data}/second"
    assert precious.read_text() == "kept"


def test_allowed_dirs_are_tidied(board):
    dirs = [" /srv//b/ ", "/srv/b/nested", "/srv/a", "/srv/a", "/srv/ab", "relative", "/x/../y", "/x/./y", ""]
    assert board.link.call("set_allowed_dirs", dirs=dirs) == {"dirs": ["/srv/a", "/srv/ab", "/srv/b"]}
    many = [f"/d{number:03}" for number in range(70)]
    assert board.link.call("set_allowed_dirs", dirs=many[::-1]) == {"dirs": many[:64]}
    assert board.link.call("set_allowed_dirs", dirs=["/a", "/"]) == {"dirs": ["/"]}
    assert board.link.call("set_allowed_dirs", dirs=[]) == {"dirs": []}


def test_allowed_dirs_gate_launches_but_not_probes(board, tmp_path):
    allowed = tmp_path / "allowed"
    (allowed / "sub").mkdir(parents=True)
    (allowed / "door").symlink_to("/usr")
    board.link.call("set_allowed_dirs", dirs=[str(allowed)])
    link = board.restart()
    for cwd in (tmp_path, allowed / "door", allowed / "door/bin", allowed / "sub/..", f"{allowed}-sibling"):
        error = link.refusal("launch", **frames.launch("true", cwd))
        assert error == f"directory is outside this node's allowed directories: {cwd}"
    link.call("launch", **frames.launch("true", allowed / "sub"))
    assert link.call("stat_dir", path="/usr")["isDirectory"]


def test_settings_that_do_not_change_are_not_written_again(board):
    def stored():
        board.link.call("set_allowed_dirs", dirs=["/srv"])
        board.link.call("set_maintenance", on=False, changedAt=STAMP)
        board.link.call("set_log_level", debug=True)
        return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in board.stored_files()}

    assert stored() == stored()


def test_maintenance_from_the_plane(board):
    assert board.link.call("set_maintenance", on=True, changedAt=STAMP) is None
    assert board.link.pending("maintenance") == []
    link = board.restart()
    assert link.ready["maintenance"] == {"on": True, "changedAt": STAMP}
    assert link.refusal("launch", **frames.launch("true", "/")) == "in maintenance"
    assert {"type": "maintenance", "on": True, "changedAt": STAMP} in link.backlog
    link.call("set_maintenance", on=False, changedAt=STAMP)
    link.call("launch", **frames.launch("true", "/"))


def test_maintenance_from_the_board(board):
    board.cli("maintenance", "on")
    assert board.link.expect("maintenance")["on"] is True
    assert board.link.refusal("launch", **frames.launch("true", "/")) == "in maintenance"
    board.cli("maintenance", "off")
    board.link.call("launch", **frames.launch("true", "/"))
    board.link.expect("maintenance", on=False)


def test_an_unreadable_maintenance_file_means_on(board):
    board.link.call("set_maintenance", on=False, changedAt=STAMP)
    [path] = [path for path in board.stored_files() if path.name == "maintenance.json"]
    path.write_text("{damaged")
    os.utime(path, (1_700_000_000, 1_700_000_000))
    assert board.restart().ready["maintenance"] == {"on": True, "changedAt": "2023-11-14T22:13:20.000Z"}


def test_service_refusals(board):
    assert board.link.refusal("service", verb="restart", force=True) == "not supervised"
    for verb in ("start", "stop"):
        assert board.link.refusal("service", verb=verb) == "no service definition"


def test_updates_frozen_shape_is_parsed(board):
    least = {"version": "9.0.0", "url": board.plane.url + "/api/downloads/node/linux-x64", "sha256": "0" * 64}
    for fields in (least, least | {"force": True, "manifest": b64(b"{}"), "manifestSig": "untrusted comment:"}):
        assert board.link.refusal("update", **fields)
        assert board.link.pending("error") == []


def test_agent_log_read(board):
    board.link.close(4410, "a reason for the log")
    link = board.plane.accept()
    whole = link.call("agent_log_read", fromByte=0, maxBytes=10**9)
    assert (whole["nextByte"], whole["size"], whole["truncated"]) == (
        len(whole["text"].encode()),
        whole["nextByte"],
        False,
    )
    lines = [json.loads(line) for line in whole["text"].splitlines()]
    assert all(line.keys() >= {"timestamp", "level", "message"} for line in lines)
    assert any("a reason for the log" in line["message"] for line in lines)
    part = link.call("agent_log_read", fromByte=2, maxBytes=5)
    assert (part["text"], part["nextByte"]) == (whole["text"][2:7], 7)
    beyond = link.call("agent_log_read", fromByte=10**9, maxBytes=5)
    assert (beyond["text"], beyond["nextByte"], beyond["truncated"]) == ("", 0, True)


def test_the_log_is_bounded(board):
    for _ in range(30):
        for _ in range(100):
            board.link.send({"jws": ""})
        board.link.pending("error")
    assert 0 < board.link.call("agent_log_read", fromByte=0, maxBytes=1)["size"] <= 204_800
    assert len(board.log().splitlines()) > 3000


def test_the_environment_fixes_the_log_level():
    with linked(env={"LIMPET_DEBUG_LOGGING": "1"}) as board:
        assert board.link.ready["runtime"]["logging"] == {"debug": True, "source": "process env"}
        assert "LIMPET_DEBUG_LOGGING" in board.link.refusal("set_log_level", debug=False)


def test_set_log_level_is_stored(board):
    assert board.link.ready["runtime"]["logging"] == {"debug": False, "source": "default"}
    assert board.link.call("set_log_level", debug=True) is True
    assert board.restart().ready["runtime"]["logging"] == {"debug": True, "source": "setting"}


def test_set_server_url_keeps_the_identity(board):
    for url in ("ftp://127.0.0.1", "127.0.0.1"):
        assert board.link.refusal("set_server_url", url=url)
    old = board.plane
    with Plane(prefix="/moved") as new:
        for fact in ("signing_key", "static", "node_id", "node_key", "pin"):
            setattr(new, fact, getattr(old, fact))
        assert board.link.call("set_server_url", url=new.url + "/") == new.url
        board.plane = new
        assert board.restart().call("ping") == "pong"
        assert new.upgrades[-1][0] == "/moved/ws/node"


def test_detect(tmp_path):
    home = tmp_path / "user"
    on_path = script(tmp_path / "bin/tool", 'echo "  tool $1 1.2  "')
    known = script(home / ".local/known", "head -c 9000 /dev/zero | tr '\\0' v")
    chosen = script(home / "chosen", "echo chosen")
    hung = script(tmp_path / "bin/hung", "exec sleep 60")
    env = {"HOME": str(home), "PATH": f"{tmp_path}/bin:{os.defpath}", "SET": "a value"}
    env |= {"TILDE": "~/chosen", "BROKEN": "/no/such/tool", "BARE": "chosen"}
    cases = [
        ("tool", "", {"installed": True, "binaryPath": on_path, "rawVersion": "tool --version 1.2"}),
        ("tool", "TILDE", {"installed": True, "binaryPath": chosen, "rawVersion": "chosen"}),
        ("tool", "BARE", {"installed": True, "binaryPath": on_path, "rawVersion": "tool --version 1.2"}),
        ("tool", "BROKEN", {"installed": False, "reason": "override-invalid"}),
        ("hung", "", {"installed": True, "binaryPath": hung}),
        ("absent", "UNSET", {"installed": False, "reason": "not-on-path"}),
        ("", "", {"installed": False, "reason": "no-binary"}),
        ("known", "", {"installed": True, "binaryPath": known, "rawVersion": "v" * 4096}),
    ]
    specs = [
        {"id": str(index), "binaryName": name, "envOverride": override, "knownPaths": [f".local/{name}"]}
        for index, (name, override, _) in enumerate(cases)
    ]
    with linked(env=env) as board:
        assert board.link.call("detect", specs=specs, envNames=["SET", "UNSET"]) == {
            "results": [{"harnessId": str(index)} | found for index, (*_, found) in enumerate(cases)],
            "env": {"SET": "a value"},
        }
