#!/usr/bin/env python3
"""Measures one plane under thousands of links. docs/performance.md describes the method."""

import argparse
import json
import resource
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import sandbox
from contenders import BINARIES, ROOT, Plane
from sandbox import Daemon, run, wait_for

HEARTBEAT_S = 30
LIFETIME_S = 1800


def show(label: str, value: float, unit: str, at_most: float | None = None) -> None:
    verdict = "" if at_most is None else f"{f'<= {at_most:g}':>10}  {'met' if value <= at_most else 'MISSED'}"
    print(f"  {label:<44}{value:>10,.1f} {unit:<4}{verdict}", flush=True)


def listing_ms(plane: Plane) -> float:
    started = time.perf_counter()
    run([*plane.cli, "nodes"])
    return (time.perf_counter() - started) * 1e3


def measure(boards: int, arguments: argparse.Namespace, disk: Path) -> None:
    print(f"{boards:,} boards", flush=True)
    plane = Plane(arguments.bin / "limpet", parent=disk)
    join = plane.json("key", "create", "--uses", str(boards))["join"]
    empty_kib, started = plane.daemon.memory_kib("Anonymous"), time.monotonic()
    load = Daemon([arguments.load, join, str(boards), str(LIFETIME_S)], plane.folder / "load.log")

    def all_online() -> bool:
        if load.process.poll() is not None:
            raise RuntimeError((plane.folder / "load.log").read_text()[-500:])
        return plane.online() == boards

    wait_for(all_online, "every board to enroll", 600, pause=1)
    show("Enroll and connect", time.monotonic() - started, "s")

    time.sleep(5)
    cpu, written = plane.daemon.cpu_seconds(), plane.daemon.written_bytes()
    time.sleep(arguments.idle)
    show("Idle CPU, of one core", (plane.daemon.cpu_seconds() - cpu) / arguments.idle * 100, "%", 5)
    show("Idle disk writes", (plane.daemon.written_bytes() - written) / 1024, "KiB", 0)
    show("Idle memory, RSS", plane.daemon.memory_kib("Rss") / 1024, "MiB", 300)
    show("  for each board", (plane.daemon.memory_kib("Anonymous") - empty_kib) / boards, "KiB", 24)
    show("`nodes`", statistics.median(listing_ms(plane) for _ in range(5)), "ms", 200)

    started = time.monotonic()
    outcomes = [result["outcome"] for result in json.loads(run([*plane.cli, "exec", "--all", "--json", "--", "true"]))]
    show("`exec --all`", time.monotonic() - started, "s", 10)
    if outcomes != ["ok"] * boards:
        raise RuntimeError(f"only {outcomes.count('ok')} of {boards} commands succeeded")

    plane.daemon.kill()
    started, listings, failures = time.monotonic(), [], []
    plane.start()

    def all_back() -> bool:
        try:
            listings.append(listing_ms(plane))
            return plane.online() == boards
        except RuntimeError as failure:
            failures.append(failure)
            return False

    try:
        wait_for(all_back, "every board to return", 300, pause=1)
    finally:
        lines = (plane.folder / "load.log").read_text().splitlines()
        for cause, count in Counter(line.partition(": ")[2].partition(";")[0] for line in lines).most_common(4):
            print(f"  {count:>7,} times: {cause}")
    show("All back after kill -9", time.monotonic() - started, "s", 90)
    show("  slowest `nodes` meanwhile", max(listings), "ms")
    show("  `nodes` that failed meanwhile", len(failures), "", 0)
    time.sleep(5)
    show("  memory afterwards, RSS", plane.daemon.memory_kib("Rss") / 1024, "MiB", 300)
    load.kill()
    plane.daemon.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("boards", nargs="*", type=int, default=[1000, 10_000])
    parser.add_argument("--bin", type=Path, default=BINARIES, help="the folder that holds limpet")
    parser.add_argument("--load", type=Path, help="the load generator (default: build it)")
    parser.add_argument(
        "--idle", type=int, default=2 * HEARTBEAT_S, metavar="SECONDS", help="how long to watch at rest"
    )
    arguments = parser.parse_args()
    _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptors < max(arguments.boards) + 500:
        parser.error(f"a process may open only {descriptors} files; raise `ulimit -Hn`, or ask for fewer boards")
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    if not arguments.load and not sandbox.is_entered():
        run(["cargo", "build", "--locked", "--release", "-p", "limpet-load"], timeout=1800, cwd=ROOT)
    arguments.load = arguments.load or ROOT / "target/release/limpet-load"
    sandbox.enter()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as disk:
        for boards in arguments.boards:
            measure(boards, arguments, Path(disk))


if __name__ == "__main__":
    main()
