"""Tell envsubst's placeholders from variables that belong to the running pod.

Both are written `$NAME`. A file is taken for a template when one stands where nothing in a pod would
expand it, such as in an image name or a replica count.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from yaml import MappingNode, Node, ScalarNode, SequenceNode

# `$$NAME`, `\$NAME` and `${DOLLAR}NAME` are ways of hiding a variable from the renderer.
REFERENCE = re.compile(r"\$\$|\\\$|\$\{DOLLAR\}|\$(?:\{([A-Za-z_]\w*)(?::?[-=?][^}]{0,500})?\}|([A-Za-z_]\w*))")
_RUN_TIME = re.compile(
    r"(LD_LIBRARY_|PYTHON|LIBRARY_|C|MAN)?PATH|LD_PRELOAD|HOSTNAME|HOME|PWD|RANDOM|SECONDS"
    r"|(LOCAL_|NODE_|GROUP_)?RANK|JOB_COMPLETION_INDEX|V[CK]_TASK_INDEX|(OMPI_COMM|OMPI_MCA_orte|PMIX?|PET)_\w+"
)
_FREE_TEXT = frozenset({"command", "args", "value", "data", "stringData", "annotations"})


def references(text: str) -> list[str]:
    """The names in `$NAME` and `${NAME}`, in order."""
    if "$" not in text:
        return []
    return [braced or bare for braced, bare in REFERENCE.findall(text) if braced or bare]


def is_unknown(text: str) -> bool:
    """Whether something will replace part of this text before it is used."""
    return "$" in text or "{{" in text or "`" in text


def is_run_time(name: str) -> bool:
    """Whether only the running pod can know this variable's value."""
    return _RUN_TIME.fullmatch(name) is not None


def certain(root: Node) -> Iterator[str]:
    """The names that must be placeholders, because of where they stand."""
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, ScalarNode):
            if "$" in node.value:
                yield from references(node.value)
        elif isinstance(node, SequenceNode):
            pending += node.value
        elif isinstance(node, MappingNode):
            pending += [
                value for key, value in node.value if isinstance(key, ScalarNode) and key.value not in _FREE_TEXT
            ]
