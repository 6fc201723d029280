"""Wrong clocks and old kernels, on the emulated MIPS router, and a kernel that has no randomness yet."""

import re
import time

from board import Board
from field import (
    assert_answers,
    assert_usable,
    distant_plane,
    next_link,
    open_shell,
    set_heartbeat,
    static_agent,
    wrapper,
)
from harness import eventually

# What Linux 4.4 lacks, of all that a program might try.
NEWER_CALLS = "/time64,statx,clone3,close_range,epoll_pwait2,faccessat2,openat2,pidfd_open,pidfd_send_signal"


def test_the_clock_says_1970_then_jumps_and_passes_2038(tmp_path):
    with distant_plane(tmp_path) as plane, Board(tmp_path, ports=[plane.port]) as board:
        # BusyBox could not stat a file that was last read after 2038.
        board.sh("mount -o remount,noatime / && date -s @1000")
        board.sh(f"limpet-agent enroll {plane.join()} --name board", timeout=120)
        pid = board.start_agent()
        before = plane.wait_for("board")
        terminal = open_shell(plane)
        # BusyBox cannot set a time past 2038 here, so the last jump stops just short, and the kernel runs on.
        for seconds in (int(time.time()), 10**9, 2**31 - 1):
            board.sh(f"date -s @{seconds}")
            assert_answers(terminal)
            assert plane.cli("exec", "board", "--", "echo", "ran").stdout == "ran\n"
        eventually(lambda: past_2038(board))
        assert_usable(plane)
        assert plane.node("board")["connectedAt"] == before["connectedAt"]

        board.sh(f"kill -9 {pid}")
        board.sh(f"limpet-agent enroll {plane.join()} --name later --force", timeout=120)
        board.start_agent()
        plane.wait_for("later")
        assert_usable(plane, "later")
        assert past_2038(board), "the agent must never set the clock"


def past_2038(board):
    return sum(map(int, board.sh("sed -n 's/^btime //p' /proc/stat; cut -d. -f1 /proc/uptime").split())) > 2**31


def test_an_old_kernel_answers_enosys(tmp_path):
    old = f"strace -f --seccomp-bpf -A -o /tmp/trace -e trace={NEWER_CALLS} -e inject={NEWER_CALLS}:error=ENOSYS"
    with (
        distant_plane(tmp_path) as plane,
        Board(tmp_path, ports=[plane.port], packages=["strace", "libc6"]) as board,
    ):
        board.sh(f"{old} limpet-agent enroll {plane.join()} --name board", timeout=120)
        board.sh(f"setsid {old} limpet-agent run >/tmp/agent.log 2>&1 & true")
        before = plane.wait_for("board")
        assert_usable(plane)
        assert plane.cli("exec", "board", "--timeout", "1s", "--", "sleep", "100", status=124)
        assert plane.local("GET", "/api/nodes/board/files?path=/etc")[1]["entries"]

        # Heartbeats and backoff need timers.
        set_heartbeat(plane, 5)
        seen = plane.node("board")["lastSeen"]
        eventually(lambda: plane.node("board")["lastSeen"] != seen)
        plane.kill()
        plane.start()
        next_link(plane, before)
        refused = set(re.findall(r"\w+", board.sh("grep INJECTED /tmp/trace | grep -o '[a-z0-9_]*(' | sort -u")))
        assert "timerfd_settime64" in refused or "clock_gettime64" in refused, refused


def test_an_unseeded_generator_is_waited_for_aloud(plane, tmp_path):
    """strace gives the answer of an unseeded kernel to the agent's first question."""
    trace = tmp_path / "trace"
    unseeded = ["strace", "-o", trace, "-e", "trace=getrandom,open", "-e", "inject=getrandom:error=EAGAIN:when=1"]
    agent = plane.agent(program=wrapper(tmp_path / "agent", [*unseeded, static_agent()]))
    assert "not yet seeded" in agent.cli("enroll", plane.join(), "--name", "board").stderr
    question, wait, *later = [line for line in trace.read_text().splitlines() if "random" in line]
    assert "GRND_NONBLOCK" in question and "INJECTED" in question
    assert re.match(r"getrandom\(.*, 0\) += ", wait), "the next call must be one that blocks"
    # Keys have 32 bytes. The standard library seeds its hash tables with 16, and may not wait for them.
    keys = [line for line in later if ", 16, GRND_INSECURE" not in line]
    assert any(", 32, 0)" in line for line in keys) and all(re.match(r"getrandom\(.*, 0\) += ", line) for line in keys)
