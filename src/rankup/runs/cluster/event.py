"""A Kubernetes event: what a controller, the scheduler or a kubelet said about another object."""

from rankup.runs.cluster.view import View, dig

# The reasons with which controllers say that they could not make a workload's pods.
CREATION_FAILURES = ("FailedCreate", "ValidationError", "MPIJobFailed", "JobCreationFailed")


def to_the_second(timestamp: str) -> str:
    """An RFC 3339 time in UTC, cut so that times of different precision compare as text."""
    return timestamp[: len("2006-01-02T15:04:05")]


class Event(View):
    """One event. It outlives the trouble that it reports, and often the object too."""

    @property
    def type(self) -> str:
        return self.raw.get("type") or "Normal"

    @property
    def is_warning(self) -> bool:
        return self.type == "Warning"

    @property
    def reason(self) -> str:
        return self.raw.get("reason") or ""

    @property
    def message(self) -> str:
        return self.raw.get("message") or ""

    @property
    def about_kind(self) -> str:
        return dig(self.raw, "involvedObject", "kind") or ""

    @property
    def about_name(self) -> str:
        return dig(self.raw, "involvedObject", "name") or ""

    @property
    def about(self) -> str:
        """The object that it is about, as kubectl names it."""
        return f"{self.about_kind.lower()}/{self.about_name}"

    @property
    def last_seen(self) -> str:
        """When it last happened, to the second. Each generation of the events API has its own field for that."""
        seen = dig(self.raw, "series", "lastObservedTime") or self.raw.get("lastTimestamp") or self.raw.get("eventTime")
        return to_the_second(seen or self.created)

    def happened_since(self, timestamp: str) -> bool:
        """Whether it last happened in that second or later."""
        return self.last_seen >= to_the_second(timestamp)
