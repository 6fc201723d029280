"""Runs any target's agent on this machine's kernel, under user-mode qemu."""

import shlex
import sys
from pathlib import Path

from .debian import ROOT

sys.path.insert(0, str(ROOT / "tools"))
from targets import TARGETS


def dist_agent(triple):
    binary = ROOT / "dist" / triple / "limpet-agent"
    assert binary.exists(), f"{binary} is missing; run `make dist TARGETS={triple}`"
    return binary


def emulated(triple, directory):
    """A program that stands in for `limpet-agent`. A binfmt_misc of its own lets the agent execute itself."""
    target = TARGETS[triple]
    rule = f"/usr/lib/binfmt.d/qemu-{target.qemu}.conf"
    registry = "/proc/sys/fs/binfmt_misc"
    inside = f'mount -t binfmt_misc none {registry} && cat {rule} >{registry}/register && exec "$0" "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", inside, str(dist_agent(triple))]
    program = Path(directory, f"limpet-agent-{triple}")
    program.write_text(f'#!/bin/sh\nQEMU_CPU={target.cpu} exec {shlex.join(command)} "$@"\n')
    program.chmod(0o755)
    return program
