"""Emulated boards for tests: a real MIPS kernel (`Board`), and any target's agent under user-mode qemu (`emulated`)."""

from .network import HOST
from .system import Board
from .user import dist_agent, emulated

__all__ = ["HOST", "Board", "dist_agent", "emulated"]
