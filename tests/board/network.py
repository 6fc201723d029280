"""A network namespace that holds one board's tap device. It needs no privileges."""

import contextlib
import socket
import subprocess
import sys
import threading

HOST = "10.77.0.1"
"""The test's address, as the board sees it."""

_SET_UP = f"""
ip link set lo up && ip tuntap add tap0 mode tap && ip address add {HOST}/24 dev tap0 && ip link set tap0 up &&
echo ready && exec cat
"""
_HAND_OVER_LISTENER = f"""
import socket, sys
listener = socket.create_server(("{HOST}", int(sys.argv[1])))
socket.send_fds(socket.socket(fileno=0), [b"."], [listener.fileno()])
"""


class Network:
    def __init__(self):
        command = ["unshare", "--map-root-user", "--net", "sh", "-c", _SET_UP]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"ready\n", "could not make a network namespace with a tap"
        self.prefix = ["nsenter", f"--target={self._holder.pid}", "--user", "--net", "--preserve-credentials"]
        """Runs a command inside the namespace."""
        self.on_download = lambda total: None
        """Called, and free to block, before bytes go to the board; `total` counts those of that connection."""
        self._listeners = []

    def expose(self, port):
        """Lets the board reach this machine's 127.0.0.1:port as HOST:port."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command = [*self.prefix, sys.executable, "-c", _HAND_OVER_LISTENER, str(port)]
            subprocess.run(command, stdin=theirs, check=True)
            listener = socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])
        self._listeners.append(listener)
        threading.Thread(target=self._accept, args=(listener, port), daemon=True).start()

    def _accept(self, listener, port):
        with listener, contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=(listener.accept()[0], port), daemon=True).start()

    def _relay(self, board, port):
        with board, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
            upload = threading.Thread(target=_pump, args=(board, server, lambda total: None), daemon=True)
            upload.start()
            _pump(server, board, lambda total: self.on_download(total))
            upload.join()

    def close(self):
        for listener in self._listeners:
            listener.shutdown(socket.SHUT_RDWR)
        self._holder.communicate()


def _pump(source, sink, before_sending):
    total = 0
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while chunk := source.recv(65536):
            total += len(chunk)
            before_sending(total)
            sink.sendall(chunk)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
