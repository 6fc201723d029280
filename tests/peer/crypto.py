"""Link keys, sealed streams and signed envelopes."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass

from jwcrypto import jwk, jws
from nacl import bindings as sodium

HEADER_BYTES = sodium.crypto_secretstream_xchacha20poly1305_HEADERBYTES
SEAL_BYTES = sodium.crypto_secretstream_xchacha20poly1305_ABYTES


def b64url(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def b64(data):
    return base64.b64encode(data).decode()


def unb64(text):
    return base64.b64decode(text, validate=True)


def link_key(text):
    assert re.fullmatch(r"[A-Za-z0-9_-]{43}", text), f"not a link key: {text!r}"
    return base64.urlsafe_b64decode(text + "=")


@dataclass(frozen=True)
class KeyPair:
    public: bytes
    secret: bytes

    @classmethod
    def generate(cls):
        return cls(*sodium.crypto_kx_keypair())

    @property
    def text(self):
        return b64url(self.public)


@dataclass(frozen=True)
class SessionKeys:
    to_node: bytes
    to_plane: bytes

    @classmethod
    def of_node(cls, ephemeral, plane_public):
        return cls(*sodium.crypto_kx_client_session_keys(ephemeral.public, ephemeral.secret, plane_public))

    @classmethod
    def of_plane(cls, static, node_ephemeral):
        received, sent = sodium.crypto_kx_server_session_keys(static.public, static.secret, node_ephemeral)
        return cls(sent, received)

    def rekeyed_by_node(self, ephemeral, static, plane_ephemeral):
        secrets = [sodium.crypto_scalarmult(pair.secret, plane_ephemeral) for pair in (ephemeral, static)]
        return self._mixed(*secrets, plane_ephemeral, static.public)

    def rekeyed_by_plane(self, ephemeral, node_ephemeral, node_static):
        secrets = [sodium.crypto_scalarmult(ephemeral.secret, public) for public in (node_ephemeral, node_static)]
        return self._mixed(*secrets, ephemeral.public, node_static)

    def _mixed(self, *parts):
        material = b"".join([b"limpet/1 rekey", self.to_node, self.to_plane, *parts])
        digest = sodium.crypto_generichash_blake2b_salt_personal(material, digest_size=64)
        return SessionKeys(digest[:32], digest[32:])


class Sealer:
    """One direction's sending half. The stream header rides on the first message."""

    def __init__(self, key):
        self._state = sodium.crypto_secretstream_xchacha20poly1305_state()
        self._header = sodium.crypto_secretstream_xchacha20poly1305_init_push(self._state, key)

    def seal(self, plaintext, tag=0):
        header, self._header = self._header, b""
        return header + sodium.crypto_secretstream_xchacha20poly1305_push(self._state, plaintext, None, tag)


class Opener:
    """One direction's receiving half."""

    def __init__(self, key):
        self._key, self._state = key, None

    def open(self, message):
        if self._state is None:
            self._state = sodium.crypto_secretstream_xchacha20poly1305_state()
            sodium.crypto_secretstream_xchacha20poly1305_init_pull(self._state, message[:HEADER_BYTES], self._key)
            message = message[HEADER_BYTES:]
        plaintext, tag = sodium.crypto_secretstream_xchacha20poly1305_pull(self._state, message)
        assert tag == sodium.crypto_secretstream_xchacha20poly1305_TAG_MESSAGE
        return plaintext


def signing_key():
    return jwk.JWK.generate(kty="EC", crv="P-256")


def public_jwk(text):
    key = jwk.JWK.from_json(text)
    assert (key["kty"], key["crv"], key.has_private) == ("EC", "P-256", False), text
    key.get_op_key("verify")  # Refuses a point that is off the curve.
    return key


def keys_fingerprint(control_key, link_public):
    point = link_key(control_key["x"]) + link_key(control_key["y"])
    return hashlib.sha256(b"limpet/1 keys" + point + link_public).digest()[:16]


def sign(key, claims, header=None):
    """A compact JWS. `claims` may be bytes, for payloads that no JSON writer would produce."""
    token = jws.JWS(claims if isinstance(claims, bytes) else json.dumps(claims).encode())
    token.add_signature(key, None, json.dumps(header or {"alg": "ES256", "typ": "JWT"}))
    return token.serialize(compact=True)


def verify(key, compact):
    token = jws.JWS()
    token.deserialize(compact, key, alg="ES256")
    assert token.jose_header == {"alg": "ES256", "typ": "JWT"}
    return json.loads(token.payload)
