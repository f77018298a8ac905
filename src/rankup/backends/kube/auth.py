"""Turn a kubeconfig's user into headers and a client certificate, and know when they run out."""

import base64
import json
import math
import os
import subprocess
import time
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from urllib.parse import quote

from rankup.backends.kube.errors import Unauthorized
from rankup.backends.kube.kubeconfig import Config, Section

PLUGIN_VERSIONS = ("client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1")
PLUGIN_TIMEOUT = 300.0  # long enough for a login in a browser
TOKEN_FILE_LIFE = 60.0  # the kubelet rewrites projected tokens long before they expire


@dataclass(frozen=True, eq=False)
class Credentials:
    authorization: str = field(default="", repr=False)
    certificate: bytes = field(default=b"", repr=False)  # PEM: the chain, then the key
    expires: float = math.inf  # by the wall clock, which keeps running while a laptop sleeps


def obtain(config: Config) -> Credentials:
    """Read or fetch credentials. May block on a plugin."""
    user = config.user
    certificate, key = user.blob("client-certificate"), user.blob("client-key")
    if bool(certificate) != bool(key):
        raise user.error("a client certificate needs both `client-certificate` and `client-key`")
    pem = certificate + b"\n" + key if key else b""
    if user.text("tokenFile"):
        token = user.read_file("tokenFile").decode("utf-8-sig", errors="replace")
        return Credentials(_bearer(token, user), pem, time.time() + TOKEN_FILE_LIFE)
    if token := user.text("token") or _provider_token(user):
        return Credentials(_bearer(token, user), pem)
    if user.text("username"):
        pair = f"{user.text('username')}:{user.text('password')}"
        return Credentials(f"Basic {base64.b64encode(pair.encode()).decode()}", pem)
    if user.get("exec", dict) and not pem:
        return _from_plugin(config)
    return Credentials(certificate=pem)


def impersonation(user: Section) -> list[tuple[str, str]]:
    """The headers for `as` and its kin. Ignoring them would act with more rights than were asked for."""
    headers = [("Impersonate-User", user.text("as")), ("Impersonate-Uid", user.text("as-uid"))]
    headers += [("Impersonate-Group", str(group)) for group in user.get("as-groups", list)]
    extra = user.child("as-user-extra")
    for key in extra.values:
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", str(item)) for item in extra.get(key, list)]
    return [(name, value) for name, value in headers if value]


def rejection(config: Config) -> Unauthorized:
    """What to say when the server answers 401 to fresh credentials."""
    if command := config.user.child("exec").text("command"):
        hint = f"log in again so that `{command}` gives valid ones, for an identity that the cluster knows"
    else:
        hint = f"log in again, or renew the credentials of {config.user.label} in {config.user.file}"
    return Unauthorized(
        f"the cluster rejected the credentials of context {config.context!r}: expired or not valid",
        hint=hint,
    )


def _bearer(token: str, user: Section) -> str:
    token = token.strip()
    # The HTTP library would refuse such a header with a message that quotes it.
    if not token or not token.isascii() or not token.isprintable():
        raise user.error("the token is empty, or holds a line break or another character that no token has")
    return f"Bearer {token}"


def _provider_token(user: Section) -> str:
    provider = user.child("auth-provider")
    if not provider.values:
        return ""
    if provider.text("name") == "oidc" and (token := provider.child("config").text("id-token")):
        return token
    remedies = {
        "gcp": "install gke-gcloud-auth-plugin and run `gcloud container clusters get-credentials` again",
        "azure": "run `kubelogin convert-kubeconfig`",
        "oidc": "run any kubectl command to log in",
    }
    name = provider.text("name")
    raise user.error(
        f"the auth-provider {name!r} gives no token", hint=remedies.get(name, "use an `exec` plugin instead")
    )


def _from_plugin(config: Config) -> Credentials:
    plugin = config.user.child("exec")
    if plugin.text("apiVersion") not in PLUGIN_VERSIONS:
        raise plugin.error(
            f"`apiVersion` must be {' or '.join(PLUGIN_VERSIONS)}",
            hint="update your cloud's tool and have it write the kubeconfig again",
        )
    output = _run_plugin(plugin, config.cluster)
    try:
        status = json.loads(output)["status"]
        token, stamp = status.get("token"), status.get("expirationTimestamp")
        pem = ""
        if status.get("clientCertificateData") or not token:
            pem = status["clientCertificateData"] + "\n" + status["clientKeyData"]
        expires = datetime.fromisoformat(stamp).timestamp() if stamp else math.inf
        return Credentials(_bearer(token, plugin) if token else "", pem.encode(), expires)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Unauthorized(
            f"the credential plugin `{plugin.text('command')}` did not print an ExecCredential "
            "with a token or a certificate",
            hint="run it by hand: it must print that JSON and nothing else on stdout",
        ) from None


def _run_plugin(plugin: Section, cluster: Section) -> bytes:
    command, mode = plugin.text("command"), plugin.text("interactiveMode")
    interactive = mode != "Never" and os.isatty(0)
    if mode == "Always" and not interactive:
        raise Unauthorized(f"the credential plugin `{command}` needs a terminal", hint="log in from a terminal first")
    program = str(plugin.file.parent / command) if os.sep in command else command
    try:
        done = subprocess.run(
            [program, *(str(argument or "") for argument in plugin.get("args", list))],
            env=_plugin_environment(plugin, cluster, interactive),
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            # A device-code login prints its address on stderr and waits for the person to follow it.
            stderr=None if os.isatty(2) else subprocess.PIPE,
            timeout=PLUGIN_TIMEOUT,
        )
    except OSError as error:
        raise Unauthorized(
            f"cannot run the credential plugin `{command}` of {plugin.file}: {error.strerror}",
            hint=" ".join(plugin.text("installHint").split()) or "install it, or put it on PATH",
        ) from error
    except subprocess.TimeoutExpired:
        raise Unauthorized(
            f"the credential plugin `{command}` gave no answer in {PLUGIN_TIMEOUT:.0f} s",
            hint="log in from a terminal first",
        ) from None
    if done.returncode:
        said = " ".join((done.stderr or b"").decode(errors="replace").split())[-400:]
        raise Unauthorized(
            f"the credential plugin `{command}` exited with {done.returncode}" + (f": {said}" if said else ""),
            hint="log in to your cloud again",
        )
    return done.stdout


def _plugin_environment(plugin: Section, cluster: Section, interactive: bool) -> dict[str, str]:
    environment = dict(os.environ)
    for item in plugin.get("env", list):
        if not isinstance(item, dict) or not item.get("name"):
            raise plugin.error("each of `env` must have a `name` and a `value`")
        environment[str(item["name"])] = str(item.get("value") or "")
    spec: dict[str, Any] = {"interactive": interactive}
    if plugin.flag("provideClusterInfo"):
        spec["cluster"] = _cluster_info(cluster)
    info = {"apiVersion": plugin.text("apiVersion"), "kind": "ExecCredential", "spec": spec}
    return environment | {"KUBERNETES_EXEC_INFO": json.dumps(info)}


def _cluster_info(cluster: Section) -> dict[str, Any]:
    info: dict[str, Any] = {key: cluster.text(key) for key in ("server", "tls-server-name", "proxy-url")}
    info["insecure-skip-tls-verify"] = cluster.flag("insecure-skip-tls-verify")
    info["certificate-authority-data"] = base64.b64encode(cluster.blob("certificate-authority")).decode()
    for extension in cluster.get("extensions", list):
        if isinstance(extension, dict) and extension.get("name") == "client.authentication.k8s.io/exec":
            info["config"] = extension.get("extension")
    return {key: value for key, value in info.items() if value}
