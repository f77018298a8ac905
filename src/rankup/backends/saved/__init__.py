"""A run's history as a folder, read with no cluster. `rankup.agent.protocol.stored` describes the form."""

from rankup.backends.saved.layout import is_history
from rankup.backends.saved.run import SavedBackend, SavedRun

__all__ = ["SavedBackend", "SavedRun", "is_history"]
