#!/usr/bin/env python3
"""Measures leased SSH: time to connect, a voter's memory, and a renewal on the emulated MIPS board.

It sets up as the end-to-end tests do. docs/ssh-protocol.md describes the method.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
# A permit lasts 4.75 s from its challenge, and the next is asked for with 3 s left.
RENEWAL_PERIOD_S = 1.75
CONNECT_TARGET_MS, VOTER_TARGET_MIB = 300, 16
# So that the voters hold the state of a large network.
GRANTS = 1000


def show(label: str, value: float, unit: str, at_most: float | None = None) -> None:
    verdict = "" if at_most is None else f"<= {at_most:g}  {'met' if value <= at_most else 'MISSED'}"
    print(f"{label:<52}{value:>9,.1f} {unit:<5}{verdict}", file=sys.__stdout__, flush=True)


@contextmanager
def network(folder: Path, public_host: str = "127.0.0.1") -> Iterator[Any]:
    harness = import_module("harness")
    port = harness.free_port()
    with (
        harness.Plane(folder / "plane", "--public-url", f"https://{public_host}:{port}", port=port) as plane,
        import_module("ssh_network").Network(plane, f"pinned://127.0.0.1:{port},{plane.fingerprint}") as voters,
    ):
        yield voters


def first_output_ms(member: Any, node: str) -> float:
    """From starting `limpet ssh connect` to the first line that the shell prints."""
    start = time.perf_counter()
    client = member.spawn("connect", node)
    client.stdin.write("echo up\n")
    line = client.stdout.readline()
    elapsed = time.perf_counter() - start
    errors = client.communicate()[1]
    if line != "up\n":
        sys.exit(errors)
    return elapsed * 1000


def kib(status: str, field: str) -> int:
    return sum(int(number) for number in re.findall(rf"^{field}:\s+(\d+) kB", status, re.MULTILINE))


def on_loopback(folder: Path, rounds: int) -> None:
    with network(folder) as voters:
        for name, server in [("OpenSSH", "/usr/sbin/sshd"), ("Dropbear", "/usr/sbin/dropbear")]:
            voters.board("--auto-accept", name=name, server=server)
            first_output_ms(voters.root, name)  # makes the member's SSH key
            times = [first_output_ms(voters.root, name) for _ in range(rounds)]
            show(f"Connect, {name}, median of {rounds}", statistics.median(times), "ms", CONNECT_TARGET_MS)
        voters.root.cli("grant", "root", *["connect"] * GRANTS)
        peak = max(kib(Path(f"/proc/{voter.process.pid}/status").read_text(), "VmHWM") for voter in voters.voters)
        height = voters.status()["network"]["height"]
        show(f"A voter's peak RSS, after {height} entries", peak / 1024, "MiB", VOTER_TARGET_MIB)


def on_mips(folder: Path, seconds: int) -> None:
    boards, packages = import_module("board"), import_module("ssh_network").DROPBEAR_ON_MIPS
    with (
        network(folder, boards.HOST) as voters,
        boards.Board(folder, ports=[voters.plane.port], packages=packages) as board,
    ):
        voters.emulated(board, "r1")
        show("Emulated MIPS: connect, Dropbear", first_output_ms(voters.root, "r1"), "ms")
        client = voters.root.spawn("connect", "r1")
        client.stdin.write("echo up\n")
        client.stdout.readline()
        supervisor, warden = [
            board.sh(f"ps | awk '/ssh [{role[0]}]{role[1:]}/ {{print $1}}'").strip()
            for role in ("supervisor", "warden")
        ]

        def used() -> tuple[float, int, int]:
            lines = board.sh(
                f"cat /proc/{supervisor}/schedstat /sys/class/net/eth0/statistics/[rt]x_bytes"
            ).splitlines()
            return time.monotonic(), int(lines[0].split()[0]), int(lines[1]) + int(lines[2])

        before = used()
        time.sleep(seconds)
        elapsed, cpu_ns, sent = [after - earlier for after, earlier in zip(used(), before, strict=True)]
        renewals = elapsed / RENEWAL_PERIOD_S
        show("Emulated MIPS: supervisor's CPU per renewal", cpu_ns / 1e6 / renewals, "ms")
        show("Emulated MIPS: an idle session's traffic per renewal", sent / 1000 / renewals, "KB")
        memory = kib(board.sh(f"cat /proc/{supervisor}/status /proc/{warden}/status"), "RssAnon")
        show("Emulated MIPS: supervisor and warden, anonymous RSS", memory, "KiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--bin", type=Path, default=ROOT / "dist/x86_64-unknown-linux-musl", help="limpet and its agent"
    )
    parser.add_argument("--rounds", type=int, default=25, help="connections behind each median")
    parser.add_argument("--seconds", type=int, default=35, help="how long to watch renewals; 0 leaves out the board")
    arguments = parser.parse_args()
    if not (arguments.bin / "limpet").exists():
        parser.error(f"{arguments.bin} holds no limpet; run `make plane dist`, or pass --bin")
    os.environ["LIMPET_TEST_BIN"] = str(arguments.bin.resolve())
    sys.path.insert(0, str(ROOT / "tests"))
    # The harness prints each process's log as it ends it.
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as logs, redirect_stdout(logs):
        on_loopback(Path(folder, "loopback"), arguments.rounds)
        if arguments.seconds:
            on_mips(Path(folder, "mips"), arguments.seconds)


if __name__ == "__main__":
    main()
