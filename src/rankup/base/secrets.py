"""Hide credentials in lines that are quoted from logs, since a diagnosis gets pasted into chats and tickets.

It knows them by their form or their label. A bare password with neither cannot be told from other text.
"""

from __future__ import annotations

import re

MASK = "***"

_LABEL = r"(?:token|secret|password|passwd|passphrase|credentials?|(?:api|access|private|account)[_-]?key)"
_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"()\b(?:hf_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|sk-|nvapi-|wandb_v1_|ya29\.|AIza)[\w-]{16,}",
        r"()\b(?:AKIA|ASIA)[0-9A-Z]{16}\b",
        r"()\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
        r"(://[^/\s:@]{0,200}:)[^/\s]{1,500}(?=@)",
        r"(\b(?:Bearer|Basic) )(?=[\w.~+/=-]*[0-9=])[\w.~+/=-]{8,}",
        r"(?i)([?&][\w-]{0,20}(?:sig|signature)=)[^&\s'\"]+",
        r"(?i)(wandb.{0,40}?\b)[0-9a-f]{40}\b",
        r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----).+",
        # Tokenizers print eos_token=</s> and the like, which is no secret and often the very error.
        rf"(?i)((?<!eos_)(?<!bos_)(?<!pad_)(?<!unk_){_LABEL}(?:_id)?\\?[\"']?(?: ?= ?|: ?)\\?[\"']?)"
        r"(?!None\b|null\b|true\b|false\b)[^\s\"'\\,&<]{4,}",
        rf"(?i)(--[\w-]{{0,30}}{_LABEL}(?: |', '))(?!-)[^\s\"']{{4,}}",
    )
]
_HINT = re.compile(
    r"hf_|gh[pousr]_|github_pat_|glpat-|xox|sk-|nvapi-|wandb|ya29|aiza|a[ks]ia|eyj|://|bearer|basic|sig"
    r"|token|secret|pass|credential|key"
)


def mask(text: str) -> str:
    """`text` with anything that looks like a credential replaced."""
    if not _HINT.search(text.lower()):
        return text
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\g<1>{MASK}", text)
    return text
