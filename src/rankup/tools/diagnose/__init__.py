"""Why a run is pending, hung or dead, from its logs, its ranks' stacks and what Kubernetes says of it.

Nothing here reaches a cluster: the backends gather, and this package reasons.
"""

from rankup.tools.diagnose.model import Diagnosis, Echo, Evidence, StackGroup

__all__ = ["Diagnosis", "Echo", "Evidence", "StackGroup"]
