#!/usr/bin/env python3
"""Churns terminals, commands, copies, forwards and links, and checks that memory and descriptors stay flat."""

import argparse
import statistics
import time
from pathlib import Path

import measures
import sandbox
from contenders import BINARIES, Limpet
from network import Loopback
from sandbox import run, wait_for

SAMPLES = 15
COLUMNS = {"plane KiB": 2048, "plane files": 4, "agent KiB": 128, "agent files": 1}
"""How much each may grow from the middle third of the run to the last. The first third warms up."""


def churn(limpet: Limpet) -> None:
    measures.echo(limpet)
    measures.flood(limpet, redraws=True)
    measures.cold_exec(limpet)
    measures.big_file(limpet, to_board=True)
    measures.big_file(limpet, to_board=False)
    measures.forward(limpet, connections=20)
    # One client walks away from its command, and another loses the link under it.
    with measures.running(limpet.execute("yes")):
        time.sleep(0.1)
    with measures.running(limpet.execute("yes")):
        time.sleep(0.1)
        run([*limpet.cli, "node", "disable", "board"])
        run([*limpet.cli, "node", "enable", "board"])
    wait_for(limpet.plane.online, "the agent's link", 120, pause=0.1)


def change_times(home: Path) -> dict[Path, int]:
    return {path: path.stat().st_ctime_ns for path in [home, *home.rglob("*")]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minutes", nargs="?", type=float, default=30)
    parser.add_argument("--bin", type=Path, default=BINARIES, help="the folder that holds limpet and limpet-agent")
    arguments = parser.parse_args()
    sandbox.enter()
    measures.sizes.file_mb, measures.sizes.flood_mb, measures.sizes.keys = 5, 1, 10
    limpet = Limpet(Loopback(), arguments.bin / "limpet", arguments.bin / "limpet-agent")
    flash = change_times(limpet.home)
    started, rounds, samples = time.monotonic(), 0, []
    print(*(f"{name:>12}" for name in ["minute", "rounds", *COLUMNS]))
    for sample in range(1, SAMPLES + 1):
        while True:
            churn(limpet)
            rounds += 1
            if time.monotonic() - started > arguments.minutes * 60 * sample / SAMPLES:
                break
        time.sleep(3)
        daemons = [limpet.plane.daemon, *limpet.board]
        samples.append([value for each in daemons for value in (each.memory_kib("Anonymous"), each.descriptors())])
        print(f"{(time.monotonic() - started) / 60:>12.1f}", *(f"{n:>12,}" for n in [rounds, *samples[-1]]), flush=True)
    third = SAMPLES // 3
    grown = [
        name
        for (name, slack), values in zip(COLUMNS.items(), zip(*samples, strict=True), strict=True)
        if statistics.median(values[-third:]) > statistics.median(values[third:-third]) + slack
    ]
    if grown:
        raise SystemExit(f"still growing: {', '.join(grown)}")
    if change_times(limpet.home) != flash:
        raise SystemExit("the agent wrote to its home")
    print("Memory and descriptors are flat, and the agent's home is untouched")


if __name__ == "__main__":
    main()
