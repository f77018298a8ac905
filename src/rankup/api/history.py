"""Save a run's history as a folder."""

from __future__ import annotations

import contextlib
from pathlib import Path

from rankup.api.places import PathLike
from rankup.api.runs import attach, check_id
from rankup.backends.saved import SavedRun
from rankup.backends.saved.writing import new_folder
from rankup.runs import Run


def save(
    run: Run | PathLike,
    output: PathLike,
    *,
    source: str | None = None,
    image: str | None = None,
    local: bool = False,
    namespace: str | None = None,
    context: str | None = None,
    kubeconfig: PathLike | None = None,
) -> Run:
    """Write a run's journal and every attempt's logs into a new folder, and return the run as read from there.

    They come from the run's `history` volume, or else from its pods.

    Args:
        source: `pvc:NAME` or `gcs:BUCKET`, for a run that has been removed. `run` is then its id.
        image: for the pod that reads `source`; it needs `sh` and `tar`. By default busybox.
    """
    with contextlib.ExitStack() as stack:
        if source:
            from rankup.backends.kubernetes.backend import KubernetesBackend

            run_id = check_id(run.id if isinstance(run, Run) else str(run))
            folder = stack.enter_context(new_folder(Path(output)))
            KubernetesBackend(namespace, context, kubeconfig).save_from(source, run_id, image, folder)
        else:
            if not isinstance(run, Run):
                found = attach(run, local=local, namespace=namespace, context=context, kubeconfig=kubeconfig)
                run = stack.enter_context(found)
            run.save(stack.enter_context(new_folder(Path(output))))
    return SavedRun(Path(output))
