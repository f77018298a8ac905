"""The Secrets that `run` makes and `render` leaves out: the keys, and secret-looking variables."""

import base64
import contextlib
import os

from rankup import kinds
from rankup.backends.kube import SECRETS, Client, Object
from rankup.backends.kubernetes.snapshot import Snapshot
from rankup.base.errors import ClusterError
from rankup.plan.model import Plan


def secrets(plan: Plan, labels: dict[str, str]) -> list[Object]:
    """The run's own Secrets. The keys are new on every call, and never touch a disk here."""
    contents = {"env": {name: value.encode(errors="surrogateescape") for name, value in plan.private.items()}}
    if kinds.needs_key(plan):
        contents["key"] = {"key": os.urandom(16).hex().encode()}
    if kinds.needs_ssh_key(plan):
        contents["ssh"] = _key_pair()
    return [
        {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": f"{plan.id}-{suffix}", "labels": dict(labels)},
            "immutable": True,
            "data": {key: base64.b64encode(value).decode() for key, value in data.items()},
        }
        for suffix, data in contents.items()
        if data
    ]


def _key_pair() -> dict[str, bytes]:
    """ECDSA, because the sshd of a FIPS image refuses Ed25519."""
    # Only MPI runs should pay for this import.
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import (
        Encoding,
        NoEncryption,
        PrivateFormat,
        PublicFormat,
    )

    key = ec.generate_private_key(ec.SECP256R1())
    return {
        "id": key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()),
        "id.pub": key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n",
    }


def values_given_to(client: Client, found: Snapshot) -> list[str]:
    """What the run's pods have from Secrets as variables, as far as the caller may read it. It is for masking."""
    values = []
    for name, keys in found.gang[0].spec.secret_variables.items() if found.gang else ():
        with contextlib.suppress(ClusterError):
            data = (client.find(SECRETS, name) or {}).get("data") or {}
            texts = {key: base64.b64decode(value).decode(errors="replace") for key, value in data.items()}
            values += [text for key, text in texts.items() if (keys is None or key in keys) and len(text) >= 6]
    return values
