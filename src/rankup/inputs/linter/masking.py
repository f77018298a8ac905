"""The masker for one file, whose quoted lines and diffs end up in CI logs."""

from __future__ import annotations

from rankup.base import secrets
from rankup.base.errors import InputError
from rankup.inputs import workload
from rankup.inputs.workload import Manifest


def masker_for(text: str, parsed: Manifest | None = None) -> secrets.Masker:
    """It knows the secrets that the file holds, even if it is not valid YAML. `parsed` saves parsing it again."""
    if not secrets.may_name_one(text):
        return secrets.Masker(())
    try:
        documents = [document.data() for document in (parsed or workload.parse(text)).documents]
    except InputError:
        documents = []
    return secrets.Masker(secrets.values_in(text, documents))
