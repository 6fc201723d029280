"""Input past a limit, silent clients, slow readers and a flooding board cost nobody else anything."""

import os
import resource
import signal
import socket
import threading
import time
from contextlib import ExitStack, suppress

import pytest
from field import assert_usable, static_agent, status_kib
from harness import PATIENCE, Plane, eventually, free_port, trusting
from peer import Closed, Node

MB = 1 << 20


def connect(port):
    return socket.create_connection(("127.0.0.1", port), PATIENCE)


def last_words(client):
    """All that the plane says before it hangs up."""
    said = b""
    with suppress(ConnectionError):
        while more := client.recv(4096):
            said += more
    return said


def test_silent_and_slow_clients_are_dropped_while_boards_carry_on(plane, agent):
    with ExitStack() as stack:
        silent = stack.enter_context(connect(plane.port))
        half_hello = stack.enter_context(connect(plane.port))
        half_hello.sendall(b"\x16\x03\x01\x02\x00\x01")
        no_request = stack.enter_context(trusting().wrap_socket(connect(plane.port)))
        dribbling = stack.enter_context(trusting().wrap_socket(connect(plane.port)))
        dribbling.sendall(b"GET /api/nodes HTTP/1.1\r\nX-Slow: ")
        assert_usable(plane)
        with pytest.raises(OSError):
            for _ in range(PATIENCE * 5):
                dribbling.sendall(b"x")
                time.sleep(0.2)
        assert [last_words(client) for client in (silent, half_hello, no_request)] == [b""] * 3
    assert plane.log().count("is connected") == 1


def test_a_plane_out_of_descriptors_drops_the_silent_and_keeps_its_boards(plane, agent):
    resource.prlimit(plane.process.pid, resource.RLIMIT_NOFILE, (200, 200))
    with ExitStack() as stack:
        crowd = [stack.enter_context(connect(plane.port)) for _ in range(600)]
        # Well inside the 10 s after which the silent would leave by themselves.
        crowd[0].settimeout(8)
        assert last_words(crowd[0]) == b""
        started = time.monotonic()
        assert plane.request("GET", "/", token=None)[0] == 200
        assert time.monotonic() - started < 8
        plane.add("second")
        assert_usable(plane)
    assert plane.log().count("board is connected") == 1


def test_a_request_is_not_pushed_out_by_the_crowd_that_arrives_behind_it(tmp_path):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with Plane(tmp_path / "plane") as plane, ExitStack() as stack:
        plane.process.send_signal(signal.SIGSTOP)
        first, *_ = [stack.enter_context(connect(plane.port)) for _ in range(2500)]
        plane.process.send_signal(signal.SIGCONT)
        eventually(lambda: len(os.listdir(f"/proc/{plane.process.pid}/fd")) > 2048)
        with trusting().wrap_socket(first) as client:
            client.sendall(b"GET / HTTP/1.1\r\nHost: plane\r\n\r\n")
            assert client.recv(4096).startswith(b"HTTP/1.1 200 ")


@pytest.mark.parametrize(
    ("request_head", "status"),
    [
        (f"GET /api/nodes HTTP/1.1\r\nX-Long: {'x' * 300_000}", 431),
        ("POST /api/nodes/enroll HTTP/1.1\r\nContent-Length: 1000000000", 413),
        ("POST /api/keys HTTP/1.1\r\nContent-Length: 1000000000\r\nAuthorization: Bearer TOKEN", 413),
        ("POST /api/keys HTTP/1.1\r\nContent-Length: 1000000000", 401),
    ],
    ids=["head", "enrollment", "body", "stranger's body"],
)
def test_an_oversize_request_is_refused_before_it_has_all_arrived(tmp_path, request_head, status):
    with Plane(tmp_path / "plane", tls="off") as plane, connect(plane.port) as client:
        head = request_head.replace("TOKEN", plane.token) + "\r\nHost: plane\r\nContent-Type: application/json\r\n\r\n"
        with suppress(ConnectionError):
            client.sendall(head.encode() + b" " * (2 * MB))
        assert client.recv(4096).startswith(f"HTTP/1.1 {status} ".encode())
        assert plane.request("GET", "/api/nodes") == (200, [])


def test_one_pane_too_many_is_refused_with_the_remedy(plane):
    plane.add(program=static_agent())
    panes = [plane.request("POST", "/api/nodes/board/panes", {}) for _ in range(64)]
    assert {status for status, _ in panes} == {201}
    status, refusal = plane.request("POST", "/api/nodes/board/panes", {})
    assert status == 409 and "limpet kill" in refusal["message"]
    plane.cli("kill", panes[0][1]["id"])
    assert_usable(plane)


@pytest.mark.parametrize(
    "event",
    [
        {"type": "heartbeat", "ts": "2026-09-15T09:00:00.000Z"},
        {"type": "error", "code": "verify", "message": "x" * 1000},
        {"type": "result", "ref": "never asked", "ok": True},
        {"type": "no such event"},
    ],
    ids=lambda event: event["type"],
)
def test_a_board_that_floods_events_is_cut_off_alone(tmp_path, event):
    with Plane(tmp_path / "plane", tls="off") as plane, Node("flooder") as node:
        plane.add("board")
        node.enroll(plane.url, plane.json("key", "create")["key"])
        link = node.dial()
        link.handshake()
        link.send(node.ready())
        with suppress(Closed, OSError):
            for _ in range(2000):
                link.send(event)
        eventually(lambda: "unasked events" in plane.log())
        plane.wait_for("flooder", "offline")
        assert len(plane.log()) < 200_000
        assert_usable(plane)
        assert plane.log().count("board is connected") == 1


@pytest.mark.parametrize("reader", ["operator", "board"])
def test_a_gigabyte_for_a_slow_reader_keeps_the_agent_under_4_mb(plane, reader):
    agent, port, sent = plane.add(program=static_agent()), free_port(), [0]

    def offer_a_gigabyte(sender):
        with suppress(OSError):
            while sent[0] < 1000 * MB:
                sent[0] += sender.send(bytes(MB))

    with socket.create_server(("127.0.0.1", 0)) as service:
        plane.spawn("forward", "board", f"{port}:127.0.0.1:{service.getsockname()[1]}")
        eventually(lambda: "Forwarding" in plane.log())
        service.settimeout(PATIENCE)
        with connect(port) as operator, service.accept()[0] as board:
            receiver, sender = (operator, board) if reader == "operator" else (board, operator)
            receiver.settimeout(PATIENCE)
            threading.Thread(target=offer_a_gigabyte, args=(sender,), daemon=True).start()
            # Fast at first, so that every window on the way has grown when the reader slows down.
            received = 0
            while received < 10 * MB:
                chunk = receiver.recv(MB if received < 8 * MB else 64 * 1024)
                assert chunk
                received += len(chunk)
                time.sleep(0 if received < 8 * MB else 0.03)
            assert_usable(plane)
            assert sent[0] - received < 100 * MB, "the sender must be held back"
            assert status_kib(agent.process, "VmHWM") < 4000
            sender.shutdown(socket.SHUT_RDWR)
