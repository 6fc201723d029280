"""Losing the VPS: spare addresses, backups and restores."""

import os
import stat

from fleet import Relay, member
from harness import Plane, eventually, free_port


def scheduled(folder):
    return sorted(path.name for path in folder.glob("scheduled-*.backup"))


def test_a_fleet_returns_to_a_restored_plane_at_its_second_address(tmp_path):
    first, second = free_port(), free_port()
    urls = [f"--public-url=https://127.0.0.1:{port}" for port in (first, second)]
    backup = tmp_path / "plane.backup"
    with Plane(tmp_path / "old", *urls, port=first) as old:
        boards = [old.add(name, "--tag", "site") for name in "abc"]
        token, nodes = old.token, [(node["id"], node["tags"]) for node in old.json("nodes")]
        boards[2].stop()
        old.wait_for("c", "offline")
        old.cli("exec", "c", "--queue", "7d", "--", "sh", "-c", f"echo ran >>{tmp_path}/ran")
        old.cli("backup", backup)
        assert stat.S_IMODE(backup.stat().st_mode) == 0o600
        boards[2].start()
        eventually((tmp_path / "ran").exists)
        old.kill()

        with Plane(tmp_path / "new", port=second, start=False) as new:
            assert new.json("restore", backup)["unknownCommands"] == 1
            new.start()
            new.cli("node", "wait", "--all", "--timeout", "100s")
            assert new.fingerprint == old.fingerprint
            assert [(node["id"], node["tags"]) for node in new.request("GET", "/api/nodes", token=token)[1]] == nodes
            assert new.json("job", "list")[0]["counts"]["unknown"] == 1
            assert new.cli("exec", "--tag", "site", "--queue", "1h", "--", "true").stdout == "== 3 ok: a, b, c\n"
            assert (tmp_path / "ran").read_text() == "ran\n"


def test_new_addresses_are_kept_only_if_the_board_connects_by_them(plane, agent, tmp_path):
    def urls():
        node = plane.node("board")
        return node["status"] == "online" and node["urls"]

    before = urls()
    with Plane(tmp_path / "stranger") as stranger:
        for port in (free_port(), stranger.port):
            refusal = plane.cli("node", "urls", "board", f"pinned://127.0.0.1:{port}", status=1).stderr
            assert "keeps its old ones" in refusal and urls() == before
    with Relay(plane.port) as relay:
        after = [f"pinned://127.0.0.1:{port}" for port in (free_port(), relay.port)]
        plane.cli("node", "urls", "board", *after)
        eventually(lambda: urls() == after)
        carried = relay.carried
        plane.cli("exec", "board", "--", "head", "-c", "50000", "/dev/zero")
        assert relay.carried > carried + 50000


def test_a_restore_refuses_a_bad_file_and_destroys_nothing(plane, tmp_path):
    plane.agent().cli("enroll", plane.join(), "--name", "early")
    plane.cli("backup", tmp_path)
    (backup,) = tmp_path.glob("limpet-*.backup")
    assert plane.request("GET", "/api/backup", token=member(plane, "ann", "early", "edit")[0])[0] == 403
    assert "cannot save" in plane.cli("backup", tmp_path / "absent/file", status=1).stderr
    plane.agent().cli("enroll", plane.join(), "--name", "late")
    assert "stop it first" in plane.cli("restore", backup, "--force", status=1).stderr
    plane.stop()
    assert "add --force" in plane.cli("restore", backup, status=1).stderr

    whole, before = backup.read_bytes(), sorted(os.listdir(plane.data_dir))
    for content, words in [
        (whole[:-1], "cut short"),
        (whole.replace(b"early", b"Early"), "damaged"),
        (whole.replace(b"backup 1", b"backup 2", 1), "newer limpet"),
        (b"", "not a file that"),
    ]:
        (tmp_path / "bad").write_bytes(content)
        assert words in plane.cli("restore", tmp_path / "bad", "--force", status=1).stderr
    assert sorted(os.listdir(plane.data_dir)) == before

    aside = plane.json("restore", backup, "--force")["setAside"]
    plane.start()
    assert [node["name"] for node in plane.json("nodes")] == ["early"]
    with Plane(tmp_path / "aside", env={"LIMPET_DATA_DIR": aside}) as kept:
        assert [node["name"] for node in kept.json("nodes")] == ["early", "late"]


def test_a_schedule_outlives_a_restart_keeps_the_newest_and_reports_failure(plane, tmp_path):
    folder = tmp_path / "backups"
    folder.write_text("in the way")
    assert "cannot write a backup" in plane.cli("backup", "--every", "1s", folder, status=1).stderr
    folder.unlink()
    plane.cli("backup", "--every", "1s", "--keep", "2", folder)
    plane.cli("backup", folder)
    plane.stop()
    early = scheduled(folder)
    plane.start()
    plane.agent().cli("enroll", plane.join(), "--name", "late")
    last = scheduled(folder)[-1]
    eventually(lambda: sum(name > last for name in scheduled(folder)) == 2 == len(scheduled(folder)))
    assert early and len(list(folder.glob("limpet-*.backup"))) == 1

    plane.stop()
    moved = folder.rename(tmp_path / "moved")
    folder.write_text("in the way")
    plane.start()
    eventually(lambda: "cannot write a backup" in plane.cli("backup", "--status", status=None).stderr)
    assert plane.json("backup", "--off")["dir"] is None
    with Plane(tmp_path / "new", start=False) as new:
        new.cli("restore", moved / scheduled(moved)[-1])
        new.start()
        assert new.node("late")
