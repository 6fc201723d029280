#!/usr/bin/env python3
"""Kills the plane at random moments under writes, and checks that it has lost nothing that it acknowledged."""

import argparse
import contextlib
import http.client
import itertools
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sandbox
from contenders import BINARIES, Plane
from sandbox import WORK, run

MOST_WRITES_A_ROUND = 500


class Ledger:
    """Three writers, and what the plane has acknowledged to them."""

    def __init__(self, plane: Plane, agent: Path) -> None:
        self._plane, self._agent, self._numbers = plane, agent, itertools.count(1)
        self._kept: set[str] = set()
        self._revoked: set[str] = set()
        self._spent: set[str] = set()
        self._nodes: set[str] = set()
        self._tag = 0
        self.writes = 0
        self.enroll()
        [self._tagged] = self._nodes

    def keys(self) -> None:
        """Keeps one key at a time, so that the lists stay short."""
        previous = set(self._kept)
        self._kept.add(self._plane.api("POST", "/api/keys", {})["id"])
        for key in previous:
            self._kept.remove(key)
            self._plane.api("DELETE", f"/api/keys/{key}")
            self._revoked.add(key)
        self.writes += 1 + len(previous)

    def tag(self) -> None:
        number = next(self._numbers)
        self._plane.api("PATCH", f"/api/nodes/{self._tagged}", {"tags": [f"t{number}"]})
        self._tag, self.writes = number, self.writes + 1

    def enroll(self) -> None:
        key, name = self._plane.api("POST", "/api/keys", {}), f"board-{next(self._numbers)}"
        run([self._agent, "enroll", key["join"], "--name", name], env={**os.environ, "LIMPET_AGENT_HOME": WORK / name})
        self._spent.add(key["id"])
        self._nodes.add(name)
        self.writes += 2

    def losses(self) -> list[str]:
        usable = {key["id"] for key in self._plane.api("GET", "/api/keys") if key["state"] == "active"}
        nodes = {node["name"]: node for node in self._plane.api("GET", "/api/nodes")}
        tag = max((int(tag[1:]) for tag in nodes.get(self._tagged, {}).get("tags", [])), default=0)
        return [
            *(f"key {key}" for key in self._kept - usable),
            *(f"the revocation of key {key}" for key in self._revoked & usable),
            *(f"the spending of key {key}" for key in self._spent & usable),
            *(f"node {name}" for name in self._nodes - set(nodes)),
            *([f"tag t{self._tag}"] if tag < self._tag else []),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", nargs="?", type=int, default=200)
    parser.add_argument("--bin", type=Path, default=BINARIES, help="the folder that holds limpet and limpet-agent")
    arguments = parser.parse_args()
    sandbox.enter()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as disk, ThreadPoolExecutor() as pool:
        plane, chance = Plane(arguments.bin / "limpet", parent=Path(disk)), random.Random(1)
        ledger = Ledger(plane, arguments.bin / "limpet-agent")

        def keep_writing(writer: str) -> float:
            with contextlib.suppress(OSError, RuntimeError, http.client.HTTPException):
                for _ in range(MOST_WRITES_A_ROUND):
                    getattr(ledger, writer)()
            return time.monotonic()

        for kill in range(1, arguments.kills + 1):
            writers = {name: pool.submit(keep_writing, name) for name in ("keys", "tag", "enroll")}
            time.sleep(chance.uniform(0.02, 0.3))
            killed_at = time.monotonic()
            plane.daemon.kill()
            if idle := [name for name, writer in writers.items() if writer.result() < killed_at]:
                raise SystemExit(f"kill {kill} proves nothing: the writer of {idle[0]} had stopped before it")
            plane.start()
            if losses := ledger.losses():
                raise SystemExit(f"kill {kill} lost {', '.join(losses)}")
        plane.daemon.kill()
    print(f"{arguments.kills} kills, {ledger.writes:,} acknowledged writes, none lost")


if __name__ == "__main__":
    main()
