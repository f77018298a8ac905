"""Findings that come from reading a file rather than from a workload in it."""

from __future__ import annotations

import difflib
import unicodedata
from collections.abc import Iterator

from rankup.inputs.linter import schema
from rankup.inputs.linter.registry import Hit, declare
from rankup.inputs.linter.schema import RETIRED
from rankup.inputs.workload import Manifest
from rankup.inputs.workload.placeholders import is_unknown

declare(
    "invalid-yaml",
    "error",
    "files",
    """A file that names a workload's kind but cannot be read as YAML.

    kubectl stops at the same place. Other broken files in a folder are passed over.
    """,
)
declare(
    "unrendered-template",
    "warning",
    "files",
    """A Helm or other template that is not YAML until it is rendered.

    Nothing in it is checked. Render it first: `helm template CHART | rankup lint -`.
    """,
)
declare(
    "invalid-job",
    "error",
    "files",
    """A job file or madengine config that rankup would refuse or warn about.

    The file goes through the same reader and planner as in `rankup run`. What the command line can still
    supply, such as the image or an unset `${{ env.X }}`, is not an error.
    """,
)
declare(
    "unknown-rule",
    "warning",
    "files",
    """A `# rankup: ignore[...]` comment that names no rule, and so switches nothing off.

    Bad: # rankup: ignore[no-shm]
    Good: # rankup: ignore[missing-shm]
    """,
)
declare(
    "unknown-api",
    "error",
    "files",
    """A workload's `kind` or `apiVersion` that is nearly right.

    No cluster serves it. A version that rankup has not heard of is a warning, and its fields are not checked.

    Bad: {apiVersion: kubeflow.org/v2beta1, kind: MpiJob}
    Good: {apiVersion: kubeflow.org/v2beta1, kind: MPIJob}
    """,
)


def unknown_apis(manifest: Manifest) -> Iterator[Hit]:
    """Without this, a slip in either line would make the whole object pass unseen."""
    known = [key.split() for key in schema.table()[0]]
    retired = {each.root for each in manifest.workloads if each.version in RETIRED.get(each.kind, ())}
    for root in manifest.documents:
        api, kind = root["apiVersion"].text or "", root["kind"].text or ""
        if not api or [api, kind] in known or root in retired or is_unknown(api):
            continue
        loose = unicodedata.normalize("NFKC", kind).strip(" .").lower()
        meant = {version: name for version, name in known if name.lower() == loose}
        group = api.rpartition("/")[0].lower()
        ours = [version for version in meant if version.rpartition("/")[0] == group]
        close = difflib.get_close_matches(api.lower(), ours or meant, 1, 0 if ours else 0.85)
        if not close:
            continue  # another project's kind of the same name
        newer = ours and kind == meant[close[0]] and api == api.lower().strip(" .")
        yield Hit(
            root["kind" if api in meant else "apiVersion"],
            f"rankup knows no {kind} in {api}, and a cluster that does not serve it refuses the object",
            f"did you mean {meant[close[0]]} in {close[0]}?",
            severity="warning" if newer else None,
            rule="unknown-api",
        )
