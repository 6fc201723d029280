"""One WebSocket, plain or sealed, with nothing hidden from the test that holds it."""

import contextlib
import json
import queue
import socket
import threading
from urllib.parse import urlsplit

from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.protocol import State
from websockets.uri import parse_uri

from .crypto import Opener, Sealer

MAX_FRAME = 1 << 20
PATIENCE = 30


class Closed(Exception):
    """The other side ended the link. A dropped connection has code 1006."""

    def __init__(self, code, reason):
        super().__init__(code, reason)
        self.code, self.reason = code, reason


class Refused(Exception):
    """An HTTP request or upgrade was turned down."""

    def __init__(self, status, body=None):
        super().__init__(status, body)
        self.status, self.body = status, body


def encode(frame):
    return frame if isinstance(frame, bytes) else json.dumps(frame, separators=(",", ":")).encode()


class Link:
    def __init__(self, sock, protocol):
        self.sock, self._protocol = sock, protocol
        self.sealer = self.opener = None
        self.sent = []  # Every message as it went on the wire, for replays.
        self.rekeyed, self.frames = False, []
        self.end = None  # A `Closed`, once the other side has gone.
        self._inbox = queue.Queue()
        self._writing = threading.RLock()
        self._parsing = threading.Lock()
        sock.settimeout(None)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @classmethod
    def dial(cls, url, headers):
        parts = urlsplit(url)
        sock = socket.create_connection((parts.hostname, parts.port), PATIENCE)
        protocol = ClientProtocol(parse_uri(url), max_size=None)
        request = protocol.connect()
        request.headers.update(headers)
        protocol.send_request(request)
        sock.sendall(b"".join(protocol.data_to_send()))
        # Byte by byte, so that the first frames are left for the reader thread.
        while not (events := protocol.events_received()):
            byte = sock.recv(1)
            assert byte, "the upgrade got no answer"
            protocol.receive_data(byte)
        if protocol.state is not State.OPEN:
            sock.close()
            raise Refused(events[0].status_code, bytes(events[0].body))
        return cls(sock, protocol)

    def use_keys(self, sending, receiving):
        self.sealer, self.opener = Sealer(sending), Opener(receiving)

    def send_wire(self, message):
        """Sends a str as a text message and bytes as a binary one, untouched."""
        with self._writing:
            self.sent.append(message)
            with self._parsing:
                if self._protocol.state is not State.OPEN:
                    return
                if isinstance(message, str):
                    self._protocol.send_text(message.encode())
                else:
                    self._protocol.send_binary(message)
            self._flush()

    def send_bytes(self, data):
        """Writes beneath the WebSocket framing."""
        with self._writing, contextlib.suppress(OSError):
            self.sock.sendall(data)

    def send_plain(self, frame):
        self.send_wire(encode(frame).decode())

    def send(self, frame):
        with self._writing:
            if self.sealer:
                self.send_wire(self.sealer.seal(encode(frame)))
            else:
                self.send_plain(frame)

    def receive_wire(self, timeout=PATIENCE):
        try:
            message = self._inbox.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError(f"no frame within {timeout} s") from None
        if isinstance(message, Closed):
            self._inbox.put(message)
            raise message
        assert len(message) <= MAX_FRAME, f"a frame of {len(message)} bytes"
        return message

    def receive(self, timeout=PATIENCE):
        """The next JSON message. The binary frames of limpet/1, which start below any JSON, go to `frames`."""
        while True:
            message = self.receive_wire(timeout)
            assert isinstance(message, bytes if self.opener else str), f"wrong kind of frame: {message!r}"
            plaintext = self.opener.open(message) if self.opener else message
            if not (self.rekeyed and plaintext < b"\t"):
                return json.loads(plaintext)
            self.frames.append(plaintext)

    def closed(self, timeout=PATIENCE):
        """Waits for the other side to close, and returns its (code, reason)."""
        self._reader.join(timeout)
        assert self.end, "the link stayed open"
        return self.end.code, self.end.reason

    def close(self, code=1000, reason=""):
        with self._parsing:
            if self._protocol.state is State.OPEN:
                self._protocol.send_close(code, reason)
        self._flush()

    def drop(self):
        """Ends the connection without a close frame, as a crash would."""
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)

    def _flush(self):
        with self._writing, contextlib.suppress(OSError):
            with self._parsing:
                chunks = self._protocol.data_to_send()
            for chunk in chunks:
                if chunk:
                    self.sock.sendall(chunk)
                else:
                    self.sock.shutdown(socket.SHUT_WR)

    def _read(self):
        end, kind, parts = Closed(1006, ""), None, []
        with self.sock, contextlib.suppress(OSError):
            while end.code == 1006 and (data := self.sock.recv(1 << 16)):
                with self._parsing:
                    self._protocol.receive_data(data)
                    frames = [event for event in self._protocol.events_received() if isinstance(event, Frame)]
                for frame in frames:
                    if frame.opcode is Opcode.CLOSE:
                        end = Closed(int(self._protocol.close_rcvd.code), self._protocol.close_rcvd.reason)
                    if frame.opcode in (Opcode.CLOSE, Opcode.PING, Opcode.PONG):
                        self._flush()
                        continue
                    if frame.opcode is not Opcode.CONT:
                        kind, parts = frame.opcode, []
                    parts.append(bytes(frame.data))
                    if frame.fin:
                        message = b"".join(parts)
                        self._inbox.put(message.decode() if kind is Opcode.TEXT else message)
        self.end = end
        self._inbox.put(end)
