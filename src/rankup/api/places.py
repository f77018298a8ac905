"""The one place that chooses a backend."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from rankup.backends.kube import Client
    from rankup.runs.backend import Backend

PathLike = str | os.PathLike[str]


class Where(TypedDict, total=False):
    """The arguments that say where to look for a run."""

    local: bool
    namespace: str | None
    context: str | None
    kubeconfig: PathLike | None


def backend(
    folder: PathLike | None = None,
    *,
    local: bool = False,
    namespace: str | None = None,
    context: str | None = None,
    kubeconfig: PathLike | None = None,
    client: Client | None = None,
) -> Backend:
    """This machine's with `local`; that of saved folders if `folder` is one; else the cluster's."""
    if local:
        from rankup.backends.local import LocalBackend

        return LocalBackend()
    if folder is not None and _is_meant_as_folder(folder):
        from rankup.backends.saved import SavedBackend

        return SavedBackend()
    from rankup.backends.kubernetes.backend import KubernetesBackend

    return KubernetesBackend(namespace, context, kubeconfig, client)


def _is_meant_as_folder(reference: PathLike) -> bool:
    """A run may share its name with a folder of other things, such as its code."""
    if not os.path.isdir(reference):
        return False
    from rankup.backends.saved import is_history

    return not isinstance(reference, str) or os.sep in reference or is_history(reference)
