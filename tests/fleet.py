"""What the fleet tests share."""

import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress


@contextmanager
def serving(handle):
    """A loopback server that calls `handle(socket)` in a thread for each connection. Yields its port."""

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 512

        def finish_request(self, request, _):
            with suppress(OSError):
                handle(request)

    with Server(("127.0.0.1", 0), None) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


class Relay:
    """A path to a loopback port that a test can hold up or cut. While `is_down()`, it drops whatever comes."""

    def __init__(self, to, is_down=lambda: False):
        self.carried, self.is_held = 0, threading.Event()
        self._to, self._is_down, self._open = to, is_down, []
        self._limit, self._released = None, threading.Event()

    def __enter__(self):
        self._serving = serving(self._carry)
        self.port = self._serving.__enter__()
        return self

    def __exit__(self, *_):
        self._serving.__exit__(None, None, None)
        self.cut()

    def hold_after(self, count):
        """Stops carrying after that many more bytes, until `release` or `cut`."""
        self.is_held.clear()
        self._limit, self._released = self.carried + count, threading.Event()

    def release(self):
        self._limit = None
        self._released.set()

    def cut(self):
        while self._open:
            with suppress(OSError):
                self._open.pop().shutdown(socket.SHUT_RDWR)
        self.release()

    def _carry(self, near):
        with socket.create_connection(("127.0.0.1", self._to)) as far:
            self._open += [near, far]
            back = threading.Thread(target=self._pump, args=[far, near], daemon=True)
            back.start()
            self._pump(near, far)
            back.join()

    def _pump(self, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (chunk := source.recv(1 << 16)) and not self._is_down():
                if (limit := self._limit) is not None and self.carried >= limit:
                    self.is_held.set()
                    self._released.wait()
                sink.sendall(chunk)
                self.carried += len(chunk)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def behind(relay, plane, name="board"):
    """An online agent whose only way to the plane is the relay."""
    agent = plane.agent(name)
    agent.cli("enroll", plane.join().replace(f":{plane.port}", f":{relay.port}"), "--name", name)
    agent.start()
    plane.wait_for(name)
    return agent


def member(plane, name, node, access):
    """Makes a user with one grant. Returns their token and the grant's id."""
    plane.request("POST", "/api/users", {"name": name})
    grant = plane.request("POST", "/api/grants", {"user": name, "node": node, "access": access})[1]
    return plane.request("POST", "/api/tokens", {"name": "test", "user": name})[1]["token"], grant["id"]


def forward(plane, node, target):
    """Starts `limpet forward` to a port on the node's loopback. Returns the process and its port."""
    process = plane.spawn("forward", node, f"0:127.0.0.1:{target}", stdout=subprocess.PIPE, text=True)
    return process, int(process.stdout.readline().split()[1].split(":")[1])
