"""The tables hold together, and every signature recognises its own example."""

import pytest

from rankup.tools.diagnose.rules import RULES
from rankup.tools.diagnose.scan import classify
from rankup.tools.diagnose.signatures import causes, signatures


@pytest.mark.parametrize("signature", signatures(), ids=lambda signature: signature.name)
def test_a_signature_matches_its_example(signature):
    assert signature in [found for found, _ in classify(signature.example)]


def test_every_name_in_the_tables_exists():
    names = {signature.name for signature in signatures()} | {"failed"}
    assert {signature.cause for signature in signatures()} - {""} <= causes().keys()
    assert {signature.rule for signature in signatures()} - {""} == RULES.keys()
    assert {need for signature in signatures() for need in signature.needs} <= names
    assert all(signature.says for signature in signatures() if signature.symptom)
