"""`limpet cp` and the file routes. link/src/transfer/tests.rs has the senders that break the rules."""

import os
import random
import signal
import socket
import stat
import subprocess
from pathlib import Path

import pytest
from fleet import Relay, behind, member
from harness import AGENT, eventually, trusting

MB = 1 << 20


@pytest.fixture
def here(tmp_path):
    (tmp_path / "here").mkdir()
    return tmp_path / "here"


@pytest.fixture
def there(tmp_path):
    (tmp_path / "there").mkdir()
    return tmp_path / "there"


def noise(path, size):
    path.write_bytes(random.Random(size).randbytes(size))
    return path


def snapshot(root):
    """Every path below root, with its mode and its contents or target."""

    def describe(path):
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        return path.lstat().st_mode, content

    return {path.relative_to(root): describe(path) for path in root.rglob("*")}


def make_tree(root, files=3):
    (root / "deep/er/empty").mkdir(parents=True)
    for number in range(files):
        (root / "deep" / f"{number}.conf").write_text(str(number) * (number % 7))
    noise(root / "deep/er/large", 300_000).chmod(0o750)
    (root / os.fsdecode(b"odd \n\xff name")).write_text("odd")
    (root / "link").symlink_to("deep/er/large")
    (root / "dangling").symlink_to("/nowhere")
    return root


def ends(direction, source, target):
    """The two arguments of a copy to or from the board."""
    return [source, f"board:{target}"] if direction == "up" else [f"board:{source}", target]


both_ways = pytest.mark.parametrize("direction", ["up", "down"])


@both_ways
def test_a_file_is_replaced_whole_and_keeps_its_mode(plane, agent, here, there, direction):
    source, target = noise(here / "file", 3 * MB + 1), there / "file"
    source.chmod(0o751)
    assert plane.cli("cp", *ends(direction, source, there)).stdout == ""
    assert snapshot(there) == snapshot(here)

    target.chmod(0o600)
    (there / "alias").symlink_to("file")
    with target.open("rb") as reader:
        source.write_text("new")
        plane.cli("cp", *ends(direction, source, there / "alias"))
        assert len(reader.read()) == 3 * MB + 1
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ("new", 0o600)
    assert (there / "alias").is_symlink() and len(os.listdir(there)) == 2


@both_ways
def test_a_tree_is_copied_or_merged_as_cp_would(plane, agent, here, there, direction):
    tree = make_tree(here / "tree", files=1000)
    wanted = snapshot(tree)
    os.mkfifo(tree / "pipe")
    plane.cli("cp", "-r", *ends(direction, tree, there / "copy"))
    assert snapshot(there / "copy") == wanted
    plane.cli("cp", "-r", *ends(direction, f"{tree}/", there))
    assert snapshot(there / "tree") == wanted

    (there / "copy/deep/1.conf").write_text("stale")
    (there / "copy/extra").touch()
    plane.cli("cp", "-r", *ends(direction, f"{tree}/.", there / "copy"))
    (there / "copy/extra").unlink()
    assert snapshot(there / "copy") == wanted


def test_paths_start_at_home_and_several_sources_need_a_directory(plane, agent, here):
    one, two = noise(here / "one", 1), noise(here / "a:b", 0)
    plane.cli("cp", one, two, "board:")
    assert (agent.folder / "a:b").read_bytes() == b""
    plane.cli("cp", "board:~/one", here / "back")
    assert (here / "back").read_bytes() == one.read_bytes()
    assert "not a directory" in plane.cli("cp", "-r", here, two, "board:absent", status=1).stderr
    assert "not a directory" in plane.cli("cp", "board:one", "board:a:b", here / "absent", status=1).stderr


def test_files_that_misstate_their_size_arrive_whole(plane, agent, here):
    for path in map(Path, ["/proc/version", "/sys/class/net/lo/address"]):
        plane.cli("cp", f"board:{path}", here)
        assert (here / path.name).read_bytes() == path.read_bytes() != b""
        assert plane.request("GET", f"/api/nodes/board/file?path={path}") == (200, path.read_bytes())


@both_ways
def test_each_mistake_is_named_and_changes_nothing(plane, agent, here, there, direction):
    file = noise(here / "file", 10)
    os.mkfifo(there / "pipe")
    (there / "here").symlink_to(here)
    before = snapshot(there)
    for options, source, target, words in [
        ([], here / "absent", there, "No such file"),
        ([], here, there, "add -r"),
        ([], there / "pipe", there / "new", "not a file"),
        ([], file, there / "absent/file", "No such file"),
        ([], file, f"{there}/absent/", "not a directory"),
        ([], file, there / "pipe", "not a regular file"),
        (["-r"], here, there, "in the way"),
    ]:
        (line,) = plane.cli("cp", *options, *ends(direction, source, target), status=1).stderr.splitlines()
        assert words in line
    assert snapshot(there) == before and os.listdir(here) == ["file"]
    assert 'did you mean "board"' in plane.cli("cp", file, "bord:", status=1).stderr
    for wrong in [[file, there], [file, ":/tmp"], ["--all", file, "board:"], [file]]:
        plane.cli("cp", *wrong, status=2)


def test_a_copy_that_cannot_fit_is_refused_before_it_is_sent(plane, here, there):
    with Relay(plane.port) as relay:
        agent = behind(relay, plane)
        agent.stop()
        plane.wait_for("board", "offline")
        small = f"mount -t tmpfs -o size=1m none {there} && exec {AGENT} run"
        agent.popen(["unshare", "--map-root-user", "--mount", "sh", "-c", small])
        plane.wait_for("board")
        before = relay.carried
        refusal = plane.cli("cp", noise(here / "file", 2 * MB), f"board:{there}", status=1).stderr
        assert "needs 2048 KiB and 1024 KiB are free" in refusal and relay.carried - before < 20_000


@both_ways
@pytest.mark.parametrize("victim", ["link", "plane"])
def test_a_copy_resumes_where_it_broke_off(plane, here, there, direction, victim):
    noise(make_tree(here / "tree") / "image", 8 * MB)
    with Relay(plane.port) as relay:
        behind(relay, plane)
        relay.hold_after(6 * MB)
        terminal = plane.terminal("cp", "-r", *ends(direction, here / "tree", there))
        eventually(relay.is_held.is_set)
        eventually(lambda: sum(path.lstat().st_size for path in there.rglob("*")) > 5 * MB)
        terminal.expect("of 8.3M")
        assert not (there / "tree").exists()
        if victim == "plane":
            plane.kill()
            terminal.expect("waiting for a lost link")
            plane.start()
        relay.cut()
        assert terminal.exit_status() == 0 and terminal.text().strip() == ""
        assert snapshot(there) == snapshot(here) and relay.carried < 10 * MB


@both_ways
def test_a_cancel_leaves_nothing_behind(plane, here, there, direction):
    with (here / "file").open("wb") as sparse:
        sparse.truncate(400 * MB)
    (there / "file").write_text("old")
    with Relay(plane.port) as relay:
        behind(relay, plane)
        for arguments in [ends(direction, here / "file", there), ["-r", *ends(direction, here, there)]]:
            relay.hold_after(MB)
            client = plane.spawn("cp", *arguments, stderr=subprocess.PIPE, text=True)
            eventually(lambda: relay.is_held.is_set() and len(os.listdir(there)) == 2)
            client.send_signal(signal.SIGINT)
            relay.release()
            assert "cancelled" in client.communicate()[1] and client.returncode == 1
            assert os.listdir(there) == ["file"] and (there / "file").read_text() == "old"
            plane.cli("exec", "board", "--", "true")


def test_what_a_killed_agent_left_is_removed_by_the_next_copy(plane, here, there):
    with Relay(plane.port) as relay:
        agent = behind(relay, plane)
        relay.hold_after(MB)
        client = plane.spawn("cp", noise(here / "file", 4 * MB), f"board:{there}")
        eventually(lambda: any(path.stat().st_size for path in there.iterdir()))
        agent.kill()
        relay.cut()
        agent.start()
        assert client.wait(60) == 0 and snapshot(there) == snapshot(here)


def test_a_copy_gives_up_on_a_node_that_stays_away(plane, here, there):
    with Relay(plane.port) as relay:
        agent = behind(relay, plane)
        relay.hold_after(MB)
        arguments = ["cp", "--retry", "1s", f"board:{noise(there / 'file', 4 * MB)}", here]
        client = plane.spawn(*arguments, stderr=subprocess.PIPE, text=True)
        eventually(lambda: os.listdir(here))
        agent.kill()
        relay.cut()
        assert "gave up" in client.communicate()[1] and os.listdir(here) == []


def test_a_whole_tag_is_served_and_gathered(plane, here):
    boards = [plane.add(name, "--tag", "site") for name in ["one", "../../two", "away"]]
    other = plane.add("other")
    boards[2].stop()
    plane.wait_for("away", "offline")
    results = plane.json("cp", "--tag", "site", noise(here / "file", MB), ":file", status=1)
    assert {it["node"]: it["outcome"] for it in results} == {"one": "ok", "../../two": "ok", "away": "offline"}
    assert not (other.folder / "file").exists()

    (boards[0].folder / "file").write_text("one's own")
    summary = plane.cli("cp", "--tag", "site", ":file", here / "saved", status=1).stdout
    assert summary.startswith("== 2 ok: ../../two, one\n== 1 offline")
    assert sorted(os.listdir(here / "saved")) == ["one", "two"]
    assert (here / "saved/one/file").read_text() == "one's own"
    assert (here / "saved/two/file").read_bytes() == (here / "file").read_bytes()


def test_a_tree_goes_from_one_board_to_another(plane, agent):
    other = plane.add("other")
    tree = make_tree(agent.folder / "tree")
    plane.cli("cp", "-r", "board:tree", "other:")
    assert snapshot(other.folder / "tree") == snapshot(tree)
    assert "add -r" in plane.cli("cp", "board:tree", "other:again", status=1).stderr


def test_memory_does_not_grow_with_the_file(plane, agent, here, there):
    def peak(process):
        return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    with (here / "file").open("wb") as sparse:
        sparse.truncate(40 * MB)
    before = peak(agent.process), peak(plane.process)
    plane.cli("cp", here / "file", f"board:{there}")
    plane.cli("cp", f"board:{there}/file", here / "back")
    assert (here / "back").stat().st_size == 40 * MB
    assert peak(agent.process) - before[0] < 8 * MB and peak(plane.process) - before[1] < 32 * MB
    (there / "file").unlink()
    (here / "back").unlink()


def test_a_browser_lists_uploads_and_downloads(plane, agent, there):
    route, content = f"/api/nodes/board/file?path={there}/new", random.Random(1).randbytes(3 * MB)
    assert plane.request("PUT", route, content) == (200, {"bytes": len(content)})
    assert plane.request("GET", route) == (200, content)
    assert plane.request("PUT", route + "-empty", b"") == (200, {"bytes": 0})
    assert plane.request("GET", route + "-empty") == (200, b"")
    (there / "dir").mkdir()
    listing = plane.request("GET", f"/api/nodes/board/files?path={there}")[1]
    entries = {entry["name"]: entry for entry in listing["entries"]}
    assert (listing["parent"], entries["dir"]["kind"]) == (str(there.parent), "dir")
    assert (entries["new"]["size"], entries["new"]["mode"]) == (len(content), 0o644)
    for method, path in [("GET", "absent"), ("GET", "dir"), ("PUT", "dir"), ("PUT", "absent/file")]:
        body = b"x" if method == "PUT" else None
        status, error = plane.request(method, f"/api/nodes/board/file?path={there}/{path}", body)
        assert status == 409 and str(there) in error["message"]
    viewer, _ = member(plane, "ann", "board", "view")
    assert [plane.request(method, route, b"", viewer)[0] for method in ["GET", "PUT"]] == [403, 403]


def test_an_upload_that_breaks_off_keeps_the_old_file(plane, agent, there):
    (there / "file").write_text("old")
    head = f"PUT /api/nodes/board/file?path={there}/file HTTP/1.1\r\nhost: 127.0.0.1:{plane.port}\r\n"
    with trusting().wrap_socket(socket.create_connection(("127.0.0.1", plane.port))) as browser:
        browser.sendall(f"{head}authorization: Bearer {plane.token}\r\ncontent-length: 100\r\n\r\nhalf".encode())
        eventually(lambda: len(os.listdir(there)) == 2)
    eventually(lambda: os.listdir(there) == ["file"])
    assert (there / "file").read_text() == "old"
