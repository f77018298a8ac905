"""Finding and reading kubeconfigs. Nothing here makes a request."""

import codecs
import json

import pytest
import yaml

from rankup.backends.kube import KubeconfigError, auth, kubeconfig, network

CONFIG = """\
apiVersion: v1
kind: Config
current-context: prod
clusters:
- name: prod
  cluster:
    server: https://127.0.0.1:1
users:
- name: alice
  user:
    token: 0123e4
    exec: null
contexts:
- name: prod
  context: {cluster: prod, user: alice, namespace: "007"}
"""


@pytest.fixture(autouse=True)
def no_ambient_cluster(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST", "HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)


def write(path, text=CONFIG):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


SAVED = {
    "plain": CONFIG.encode(),
    "byte-order mark": codecs.BOM_UTF8 + CONFIG.encode(),
    "CRLF": CONFIG.replace("\n", "\r\n").encode(),
    "redirected in PowerShell": CONFIG.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": CONFIG.encode("utf-16-le"),
    "JSON with tabs": json.dumps(yaml.safe_load(CONFIG), indent="\t").encode(),
}


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_reads_alike_however_it_was_saved(tmp_path, data):
    write(tmp_path / ".kube" / "config", data)
    config = kubeconfig.load()
    assert (config.context, config.server, config.namespace) == ("prod", "https://127.0.0.1:1", "007")
    assert auth.obtain(config).authorization == "Bearer 0123e4"
    assert "0123e4" not in repr(config) + repr(auth.obtain(config))


def test_the_first_file_to_define_a_name_wins(tmp_path, monkeypatch):
    first = write(tmp_path / "a" / "config", "users: [{name: alice, user: {tokenFile: token}}]")
    write(tmp_path / "a" / "token", "from-a\n")
    files = [tmp_path / "absent", first, "", write(tmp_path / "empty", ""), write(tmp_path / "b")]
    monkeypatch.setenv("KUBECONFIG", ":".join(map(str, files)))
    assert auth.obtain(kubeconfig.load()).authorization == "Bearer from-a"
    assert auth.obtain(kubeconfig.load(tmp_path / "b")).authorization == "Bearer 0123e4"


MISTAKES = {
    "no current context": ("current-context: prod", "", "no current context is set.*\n.*--context with prod"),
    "misspelt context": ("current-context: prod", "current-context: prd", "named 'prd'\n.*with prod"),
    "undefined user": ("user: alice", "user: bob", "its user 'bob' is not defined"),
    "no server": ("server: https://127.0.0.1:1", "", "`server` must be an address"),
    "a no-break space": ("127.0.0.1", "\xa0127.0.0.1", "`server` must be an address"),
    "bad port": (":1\n", ":x\n", "`server` must be an address"),
    "broken YAML": ("token: 0123e4", "token: 0123e4: [", r"config:11: "),
    "a list for a token": ("0123e4", "[0123e4]", "`token` must be text"),
    "a wrapped token": ("0123e4", '"0123e4\\nrest"', "holds a line break"),
    "a key alone": ("token: 0123e4", "client-key-data: AAAA", "needs both"),
    "not base64": ("token: 0123e4", "client-key-data: DATA+OMITTED!", "is not base64"),
    "a missing file": ("token: 0123e4", "tokenFile: gone", "cannot read `tokenFile` .*/gone"),
    "retired provider": ("token: 0123e4", "auth-provider: {name: gcp}", "gke-gcloud-auth-plugin"),
    "something else": (CONFIG, "just words", "not a kubeconfig"),
    "deep nesting": (CONFIG, "[" * 100_000, "config:1"),
}


@pytest.mark.parametrize(("old", "new", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_named_without_the_secret(tmp_path, old, new, message):
    with pytest.raises(KubeconfigError, match=message) as caught:
        config = kubeconfig.load(write(tmp_path / "config", CONFIG.replace(old, new)))
        assert config.server
        auth.obtain(config)
    assert str(tmp_path) in str(caught.value)
    assert "0123e4" not in str(caught.value)


def test_no_kubeconfig_at_all(tmp_path):
    with pytest.raises(KubeconfigError, match=r"no kubeconfig at .*\.kube/config\n.*--local"):
        kubeconfig.load()
    write(tmp_path / ".kube" / "config")
    with pytest.raises(KubeconfigError, match="typo"):
        kubeconfig.load(tmp_path / "typo")


@pytest.mark.parametrize(
    ("host", "no_proxy", "exempt"),
    [
        ("api.example.com", "", False),
        ("api.example.com", "*", True),
        ("api.example.com", "a.test, Example.com", True),
        ("api.example.com", ".example.com", True),
        ("api.example.com", "*.example.com", True),
        ("api.example.com", "example.com:443", True),
        ("api.example.com", "example.com:80", False),
        ("api.notexample.com", "example.com", False),
        ("10.1.2.3", "10.0.0.0/8", True),
        ("10.1.2.3", "192.168.0.0/16,fd00::/8,2.3", False),
        ("fd00::1", "[fd00::1]:443", True),
        ("127.0.0.1", "", True),
    ],
)
def test_no_proxy_is_read_as_kubectl_reads_it(host, no_proxy, exempt):
    assert network.is_exempt(host, 443, no_proxy) is exempt
