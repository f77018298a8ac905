"""What can go wrong between rankup and a cluster, each worded for the person who has to fix it."""

import json
from typing import Any

from rankup.base.errors import ClusterError


class KubeconfigError(ClusterError):
    """The kubeconfig is missing or unusable, so no request was made."""


class Unreachable(ClusterError):
    """No answer came. If the request changed something, it may or may not have been carried out."""


class Unauthorized(ClusterError):
    """The cluster does not know who we are, or the credential plugin would not say."""


class NotServed(ClusterError):
    """The cluster has no such kind, usually because its operator is not installed."""


class ApiError(ClusterError):
    """The API server refused a request. `status` is the Status object that it sent."""

    def __init__(self, message: str, code: int, status: dict[str, Any], hint: str = "") -> None:
        super().__init__(message, hint=hint)
        self.code = code
        self.status = status
        self.reason: str = status.get("reason", "")


class Invalid(ApiError):
    """400, 413 or 422: the request itself is at fault."""


class Forbidden(ApiError):
    """403: refused by RBAC, a quota or an admission policy."""

    @property
    def lacks_rights(self) -> bool:
        """Whether RBAC refused the caller, rather than a policy refusing the object."""
        return _is_about_rights(str(self.status.get("message", "")))


class NotFound(ApiError):
    """404."""


class Conflict(ApiError):
    """409: the name is taken, or a precondition no longer holds."""


class Gone(ApiError):
    """410: the server no longer has the history that a watch or a paged list asked for."""


_CLASSES: dict[int, type[ApiError]] = {
    400: Invalid,
    403: Forbidden,
    404: NotFound,
    409: Conflict,
    410: Gone,
    413: Invalid,
    422: Invalid,
}


def _is_about_rights(message: str) -> bool:
    return 'User "' in message and " cannot " in message


def from_status(code: int, status: dict[str, Any]) -> ApiError:
    message = str(status.get("message") or f"the API server answered HTTP {code}")
    hint = ""
    if code == 403 and _is_about_rights(message):
        hint = "check the namespace (-n) and context, or ask an administrator for this right"
    elif code == 429:
        hint = "the API server is overloaded; try again in a while"
    return _CLASSES.get(code, ApiError)(message, code, status, hint)


def from_response(code: int, body: bytes) -> ApiError:
    """Load balancers and proxies answer with text or HTML where the API server sends a Status."""
    try:
        status = json.loads(body)
    except ValueError:
        status = None
    if not isinstance(status, dict):
        text = " ".join(body[:200].decode(errors="replace").split())
        detail = f": {text}" if text and not text.startswith("<") else ""
        status = {"message": f"the API server answered HTTP {code}{detail}"}
    return from_status(code, status)


def is_transient(error: BaseException) -> bool:
    """Whether asking again later may work."""
    if isinstance(error, ApiError):
        return error.code == 429 or error.code >= 500
    return isinstance(error, Unreachable)
