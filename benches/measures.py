"""What is measured. Each function takes one sample from one contender, and checks that the work was really done."""

import contextlib
import functools
import os
import random
import selectors
import signal
import socket
import statistics
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from contenders import Contender
from sandbox import WORK, Argv, free_port, run, wait_for_listener
from terminal import Terminal

MB = 1_000_000
COPY = WORK / "copy"


@dataclass(frozen=True)
class Row:
    label: str
    unit: str
    times_better: float | None = None
    """The target, as a multiple of the best tunnel."""
    at_most: float | None = None
    """The target, in the row's unit."""

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")


@dataclass(frozen=True)
class Measure:
    sample: Callable[[Contender], list[float]]
    """One value for each row."""
    rows: list[Row]
    rounds: int = 3


@dataclass
class Sizes:
    file_mb: int = 200
    flood_mb: int = 50
    keys: int = 200


sizes = Sizes()


@functools.cache
def noise(megabytes: int) -> Path:
    path = WORK / f"noise-{megabytes}"
    with path.open("wb") as file:
        for _ in range(megabytes):
            file.write(os.urandom(MB))
    return path


@functools.cache
def small_files() -> Path:
    chance, tree = random.Random(1), WORK / "small"
    for number in range(5000):
        folder = tree / str(number // 100)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.conf").write_bytes(chance.randbytes(chance.randrange(100, 4000)))
    return tree


@functools.cache
def terminal_output(redraws: bool) -> Path:
    chance, path = random.Random(2), WORK / f"output-{redraws}"
    words = [
        "eth0",
        "br-lan",
        "link",
        "up",
        "down",
        "dhcp",
        "lease",
        "from",
        "192.0.2.7",
        "wlan0",
        "station",
        "associated",
        "kernel:",
        "daemon.info",
    ]
    lines = [" ".join(chance.choices(words, k=chance.randrange(4, 14))) for _ in range(4000)]
    if redraws:
        block = "".join(f"\x1b[{at % 39 + 1};1H\x1b[3{at % 8}m{line}\x1b[m\x1b[K" for at, line in enumerate(lines))
    else:
        block = "".join(f"{line}\n" for line in lines)
    path.write_text(block * (sizes.flood_mb * MB // len(block)))
    return path


def seconds_of(argv: Argv) -> float:
    started = time.perf_counter()
    # No timeout, since waiting with one polls.
    subprocess.run(argv, stdin=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


@contextlib.contextmanager
def running(argv: Argv) -> Iterator[subprocess.Popen[bytes]]:
    nothing = subprocess.DEVNULL
    with subprocess.Popen(argv, stdin=nothing, stdout=nothing, stderr=nothing, start_new_session=True) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


def board_memory(contender: Contender, field: str) -> int:
    return sum(daemon.memory_kib(field) for daemon in contender.board)


@functools.cache
def wait_for_a_heartbeat() -> None:
    """The agent unmaps its code once linked. What a heartbeat maps again is part of being idle."""
    time.sleep(32)


def idle(contender: Contender) -> list[float]:
    wait_for_a_heartbeat()
    return [board_memory(contender, "Pss"), board_memory(contender, "Private_Dirty")]


def terminals(contender: Contender) -> list[float]:
    before, count = board_memory(contender, "Private_Dirty"), 10
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(Terminal(contender.shell()))
        return [(board_memory(contender, "Private_Dirty") - before) / count]


def echo(contender: Contender) -> list[float]:
    with Terminal(contender.shell()) as terminal:
        times = terminal.echo_seconds(sizes.keys, pause=0.002)
    return [statistics.median(times) * 1e6, statistics.quantiles(times, n=100, method="inclusive")[98] * 1e6]


def cold_exec(contender: Contender) -> list[float]:
    return [seconds_of(contender.execute("true")) * 1e3]


def prompt(contender: Contender) -> list[float]:
    with Terminal(contender.shell()) as terminal:
        return [terminal.seconds_to_prompt * 1e3]


def flood(contender: Contender, redraws: bool) -> list[float]:
    output = terminal_output(redraws)
    size = output.stat().st_size
    with Terminal(contender.shell()) as terminal:
        started = time.perf_counter()
        terminal.type(f"cat {output}; echo fin''ished\n".encode())
        shown = terminal.expect(b"finished")
        elapsed = time.perf_counter() - started
    if shown < size:
        raise RuntimeError(f"only {shown} of {size} bytes reached the terminal")
    return [size / MB / elapsed]


def copy(contender: Contender, source: Path, to_board: bool) -> tuple[float, float]:
    """Returns the seconds that passed, and those of the board's CPU."""
    run(["rm", "-rf", COPY])
    cpu = sum(daemon.cpu_seconds() for daemon in contender.board)
    elapsed = seconds_of((contender.put if to_board else contender.get)(source, COPY))
    run(["diff", "-rq", source, COPY])
    return elapsed, sum(daemon.cpu_seconds() for daemon in contender.board) - cpu


def big_file(contender: Contender, to_board: bool) -> list[float]:
    elapsed, cpu = copy(contender, noise(sizes.file_mb), to_board)
    return [sizes.file_mb / elapsed, cpu * 1e3 * 100 / sizes.file_mb]


def tree(contender: Contender) -> list[float]:
    return [copy(contender, small_files(), to_board)[0] * 1e3 for to_board in (True, False)]


def forward(contender: Contender, connections: int) -> list[float]:
    """Downloads the same total from a server on the board, over connections that all open at once."""
    source, each, port = noise(sizes.file_mb), sizes.file_mb * MB // connections, free_port()

    def send(client: socket.socket) -> None:
        with client, source.open("rb") as file:
            client.sendfile(file, count=each)

    def serve() -> None:
        for _ in range(connections):
            threading.Thread(target=send, args=(server.accept()[0],), daemon=True).start()

    with contender.path.on_board():
        server = socket.create_server(("127.0.0.1", 0), backlog=connections)
    threading.Thread(target=serve, daemon=True).start()
    with server, running(contender.forward(port, server.getsockname()[1])), selectors.DefaultSelector() as waiting:
        wait_for_listener(port)
        started, received, buffer = time.perf_counter(), 0, bytearray(1 << 20)
        for _ in range(connections):
            client = socket.create_connection(("127.0.0.1", port))
            waiting.register(client, selectors.EVENT_READ, client)
        while waiting.get_map() and (ready := waiting.select(60)):
            for key, _ in ready:
                if length := key.data.recv_into(buffer):
                    received += length
                else:
                    waiting.unregister(key.data).data.close()
        elapsed = time.perf_counter() - started
    if received != each * connections:
        raise RuntimeError(f"only {received} of {each * connections} bytes came through")
    return [received / MB / elapsed]


def busy_echo(contender: Contender) -> list[float]:
    """Needs a slow path, which the copy fills for longer than the typing lasts."""
    medians = []
    for command in (contender.put, contender.get):
        with Terminal(contender.shell()) as terminal, running(command(noise(20), COPY)) as bulk:
            time.sleep(3)
            medians.append(statistics.median(terminal.echo_seconds(7, pause=0.1)) * 1e3)
            if bulk.poll() is not None:
                raise RuntimeError("the copy ended before the typing did")
    return medians


def file_rows(direction: str) -> list[Row]:
    return [Row(f"One large file, {direction}", "MB/s", 2), Row("  board CPU per 100 MB", "ms", 2)]


# Memory comes first, while the boards are fresh.
MEASURES = {
    "idle": Measure(idle, [Row("Idle board, PSS", "KiB", at_most=1400), Row("  private dirty", "KiB", at_most=280)], 1),
    "terminals": Measure(terminals, [Row("Each terminal, private dirty", "KiB", at_most=350)], 1),
    "echo": Measure(echo, [Row("Keystroke echo, p50", "µs", 2), Row("  p99", "µs")]),
    "exec": Measure(cold_exec, [Row("Run `true` from a cold client", "ms", 10)], 9),
    "prompt": Measure(prompt, [Row("First prompt", "ms", 5)], 9),
    "flood": Measure(functools.partial(flood, redraws=False), [Row("Text through a terminal", "MB/s", 2)]),
    "redraw": Measure(functools.partial(flood, redraws=True), [Row("Full-screen redraws", "MB/s", 2)]),
    "put": Measure(functools.partial(big_file, to_board=True), file_rows("to the board")),
    "get": Measure(functools.partial(big_file, to_board=False), file_rows("from the board")),
    "small": Measure(tree, [Row("5,000 small files, to the board", "ms", 2), Row("  from the board", "ms", 2)]),
    "forward": Measure(functools.partial(forward, connections=1), [Row("Forward, 1 connection", "MB/s", 2)]),
    "forward200": Measure(functools.partial(forward, connections=200), [Row("Forward, 200 connections", "MB/s", 2)]),
    "busy": Measure(busy_echo, [Row("Echo, slow link, copy to the board", "ms", 2), Row("  copy from it", "ms", 2)], 1),
}
