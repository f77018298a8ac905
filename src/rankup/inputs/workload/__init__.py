"""One view of any training manifest, shared by lint and import.

    manifest = workload.parse(text, "job.yaml")
    for role in manifest.workloads[0].roles:
        role.replicas, role.main.image, role.main.gpus, role.main.env, role.main.launch

Everything keeps its place in the file, and nothing here raises on a manifest of the wrong shape.
"""

from rankup.inputs.workload.container import Container, Mount, Setting, forwarded
from rankup.inputs.workload.launch import Launch, Option
from rankup.inputs.workload.model import Manifest, Role, Workload
from rankup.inputs.workload.reader import parse
from rankup.inputs.workload.value import Source, Value
from rankup.inputs.workload.word import Command, Word

__all__ = [
    "Command",
    "Container",
    "Launch",
    "Manifest",
    "Mount",
    "Option",
    "Role",
    "Setting",
    "Source",
    "Value",
    "Word",
    "Workload",
    "forwarded",
    "parse",
]
