"""How a node and the lead prove to each other that they hold the run's key, without sending it."""

from __future__ import annotations

import hmac
import json
import os
import socket

from rankup.agent.protocol import codec, wire
from rankup.agent.protocol.messages import Challenge, Hello, Identity, Welcome


def nonce() -> str:
    return os.urandom(16).hex()


def sign(key: str, *parts: str) -> str:
    return hmac.new(key.encode(), json.dumps(parts).encode(), "sha256").hexdigest()


def same(given: str, expected: str) -> bool:
    """Compares in constant time. `given` may be any text."""
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def hello(key: str, run: str, identity: Identity, challenge: Challenge, own_nonce: str) -> Hello:
    """A node's answer. It is good for this challenge alone, so it cannot be replayed."""
    return Hello(run, identity, own_nonce, sign(key, "node", run, challenge.nonce, own_nonce, codec.dumps(identity)))


def is_genuine(key: str, run: str, challenge: Challenge, given: Hello) -> bool:
    return same(given.proof, hello(key, run, given.identity, challenge, given.nonce).proof)


def welcome(key: str, accepted: Hello) -> Welcome:
    return Welcome(sign(key, "lead", accepted.proof))


def greet(sock: socket.socket, key: str, run: str, identity: Identity) -> bool:
    """A node's side of the greeting, on a blocking socket. Returns whether the other side is this run's lead."""
    reader = wire.Reader((Challenge,), wire.GREETING_LIMIT)
    try:
        said = hello(key, run, identity, reader.receive(sock), nonce())
        sock.sendall(wire.frame(said))
        reader.expect((Welcome,), wire.GREETING_LIMIT)
        return same(reader.receive(sock).proof, welcome(key, said).proof)
    except (OSError, codec.Malformed):
        return False
