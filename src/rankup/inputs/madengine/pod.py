"""The `k8s` block and `env_vars`: what each pod asks for, mounts and sees."""

from __future__ import annotations

import dataclasses
import re

from rankup.base.formats import quantity
from rankup.inputs.madengine import tables
from rankup.inputs.madengine.keys import Section, escape
from rankup.inputs.madengine.shape import Shape
from rankup.inputs.madengine.source import Value

_USE_ROCE = "--set 'fabric={type: roce, resource: rdma/NAME, count: 1}' --set env.NCCL_IB_DISABLE=0"
_TOLERATION_KEYS = ("key", "operator", "value", "effect")


def read_pod(k8s: Section, shape: Shape) -> None:
    """Resources, placement and the rest of the block, over madengine's presets."""
    draft = k8s.draft
    resource = k8s.text("gpu_resource_name")
    draft.put(
        ("machine", "gpu_resource"),
        resource.text if resource else tables.GPU_RESOURCES[shape.vendor],
        resource,
    )
    draft.put(("fabric",), "tcp")  # a config has no key for an RDMA device
    for name, preset in tables.SIZES[shape.profile].items():
        _amount(k8s, name, *preset)
    policy = k8s.text("image_pull_policy")
    draft.put(("image_pull_policy",), policy.text if policy else "Always", policy)
    if namespace := k8s.text("namespace"):
        draft.put(("namespace",), namespace.text, namespace)
    else:
        draft.say(k8s.value, "the namespace is the kubeconfig context's; madengine would use `default`")
    retries = k8s.number("backoff_limit")
    draft.put(("retries",), *(retries or (3, None)))
    if retries and retries[0] and shape.nodes > 1:
        draft.say(retries[1], f"{retries[1].name} restarts all nodes together; madengine restarts one pod")
    host_ipc = k8s.flag("host_ipc")
    if host_ipc[0] if host_ipc else shape.nodes > 1:
        draft.put(("pod", "spec", "hostIPC"), True, host_ipc and host_ipc[1])
    if host_ipc and host_ipc[0] != (shape.nodes > 1):
        draft.say(
            host_ipc[1],
            f"{host_ipc[1].name} acts here; madengine sets it by the number of nodes",
        )
    if kubeconfig := k8s.text("kubeconfig"):
        severity = "note" if kubeconfig.text == "~/.kube/config" else "warning"
        draft.say(
            kubeconfig,
            f"{kubeconfig.name} is ignored: --kubeconfig or KUBECONFIG chooses the cluster",
            "",
            severity,
        )
    _placement(k8s)
    _secrets(k8s.section("secrets"))
    k8s.ignore(tables.IGNORED_IN_K8S)


def _amount(k8s: Section, name: str, preset_request: str, preset_limit: str) -> None:
    """A preset yields to the user's figure: madengine would submit a request above its limit."""
    given_request, given_limit = k8s.text(name), k8s.text(f"{name}_limit")
    request = given_request.text if given_request else preset_request
    limit = given_limit.text if given_limit else preset_limit
    try:
        crossed = quantity.parse(request) > quantity.parse(limit)
    except ValueError:  # the job's own check reports it
        crossed = False
    if crossed and not (given_request and given_limit):
        if given_request:
            limit = request
        else:
            request = limit
        message = f"the {name} request and limit are both {request}: madengine's preset would cross them"
        k8s.draft.say(given_request or given_limit, message)
    k8s.draft.put((name, "request"), request, given_request)
    k8s.draft.put((name, "limit"), limit, given_limit)


def _placement(k8s: Section) -> None:
    selector = k8s.section("node_selector")
    for label in selector:
        if value := selector.get(label, "scalar"):
            k8s.draft.put(("node_selector", label), value.text, value)
    tolerations = []
    for entry in map(k8s.within, k8s.items("tolerations", "object")):
        toleration: dict[str, object] = {key: value.text for key in _TOLERATION_KEYS if (value := entry.text(key))}
        if seconds := entry.number("tolerationSeconds"):
            toleration["tolerationSeconds"] = seconds[0]
        tolerations.append(toleration)
    if tolerations:
        k8s.draft.put(("tolerations",), tolerations, k8s.get("tolerations"))


def _secrets(secrets: Section) -> None:
    if names := secrets.items("image_pull_secret_names", "scalar"):
        secrets.draft.put(("image_pull_secrets",), [name.text for name in names], names[0])
    if runtime := secrets.text("runtime_secret_name"):
        mount = {"secret": runtime.text, "sub_path": "credential.json"}
        secrets.draft.put(("mounts", "/workspace/credential.json"), mount, runtime)
    strategy = secrets.text("strategy")
    if strategy and strategy.text not in ("existing", "omit"):
        hint = "make the Secrets yourself, and name them in image_pull_secret_names and runtime_secret_name"
        secrets.draft.say(strategy, f"{strategy.name} is ignored: credential.json is never uploaded", hint, "warning")


def read_storage(k8s: Section, model: Section) -> None:
    """`/results` and `/data`. Each run gets its own folder of the results claim, as it got its own claim."""
    draft, data = k8s.draft, model.text("data")
    if claim := k8s.text("results_pvc"):
        draft.put(("mounts", "/results"), {"pvc": claim.text, "sub_path": "${{ run.id }}"}, claim)
        draft.put(("results",), "/results", claim)
        draft.say(claim, f"/results is a folder of {claim.text}, named for the run; madengine makes a new claim")
    else:
        draft.put(("mounts", "/results"), "scratch")
        draft.say(k8s.value, "files in /results end with the pod; name a claim in k8s.results_pvc to keep them")
    claim = k8s.text("data_pvc")
    if claim or data:
        draft.put(("mounts", "/data"), {"pvc": claim.text if claim else "madengine-shared-data"}, claim or data)
        draft.default_env(MAD_DATAHOME="/data")
    if data:
        draft.default_env(MAD_DATANAME=data.text)
        name = draft.fields["mounts"]["/data"]["pvc"]
        draft.say(
            data,
            f"data.json is not read, and {data.text} is not downloaded",
            f"put it on the claim {name}",
            "warning",
        )


def read_env(sections: list[Section], shape: Shape) -> None:
    """The presets, then each `env_vars` object in turn."""
    draft = sections[0].draft
    env = tables.preset_env(shape.vendor, shape.profile)
    sources: dict[str, Value] = {}
    for section in sections:
        for name in section:
            if value := section.get(name, "scalar"):
                env[name], sources[name] = value.text, value
            elif section.value and section.value.members[name].kind == "null":
                env.pop(name, None)
                draft.say(section.value.members[name], f'{name} is left unset; madengine would set it to "None"')
    for name, text in env.items():
        draft.put(("env", name), escape(text), sources.get(name))
        if re.search(rf"\$\{{?{re.escape(name)}\b", text):
            hint = f"to extend it, add --set 'env.{name}=${name}:...'"
            draft.say(sources[name], f"as under madengine, ${name} in this value is not expanded", hint, "warning")
    if shape.nodes > 1 and env.get("NCCL_IB_DISABLE") == "1":
        origin = "" if "NCCL_IB_DISABLE" in sources else ", a madengine preset,"
        message = f"NCCL_IB_DISABLE=1{origin} sends the nodes' traffic over TCP even where they have RDMA NICs"
        hint = f"for RoCE, add {_USE_ROCE}"
        draft.say(sources.get("NCCL_IB_DISABLE"), message, hint, "warning")
        # With its field named, the warning goes when that field is overridden.
        draft.problems[-1] = dataclasses.replace(draft.problems[-1], path=("env", "NCCL_IB_DISABLE"))


def read_tools(top: Section, k8s: Section) -> list[Section]:
    """The first rocprof tool becomes `profile:`. Returns the tools' own `env_vars`."""
    draft, variables = top.draft, []
    for tool in map(top.within, top.items("tools", "object")):
        name = tool.text("name")
        variables.append(tool.section("env_vars"))
        tool.ignore({"cmd": "give rocprofv3's options with --set profile.args=[...]"}, "warning")
        if name and name.text in tables.ROCPROF_TOOLS and "profile" not in draft.fields:
            draft.put(("profile",), {"type": "rocprof", "args": tables.ROCPROF_TOOLS[name.text].split()}, name)
            draft.say(
                name,
                f"{name.text} runs rocprofv3, on rank 0 alone; add others with --set profile.ranks=[0,1]",
            )
        else:
            known = name and name.text in tables.ROCPROF_TOOLS
            reason = "a run has one profiler" if known else "it is not one that runs without madengine's own scripts"
            draft.say(
                name or tool.value,
                f"the tool {name.text if name else 'with no name'} is ignored: {reason}",
                "",
                "warning",
            )
    allowed = k8s.flag("allow_privileged_profiling")
    if allowed[0] if allowed else "profile" in draft.fields:
        rights = {"capabilities": {"add": ["SYS_PTRACE"]}, "seccompProfile": {"type": "Unconfined"}}
        draft.put(
            ("pod", "spec", "containers"),
            [{"name": "main", "securityContext": rights}],
            allowed and allowed[1],
        )
    return variables
