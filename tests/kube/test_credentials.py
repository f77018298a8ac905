"""Each way of logging in and of getting there, against a real API server."""

import base64
import json
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from rankup.backends import kube
from rankup.backends.kube.session import Request
from support.cluster import until
from support.pods import pod, wait_for_phase
from support.proxy import Tunnel
from support.testbed import ROOT, free_port, run

V1, V1BETA1 = "client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"


@pytest.fixture
def cluster(module_cluster):
    return module_cluster


def whoami(client):
    request = Request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", body={})
    return client.loop.call(client.session.fetch(request)).object["status"]["userInfo"]["username"]


def user_of(kubeconfig):
    with kube.connect(kubeconfig) as client:
        return whoami(client)


def certificate(cluster, name):
    crt, key = cluster.folder / f"{name}.crt", cluster.folder / f"{name}.key"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    issuer = ["-CA", cluster.testbed.ca[0], "-CAkey", cluster.testbed.ca[1]]
    run([*request.split(), "-subj", f"/CN={name}", *issuer, "-keyout", key, "-out", crt])
    return crt, key


def inline(path):
    return base64.b64encode(path.read_bytes()).decode()


class Plugin:
    """Prints what it was last told to, and records each call."""

    def __init__(self, folder, version=V1):
        self.folder, self.version = folder, version
        (folder / "plugin").write_text(
            '#!/bin/sh\necho "$1|$PROFILE|$KUBERNETES_EXEC_INFO" >>"${0%/*}/calls"\ncat "${0%/*}/answer"\n'
        )
        (folder / "plugin").chmod(0o755)

    def give(self, **status):
        answer = {"apiVersion": self.version, "kind": "ExecCredential", "status": status}
        (self.folder / "answer").write_text(json.dumps(answer))

    def user(self, **fields):
        return {"exec": {"apiVersion": self.version, "command": str(self.folder / "plugin"), **fields}}

    @property
    def calls(self):
        return list(filter(None, (self.folder / "calls").read_text().splitlines()))


def in_seconds(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + seconds))


CLOUDS = {
    "EKS": (V1BETA1, {"args": ["eks"], "env": [{"name": "PROFILE", "value": "ml"}]}, "eks|ml|"),
    "GKE": (V1BETA1, {"provideClusterInfo": True, "installHint": "Install it", "args": None}, "||"),
    "AKS": (V1BETA1, {"args": ["get-token"], "env": None, "provideClusterInfo": False}, "get-token||"),
    "v1": (V1, {"interactiveMode": "IfAvailable"}, "||"),
}


@pytest.mark.parametrize(("version", "fields", "called"), CLOUDS.values(), ids=CLOUDS)
def test_plugins_as_the_clouds_write_them(cluster, tmp_path, version, fields, called):
    plugin = Plugin(tmp_path, version)
    plugin.give(token=cluster.admin_token, expirationTimestamp=in_seconds(900))
    authority = {"certificate_authority": None, "certificate_authority_data": inline(cluster.testbed.ca[0])}
    kubeconfig = cluster.write_kubeconfig(plugin.user(**fields), **authority)
    with kube.connect(kubeconfig) as client:
        assert whoami(client) == whoami(client) == "admin"
    cluster.using(kubeconfig).kubectl("get", "--raw", "/version")
    ours, theirs = plugin.calls
    assert ours.startswith(called) and theirs.startswith(called)
    told, expected = (json.loads(call.removeprefix(called)) for call in (ours, theirs))
    expected["spec"].get("cluster", {}).pop("config", None)
    assert told == expected


def test_a_plugin_runs_again_when_its_certificate_expires(cluster, tmp_path):
    plugin = Plugin(tmp_path)
    with kube.connect(cluster.write_kubeconfig(plugin.user())) as client:
        for name in ("alice", "bob"):
            crt, key = (path.read_text() for path in certificate(cluster, name))
            plugin.give(clientCertificateData=crt, clientKeyData=key, expirationTimestamp=in_seconds(1))
            assert until(lambda name=name: whoami(client) == name, f"a login as {name}", timeout=30)


def test_a_plugin_that_fails_for_a_while_ends_nothing_while_its_token_works(cluster, proxy, tmp_path):
    plugin = Plugin(tmp_path)
    plugin.give(token=cluster.admin_token, expirationTimestamp=in_seconds(0))
    with kube.connect(cluster.write_kubeconfig(plugin.user(), server=proxy.url)) as client:
        assert whoami(client) == "admin"
        (tmp_path / "answer").unlink()
        until(lambda: whoami(client) == "admin" and len(plugin.calls) > 1, "a renewal")
        proxy.inject(status=401)
        with pytest.raises(kube.Unauthorized, match="exited with 1"):
            whoami(client)


def test_many_rejected_requests_run_the_plugin_once(cluster, proxy, tmp_path):
    cluster.kubectl("create", "serviceaccount", "early")
    token = cluster.kubectl("create", "token", "early").stdout.strip()
    plugin = Plugin(tmp_path, V1BETA1)
    plugin.give(token=token)
    with kube.connect(cluster.write_kubeconfig(plugin.user(), server=proxy.url)) as client:
        assert whoami(client).endswith(":early")
        plugin.give(token=cluster.admin_token)
        proxy.inject(token[-40:], status=401, times=1000)
        with ThreadPoolExecutor(12) as pool:
            assert set(pool.map(lambda _: whoami(client), range(12))) == {"admin"}
    assert len(plugin.calls) == 2


def test_a_token_renewed_in_the_file_is_picked_up_but_a_switch_of_context_is_not(cluster, proxy):
    kubeconfig = cluster.write_kubeconfig(server=proxy.url)
    crt, key = certificate(cluster, "carol")
    with kube.connect(kubeconfig) as client:
        assert whoami(client) == "admin"
        kubectl = cluster.using(kubeconfig).kubectl
        token = cluster.kubectl("create", "token", "default").stdout.strip()
        kubectl("config", "set-credentials", "tester", "--token", token)
        kubectl("config", "set-credentials", "carol", "--client-certificate", crt, "--client-key", key)
        kubectl("config", "set-context", "other", "--cluster=testbed", "--user=carol")
        kubectl("config", "use-context", "other")
        proxy.inject(cluster.admin_token, status=401, times=1000)
        assert whoami(client).endswith(":default")


def test_client_certificates_inline_and_by_relative_path(cluster):
    crt, key = certificate(cluster, "dave")
    inlined = {"client-certificate-data": inline(crt), "client-key-data": inline(key)}
    assert user_of(cluster.write_kubeconfig(inlined)) == "dave"
    assert user_of(cluster.write_kubeconfig({"client-certificate": crt.name, "client-key": key.name})) == "dave"
    mismatched = inlined | {"client-key-data": inline(certificate(cluster, "erin")[1])}
    with pytest.raises(kube.KubeconfigError, match="not a matching"):
        user_of(cluster.write_kubeconfig(mismatched))


def test_a_merged_list(cluster, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(cluster.admin_token + "\n")
    (tmp_path / "users").write_text("users: [{name: tester, user: {tokenFile: token, as: frañk}}]", encoding="utf-8")
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path / 'users'}:{cluster.write_kubeconfig({'token': 'stale'})}")
    with kube.connect() as client:
        assert (whoami(client), client.namespace) == ("frañk", cluster.namespace)


@pytest.mark.parametrize("way", ["proxy-url", "socks5", "HTTPS_PROXY"])
def test_a_private_cluster_behind_a_proxy(cluster, monkeypatch, way):
    with Tunnel(cluster.testbed) as tunnel:
        url = f"socks5://127.0.0.1:{tunnel.port}" if way == "socks5" else f"http://me:pw@127.0.0.1:{tunnel.port}"
        monkeypatch.setenv("NO_PROXY", "elsewhere.test")
        if way == "HTTPS_PROXY":
            monkeypatch.setenv("HTTPS_PROXY", url)
        # Only the proxy knows this name, and the certificate is for another.
        fields = {"server": "https://api.localhost", "tls_server_name": "10.79.0.1"}
        assert user_of(cluster.write_kubeconfig(proxy_url=None if way == "HTTPS_PROXY" else url, **fields)) == "admin"
    assert "api.localhost" in tunnel.asked[0]
    assert way == "socks5" or base64.b64encode(b"me:pw").decode() in tunnel.asked[0]


def test_in_a_pod_its_service_account_is_used(cluster):
    script = """
import sys, zipfile
zipfile.ZipFile(sys.argv[1]).extractall("/tmp/src")
sys.path.insert(0, "/tmp/src")
from rankup.backends import kube
client = kube.connect()
print(client.namespace, client.get(kube.PODS, "inside")["spec"]["serviceAccountName"])
"""
    archive = cluster.claim("source") / "source.zip"
    with zipfile.ZipFile(archive, "w") as packed:
        for path in (ROOT / "src").rglob("*.py"):
            packed.write(path, path.relative_to(ROOT / "src"))
    cluster.account("insider")
    inside = pod("inside", sys.executable, "-c", script, "/source/source.zip", serviceAccountName="insider")
    inside["spec"]["volumes"] = [{"name": "source", "persistentVolumeClaim": {"claimName": "source"}}]
    inside["spec"]["containers"][0]["volumeMounts"] = [{"name": "source", "mountPath": "/source"}]
    cluster.apply(inside)
    wait_for_phase(cluster, "inside", "Succeeded", "Failed")
    assert cluster.kubectl("logs", "inside").stdout == f"{cluster.namespace} insider\n"


def shell_plugin(script):
    return {"exec": {"apiVersion": V1, "command": "sh", "args": ["-c", script]}}


REFUSALS = {
    "expired token": ({"token": "s3cret"}, "rejected the credentials .*expired.*\n.*log in again"),
    "plugin missing": (
        {"exec": {"apiVersion": V1, "command": "no-such-plugin", "installHint": "brew it"}},
        "cannot run the credential plugin `no-such-plugin`.*\n  hint: brew it",
    ),
    "plugin fails": (shell_plugin("echo SSO session expired >&2; exit 255"), "255: SSO session expired"),
    "plugin prints prose": (shell_plugin("echo your token is s3cret"), "did not print an ExecCredential"),
}


@pytest.mark.parametrize(("user", "message"), REFUSALS.values(), ids=REFUSALS)
def test_a_failed_login_gets_one_clear_message(cluster, user, message):
    with pytest.raises(kube.Unauthorized, match=message) as caught:
        user_of(cluster.write_kubeconfig(user))
    assert "s3cret" not in str(caught.value)
    assert caught.value.exit_code == 3


def test_an_unreachable_cluster_gets_one_clear_message(cluster):
    server = f"https://127.0.0.1:{free_port()}"
    with pytest.raises(kube.Unreachable, match=f"cannot reach the cluster at {server}: connection refused\n"):
        user_of(cluster.write_kubeconfig(server=server))
    with pytest.raises(kube.Unreachable, match=r"through the proxy 127.0.0.1:\d+: connection refused") as caught:
        user_of(cluster.write_kubeconfig(proxy_url=f"http://me:s3cret@127.0.0.1:{free_port()}"))
    assert "s3cret" not in str(caught.value)


def test_the_server_is_verified_unless_the_kubeconfig_says_not_to(cluster):
    for fields in ({"certificate_authority": None}, {"tls_server_name": "other.test"}):
        with pytest.raises(kube.Unreachable, match="certificate is not trusted"):
            user_of(cluster.write_kubeconfig(**fields))
    assert user_of(cluster.write_kubeconfig(certificate_authority=None, insecure_skip_tls_verify=True)) == "admin"
