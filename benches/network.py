"""The path between a board and its VPS: loopback, or a namespace of the board's own behind a delay and a rate limit."""

import collections
import contextlib
import ctypes
import fcntl
import itertools
import os
import select
import struct
import time
from collections.abc import Iterator

from sandbox import run

CLONE_NEWNET = 0x40000000
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TUN, IFF_NO_PI, IFF_VNET_HDR = 0x1, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x1, 0x2

_libc = ctypes.CDLL(None, use_errno=True)
_subnets = itertools.count(1)


class Loopback:
    vps = "127.0.0.1"
    """The VPS's address, as the board sees it."""

    @contextlib.contextmanager
    def on_board(self) -> Iterator[None]:
        """Sockets and processes made inside belong to the board's side."""
        yield


class Distant(Loopback):
    def __init__(self, round_trip_ms: float, kbit: int | None = None) -> None:
        subnet = next(_subnets)
        self.vps, board = f"10.78.{subnet}.1", f"10.78.{subnet}.2"
        self._home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        _checked(_libc.unshare(CLONE_NEWNET))
        self._board = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        run(["ip", "link", "set", "lo", "up"])
        far = _tun(f"path{subnet}", board, self.vps, kbit)
        _checked(_libc.setns(self._home, CLONE_NEWNET))
        near = _tun(f"path{subnet}", self.vps, board, kbit)
        for source, sink in ((near, far), (far, near)):
            if os.fork() == 0:
                try:
                    _delay(source, sink, round_trip_ms / 2000)
                finally:
                    os._exit(1)

    @contextlib.contextmanager
    def on_board(self) -> Iterator[None]:
        _checked(_libc.setns(self._board, CLONE_NEWNET))
        try:
            yield
        finally:
            _checked(_libc.setns(self._home, CLONE_NEWNET))


def _checked(status: int) -> None:
    if status != 0:
        raise OSError(ctypes.get_errno(), "could not change the network namespace")


def _tun(name: str, address: str, peer: str, kbit: int | None) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI | IFF_VNET_HDR))
    if kbit:
        # A modem's queue: a second deep, first in and first out.
        run(f"tc qdisc add dev {name} root tbf rate {kbit}kbit burst 4k latency 1s".split())
    else:
        # TCP still counts segments of 1,500 bytes, but they cross in batches, which Python can keep up with.
        fcntl.ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    run(f"ip address add {address}/32 dev {name}".split())
    run(f"ip link set {name} up txqueuelen 10000".split())
    run(f"ip route add {peer} dev {name} quickack 1".split())
    return device


def _delay(source: int, sink: int, seconds: float) -> None:
    """Stands in for netem, which many virtual machines' kernels lack. It ends with the sandbox."""
    queue: collections.deque[tuple[float, bytes]] = collections.deque()
    while True:
        if select.select([source], [], [], max(0, queue[0][0] - time.monotonic()) if queue else None)[0]:
            queue.append((time.monotonic() + seconds, os.read(source, 70_000)))
        while queue and queue[0][0] <= time.monotonic():
            os.write(sink, queue.popleft()[1])
