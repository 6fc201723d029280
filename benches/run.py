#!/usr/bin/env python3
"""Measures Limpet beside tuned reverse SSH tunnels, in one run. docs/performance.md describes the method."""

import argparse
import functools
import lzma
import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import sandbox
from contenders import BINARIES, ROOT, Contender, Limpet, LimpetApi, LimpetPlain, Tunnel
from measures import MEASURES, Measure, Row, sizes
from network import Distant, Loopback

DIST = ROOT / "dist"
CONTENDERS = ["Limpet", "OpenSSH", "Dropbear"]
NAMES = ["size", "plane", *MEASURES]
MODES: dict[str, tuple[type[Limpet], list[str]]] = {
    "cli": (Limpet, NAMES),
    "api": (LimpetApi, ["put", "get"]),
    "plain": (LimpetPlain, ["idle", "terminals", "echo", "prompt"]),
}
"""Each way to use Limpet, and the measures that apply to it."""
SLOW_LINK_KBIT, SLOW_LINK_MS = 2000, 50
LINE = "{:<36}{:>6}{:>10}{:>10}{:>10}{:>9}{:>10}  {}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--bin", type=Path, default=BINARIES, help="limpet and limpet-agent")
    parser.add_argument("--only", action="append", type=str.lower, choices=[name.lower() for name in CONTENDERS])
    parser.add_argument("--mode", choices=MODES, default="cli", help="api: files over HTTP; plain: protocol 14")
    parser.add_argument("--rtt", type=int, default=0, metavar="MS", help="round trip to add between board and VPS")
    parser.add_argument("--rounds", type=int, help="samples behind each median")
    parser.add_argument("--quick", action="store_true", help="a quarter of the bytes")
    arguments = parser.parse_args()
    arguments.limpet, names = MODES[arguments.mode]
    if unknown := set(arguments.measures) - set(names):
        parser.error(f"this mode has no measure called {unknown.pop()}; choose from {', '.join(names)}")
    arguments.measures = [name for name in names if name in (arguments.measures or names)]
    arguments.contenders = [name for name in CONTENDERS if not arguments.only or name.lower() in arguments.only]
    if "Limpet" in arguments.contenders and not (arguments.bin / "limpet").exists():
        parser.error(f"{arguments.bin} holds no limpet; run `make bench`, or pass --bin")
    return arguments


def show(row: Row, values: dict[str, float]) -> None:
    ours, peers = values.get("Limpet"), [value for name, value in values.items() if name != "Limpet"]
    ratio, met = None, None
    if ours and peers:
        ratio = ours / max(peers) if row.is_rate else min(peers) / ours
    if row.times_better and ratio:
        met = ratio >= row.times_better
    if row.at_most and ours:
        met = ours <= row.at_most
    target = f"{row.times_better:g}x" if row.times_better else f"<= {row.at_most:,g}" if row.at_most else ""
    cells = [f"{values[name]:,.{int(values[name] < 100)}f}" if name in values else "" for name in CONTENDERS]
    verdict = {None: "", True: "met", False: "MISSED"}[met]
    print(LINE.format(row.label, row.unit, *cells, f"{ratio:.2f}x" if ratio else "", target, verdict), flush=True)


def compare(measure: Measure, contenders: list[Contender], rounds: int) -> bool:
    """Takes turns, so that a busy moment on the machine falls on all alike. Tells whether every sample worked."""
    samples: dict[str, list[list[float]]] = {contender.name: [] for contender in contenders}
    for turn in range(rounds):
        first = turn % len(contenders)
        for contender in contenders[first:] + contenders[:first]:
            try:
                if contender.name in samples:
                    samples[contender.name].append(measure.sample(contender))
            except (OSError, RuntimeError, subprocess.SubprocessError) as error:
                print(f"{measure.rows[0].label}: {contender.name} failed: {error}", file=sys.stderr)
                del samples[contender.name]
    for at, row in enumerate(measure.rows):
        show(row, {name: statistics.median(sample[at] for sample in taken) for name, taken in samples.items()})
    return len(samples) == len(contenders)


def show_sizes() -> bool:
    agents = sorted(DIST.glob("mips*-unknown-linux-musl/limpet-agent"))
    if not agents:
        print(f"{DIST} holds no MIPS agent to weigh; run `make bench`", file=sys.stderr)
    for agent in agents:
        binary, family = agent.read_bytes(), agent.parent.name.partition("-")[0]
        show(Row(f"Agent binary, {family}", "KB", at_most=1750), {"Limpet": len(binary) / 1000})
        show(Row("  xz", "KB", at_most=650), {"Limpet": len(lzma.compress(binary, preset=9)) / 1000})
    return bool(agents)


def main() -> None:
    arguments = parse_arguments()
    sandbox.enter()
    if arguments.quick:
        sizes.file_mb, sizes.flood_mb = sizes.file_mb // 4, sizes.flood_mb // 4
    if arguments.rtt:
        sizes.file_mb, sizes.flood_mb, sizes.keys = sizes.file_mb // 4, sizes.flood_mb // 4, 10

    @functools.cache
    def contenders(slow: bool) -> list[Contender]:
        if slow:
            path: Loopback = Distant(arguments.rtt or SLOW_LINK_MS, SLOW_LINK_KBIT)
        else:
            path = Distant(arguments.rtt) if arguments.rtt else Loopback()
        binaries = arguments.bin / "limpet", arguments.bin / "limpet-agent"
        return [
            arguments.limpet(path, *binaries) if name == "Limpet" else Tunnel(path, name)
            for name in arguments.contenders
        ]

    print(f"{arguments.rtt} ms added; {sizes.file_mb} MB files and forwards; {sizes.flood_mb} MB through terminals")
    print(LINE.format("", "", *CONTENDERS, "Ratio", "Target", ""), flush=True)
    worked = True
    for name in arguments.measures:
        if name == "size":
            worked &= show_sizes()
        elif name == "plane":
            planes = {
                each.name: each.plane.empty_rss_kib / 1024 for each in contenders(False) if isinstance(each, Limpet)
            }
            show(Row("Plane with no boards, RSS", "MiB", at_most=16), planes)
        else:
            measure = MEASURES[name]
            if arguments.rtt:
                # Nobody can halve a round trip, so the ratio targets hold on loopback only.
                measure = replace(measure, rows=[replace(row, times_better=None) for row in measure.rows])
            worked &= compare(measure, contenders(name == "busy"), arguments.rounds or measure.rounds)
    sys.exit(0 if worked else 1)


if __name__ == "__main__":
    main()
