"""Where each kind of object lives in the API."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from rankup.backends.kube.errors import from_status

Object = dict[str, Any]


@dataclass(frozen=True)
class Resource:
    api_version: str
    kind: str
    plural: str
    namespaced: bool = True

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def path(self, namespace: str | None, name: str | None = None, subresource: str | None = None) -> str:
        """The URL path of one object or, without a name, of the collection."""
        parts = [api_root(self.api_version)]
        if self.namespaced and namespace is not None:
            parts += ["namespaces", _segment(namespace)]
        parts.append(self.plural)
        parts += [_segment(part) for part in (name, subresource) if part is not None]
        return "/".join(parts)


def api_root(api_version: str) -> str:
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"


def _segment(name: str) -> str:
    # An empty name or `..` would address the collection, which turns a delete into a delete of all.
    if name in ("", ".", "..") or "/" in name or "%" in name:
        raise from_status(404, {"message": f"no Kubernetes object can be named {name!r}"})
    return quote(name, safe="")


CLAIMS = Resource("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
CONFIGMAPS = Resource("v1", "ConfigMap", "configmaps")
DAEMONSETS = Resource("apps/v1", "DaemonSet", "daemonsets")
EVENTS = Resource("v1", "Event", "events")
JOBS = Resource("batch/v1", "Job", "jobs")
NAMESPACES = Resource("v1", "Namespace", "namespaces", namespaced=False)
NODES = Resource("v1", "Node", "nodes", namespaced=False)
PODS = Resource("v1", "Pod", "pods")
QUOTAS = Resource("v1", "ResourceQuota", "resourcequotas")
SECRETS = Resource("v1", "Secret", "secrets")
SERVICE_ACCOUNTS = Resource("v1", "ServiceAccount", "serviceaccounts")
SERVICES = Resource("v1", "Service", "services")

# Every cluster has these, so they need no discovery request.
BUILT_IN = (
    CLAIMS,
    CONFIGMAPS,
    DAEMONSETS,
    EVENTS,
    JOBS,
    NAMESPACES,
    NODES,
    PODS,
    QUOTAS,
    SECRETS,
    SERVICE_ACCOUNTS,
    SERVICES,
)
