"""A second implementation of node protocol 14, written from its specification to check Limpet against.

It shares no code with the product: the link is libsodium's, envelopes are jwcrypto's and framing is websockets'.
`Plane` and `Node` play the two roles. Each checks whatever the other side sends against the tables in `shapes`.
"""

from .link import MAX_FRAME, Closed, Refused
from .node import Node
from .plane import Plane

__all__ = ["MAX_FRAME", "Closed", "Node", "Plane", "Refused"]
