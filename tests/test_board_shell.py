"""The main job on the boards' own processors: enroll over TLS, type into a shell, and come back to it."""

import pytest
from board import Board, emulated
from board.site import board_plane


def assert_full_screen_programs_redraw(plane, node, folder):
    first = plane.terminal("shell", node)
    first.prompt()
    first.type(f"cd {folder}; busybox vi notes\r")
    first.expect(lambda text: text.count("\n~") > 15)
    first.type("ifirst line\rsecond line\rthird line\x1b")
    first.expect(lambda text: "third line" in text and (first.screen.cursor.x, first.screen.cursor.y) == (9, 2))
    first.type("k0w")
    first.expect(lambda text: "2/3" in text and (first.screen.cursor.x, first.screen.cursor.y) == (7, 1))
    before = first.text()
    first.process.kill()

    (pane,) = plane.json("panes")
    second = plane.terminal("attach", pane["id"])
    second.expect(lambda text: text == before and (second.screen.cursor.x, second.screen.cursor.y) == (7, 1))
    second.type("D:wq\r")
    second.prompt()
    second.type("clear; tr ' \\n' '_|' <notes; echo\r")
    second.expect("first_line|second_|third_line|")

    # top will not draw again for ten minutes, so what the next terminal shows is the replay.
    second.type("busybox top -d 600\r")
    second.expect(lambda text: text.startswith("Mem:") and "COMMAND" in text)
    heading = second.text().split("COMMAND")[0]
    second.process.kill()
    third = plane.terminal("attach", pane["id"])
    third.expect(lambda text: text.startswith(heading))
    assert third.screen.buffer[3][2].reverse, "the column titles keep their attributes"
    third.type("q")
    third.prompt()
    third.type("exit 7\r")
    assert third.exit_status() == 7


def test_a_mips_kernel_with_64_mb_and_no_clock_serves_a_shell(tmp_path):
    with board_plane(tmp_path) as plane, Board(tmp_path, ports=[plane.port]) as board:
        assert "MIPS 24Kc" in board.sh("cat /proc/cpuinfo")
        assert board.sh("date +%Y; which tmux || echo no tmux") == "2000\nno tmux\n"
        join = plane.join()
        assert ",pinned://" in join
        board.sh(f"limpet-agent enroll {join} --name router")
        board.start_agent()
        node = plane.wait_for("router")
        assert (node["target"], node["profile"]) == ("mipsel-unknown-linux-musl", "limpet/1")
        assert plane.cli("exec", "router", "--", "uname", "-m").stdout == "mips\n"
        assert_full_screen_programs_redraw(plane, "router", "/tmp")
        assert board.sh("date +%Y") == "2000\n", "the agent never sets the clock"


@pytest.mark.parametrize("triple", ["mips-unknown-linux-musl", "armv7-unknown-linux-musleabihf"])
def test_the_same_under_user_mode_qemu(plane, tmp_path, triple):
    plane.add("board", program=emulated(triple, tmp_path))
    assert plane.node("board")["target"] == triple
    assert_full_screen_programs_redraw(plane, "board", tmp_path)
