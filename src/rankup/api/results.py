"""Bring back a run's metrics and files."""

from __future__ import annotations

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rankup.backends.kube import Client
from rankup.backends.kubernetes.files import download
from rankup.base.errors import ClusterError, InputError, Problem
from rankup.runs import Run
from rankup.tools.results.archive import Unpacked, unpack
from rankup.tools.results.report import Results


def collect(run: Run, output: str | Path | None = None, *, overwrite: bool = False) -> Results:
    """A run's metrics so far, whether it runs, succeeded or failed. With `output`, also its files.

    Args:
        output: the local folder that receives the run's `results:` folder, and a madengine run's `perf.csv`.
        overwrite: whether a local file that differs from the run's is replaced. Otherwise it is an error.
    """
    status = run.status()
    results = Results.read(run.record, status, run.logs())
    if output is None:
        return results
    results.folder = Path(output)
    client: Client | None = getattr(run, "client", None)
    if results.remote_folder and client:
        _fetch(client, results, results.remote_folder, results.folder, overwrite)
    else:
        why = "a local run's files are already on this machine" if results.remote_folder else "it has no `results:`"
        results.warnings.append(Problem(f"{run.id} has no files to bring back: {why}", severity="warning"))
    if results.from_madengine and "perf.csv" not in results.files:
        results.add_to_perf_csv(results.folder / "perf.csv")
        results.files["perf.csv"] = (results.folder / "perf.csv").stat().st_size
    return results


def _fetch(client: Client, results: Results, remote: str, folder: Path, overwrite: bool) -> None:
    """Unpack while the stream arrives, so that checkpoints need neither memory nor a second copy on disk."""
    reading, writing = os.pipe()

    def receive() -> Unpacked:
        with open(reading, "rb") as stream:
            unpacked = unpack(stream, folder, overwrite)
            while stream.read(2**16):  # tar's padding
                pass
            return unpacked

    said: str | None = ""
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(receive)
        # A broken pipe means that unpacking failed, and `result` raises the reason.
        with contextlib.suppress(BrokenPipeError), open(writing, "wb") as pipe:
            said = download(client, results.id, remote, pipe.write)
        unpacked = received.result()
    if said is None:
        results.warnings.append(Problem(f"the run has not made its folder {remote}", severity="warning"))
    elif not unpacked.whole:
        raise ClusterError(f"the copy of {remote} broke off after {len(unpacked.files)} files", "try again")
    elif said:
        results.warnings.append(Problem(said, severity="warning"))
    if unpacked.kept:
        message = f"{len(unpacked.kept)} files here differ from the run's, such as {unpacked.kept[0]}"
        raise InputError(message, "add --overwrite, or choose another folder", file=str(folder))
    results.files = unpacked.files
    results.warnings += unpacked.warnings
