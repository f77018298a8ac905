"""Derive the linter's table of field names from a cluster's OpenAPI and from CRD files.

    python tools/derive_fields.py CRD.yaml... > src/rankup/inputs/linter/fields.json

It asks the cluster that kubectl points at. Only names, types and enumerations are kept. Where several files
describe one kind, or embed a newer pod than the cluster's, the table holds the union.

A type is `string`, `integer`, `number`, `boolean`, `quantity`, `any`, `=A|B` (an enumeration), `[T` (a list),
`{T` (a map), or the name of another row.
"""

import json
import subprocess
import sys

import yaml

BUILT_IN = {
    "api/v1": {"v1 Pod": "Pod", "v1 Service": "Service"},
    "apis/batch/v1": {"batch/v1 Job": "Job"},
    "apis/apps/v1": {"apps/v1 StatefulSet": "StatefulSet"},
}
types: dict[str, dict[str, str]] = {}
kinds: dict[str, str] = {}


def describe(schema: dict, name: str, components: dict, known: str = "") -> str:
    """The type of `schema`. Its fields join the row `known` if there is one, else a new row `name`."""
    reference = (schema.get("allOf") or [schema])[0].get("$ref")
    if reference:
        full = reference.rpartition("/")[2]
        short = full.rpartition(".")[2]
        if short == "Quantity":
            return "quantity"
        return short if short in types else describe(components[full], short, components)
    if schema.get("type") == "array":
        return "[" + describe(schema["items"], name, components, known[1:])
    if isinstance(schema.get("additionalProperties"), dict):
        return "{" + describe(schema["additionalProperties"], name, components, known[1:])
    if "properties" in schema:
        row = known if known in types else embedded(schema["properties"]) or name
        fields = types.setdefault(row, {})
        for field, inner in schema["properties"].items():
            if field in ("metadata", "status") and row != "PodFailurePolicyOnPodConditionsPattern":
                fields.setdefault(field, "ObjectMeta" if field == "metadata" else "any")
                continue
            old = fields.get(field, "")
            new = describe(inner, f"{row}.{field}", components, old)
            fields[field] = old or new
        return row
    if schema.get("type") == "string" and "enum" in schema:
        return "=" + "|".join(schema["enum"])
    return schema["type"] if schema.get("type") in ("string", "integer", "number", "boolean") else "any"


def embedded(properties: dict) -> str:
    """The built-in type of which a CRD holds a copy."""
    signs = {
        "PodSpec": {"containers", "hostNetwork"},
        "JobSpec": {"completionMode", "template"},
        "ResourceRequirements": {"limits", "requests", "claims"},
        "EnvVar": {"name", "value", "valueFrom"},
        "Volume": {"emptyDir", "hostPath"},
        "VolumeMount": {"mountPath", "subPath"},
        "Affinity": {"nodeAffinity", "podAffinity"},
        "PodSecurityContext": {"fsGroup", "runAsUser"},
        "SecurityContext": {"privileged", "runAsUser"},
        "Toleration": {"tolerationSeconds"},
        "JobSetSpec": {"replicatedJobs", "successPolicy"},
    }
    return next((name for name, fields in signs.items() if fields <= properties.keys()), "")


def share_equal_rows() -> None:
    while True:
        seen: dict[str, str] = {}
        same = {name: seen.setdefault(json.dumps(row), name) for name, row in types.items()}
        same = {name: first for name, first in same.items() if name != first and "." in name}
        if not same:
            return
        for name in same:
            del types[name]
        for row in types.values():
            for field, kind in row.items():
                bare = kind.lstrip("[{")
                row[field] = kind.removesuffix(bare) + same.get(bare, bare)


def main(paths: list[str]) -> None:
    for group, wanted in BUILT_IN.items():
        raw = subprocess.check_output(["kubectl", "get", "--raw", f"/openapi/v3/{group}"])
        components = json.loads(raw)["components"]["schemas"]
        for key, kind in {"": "ObjectMeta", **wanted}.items():
            full = next(name for name in components if name.endswith(f".v1.{kind}"))
            kinds[key] = describe({"$ref": full}, kind, components)
    del kinds[""]
    for path in paths:
        with open(path, "rb") as stream:
            spec = yaml.load(stream, yaml.CSafeLoader)["spec"]
        for version in spec["versions"]:
            key = f"{spec['group']}/{version['name']} {spec['names']['kind']}"
            name = f"{spec['names']['kind']}-{version['name']}"
            kinds[key] = describe(version["schema"]["openAPIV3Schema"], name, {}, kinds.get(key, ""))
    share_equal_rows()
    rows = ",\n".join(f"{json.dumps(name)}:{json.dumps(row, separators=(',', ':'))}" for name, row in types.items())
    print(f'{{"kinds":{json.dumps(kinds)},\n"types":{{\n{rows}\n}}}}')


if __name__ == "__main__":
    main(sys.argv[1:])
