"""The object from which a controller makes pods: a Job, a JobSet, an MPIJob and the like."""

from rankup.runs.cluster.labels import KUEUE_QUEUE
from rankup.runs.cluster.view import View, dig


class Workload(View):
    """A workload of any kind, whether or not rankup made it."""

    @property
    def is_suspended(self) -> bool:
        """Whether its controller has been told to make no pods. Kubeflow's kinds keep that under `runPolicy`."""
        return bool(dig(self.raw, "spec", "suspend") or dig(self.raw, "spec", "runPolicy", "suspend"))

    @property
    def is_untouched(self) -> bool:
        """Whether no controller has written anything about it."""
        return not self.status

    @property
    def edits(self) -> int:
        """How often its spec has been changed, as by each suspension and each resumption."""
        return int(self.metadata.get("generation") or 1) - 1

    @property
    def has_failed_indexes(self) -> bool:
        """Whether an Indexed Job has given up on one of its pods."""
        return bool(self.status.get("failedIndexes"))

    @property
    def queue(self) -> str:
        """The Kueue queue that it names, or the empty string."""
        return self.label(KUEUE_QUEUE)

    @property
    def pod_labels(self) -> dict[str, str]:
        """The labels by which a Job or a StatefulSet selects its pods."""
        return dig(self.raw, "spec", "selector", "matchLabels") or {}
