"""The masker for one file, whose quoted lines and diffs end up in CI logs."""

from __future__ import annotations

from rankup.base import secrets
from rankup.base.errors import InputError
from rankup.inputs import workload


def masker_for(text: str) -> secrets.Masker:
    """It knows the secrets that the file holds, even if the file is not valid YAML."""
    if not secrets.may_name_one(text):
        return secrets.Masker(())
    try:
        documents = [document.data() for document in workload.parse(text).documents]
    except InputError:
        documents = []
    return secrets.Masker(secrets.values_in(text, documents))
