#!/usr/bin/env python3
"""Counts the instructions that 32-bit agents run for each job, under qemu. The kernel's are not counted."""

import argparse
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path

import sandbox
from contenders import BINARIES, ROOT, Limpet
from measures import COPY, noise
from network import Loopback
from sandbox import WORK, run, wait_for
from terminal import Terminal

CORE_MHZ = 580
PLUGIN, COUNTER = WORK / "count.so", WORK / "counter"
EMULATORS = {
    "mipsel-unknown-linux-musl": ("mipsel", "24Kc"),
    "armv7-unknown-linux-musleabihf": ("arm", "cortex-a7"),
}


def counted(target: str) -> Path:
    """A stand-in for the agent. A binfmt_misc of its own lets the agent execute itself, as a keeper."""
    (qemu, cpu), registry = EMULATORS[target], "/proc/sys/fs/binfmt_misc"
    rule = Path(f"/usr/lib/binfmt.d/qemu-{qemu}.conf").read_text().rsplit(":", 2)[0] + f":/usr/bin/qemu-{qemu}:P"
    (WORK / "rule").write_text(rule)
    inside = f'mount -t binfmt_misc none {registry} && cat {WORK}/rule >{registry}/register && exec "$0" "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", inside, f"{ROOT}/dist/{target}/limpet-agent"]
    program, settings = WORK / target, f"QEMU_CPU={cpu} QEMU_PLUGIN={PLUGIN},counter={COUNTER}"
    program.write_text(f'#!/bin/sh\n{settings} exec {shlex.join(command)} "$@"\n')
    program.chmod(0o755)
    return program


def count_at_rest() -> int:
    previous = None
    while (count := int.from_bytes(COUNTER.read_bytes(), sys.byteorder)) != previous:
        previous = count
        time.sleep(0.5)
    return count


def show(label: str, job: Callable[[], object], times: int = 1) -> None:
    before = count_at_rest()
    job()
    count = (count_at_rest() - before) // times
    print(f"  {label:<34}{count:>14,}{count / CORE_MHZ / 1000:>10,.2f} ms", flush=True)


def measure(plane: Path, target: str) -> None:
    limpet = Limpet(Loopback(), plane, counted(target))
    limpet.plane.api("PATCH", "/api/nodes/board", {"heartbeat": 3600})

    def reconnect() -> None:
        limpet.plane.daemon.kill()
        limpet.plane.start()
        wait_for(limpet.plane.online, "the agent's link", 120, pause=0.2)

    print(f"{target}: instructions, and their time at one a cycle and {CORE_MHZ} MHz")
    show("Connect: TLS, link and greeting", reconnect)
    show("Run `true`", lambda: run(limpet.execute("true")))
    with Terminal(limpet.shell()) as terminal:
        show("A keystroke and its echo", lambda: terminal.echo_seconds(49, pause=0.02), 50)
    show("Each MB of a file to the board", lambda: run(limpet.put(noise(10), COPY)), 10)
    show("Each MB of a file from the board", lambda: run(limpet.get(noise(10), COPY)), 10)
    limpet.board[0].kill()
    limpet.plane.daemon.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=BINARIES, help="the folder that holds limpet")
    arguments = parser.parse_args()
    targets = [target for target in EMULATORS if (ROOT / "dist" / target).exists()]
    if not targets:
        parser.error(f"dist/ holds no 32-bit agent; run `make dist TARGETS='{' '.join(EMULATORS)}'`")
    sandbox.enter()
    run(["cc", "-O2", "-shared", "-fPIC", "-o", PLUGIN, Path(__file__).with_name("count.c")])
    COUNTER.write_bytes(bytes(8))
    for target in targets:
        measure(arguments.bin / "limpet", target)


if __name__ == "__main__":
    main()
