"""Where a variable's value and a volume's files come from. `rankup.kinds.spelling` writes them for Kubernetes."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class SecretKey:
    """One value of a Secret."""

    secret: str
    key: str
    optional: bool = False  # whether the pod may start without it


@dataclass(frozen=True)
class PodField:
    """A fact about the pod itself, such as `metadata.name`."""

    path: str


VariableSource = SecretKey | PodField


@dataclass(frozen=True)
class Scratch:
    """An empty folder that ends with its pod."""


@dataclass(frozen=True)
class Memory:
    """An empty folder in memory."""

    size: str  # a ceiling, as a quantity such as 16Gi


@dataclass(frozen=True)
class HostFolder:
    """A folder of the machine that the pod runs on."""

    path: str


@dataclass(frozen=True)
class Claim:
    """A PersistentVolumeClaim."""

    name: str


@dataclass(frozen=True)
class Bucket:
    """A Cloud Storage bucket."""

    name: str


@dataclass(frozen=True)
class SecretFiles:
    """A Secret's values, each as a file."""

    name: str
    mode: int | None = None
    files: tuple[tuple[str, str], ...] = ()  # each key to show and its file's name; empty for all keys


@dataclass(frozen=True)
class ConfigFiles:
    """The values of one or more ConfigMaps, each as a file, in one folder."""

    names: tuple[str, ...]


VolumeSource = Scratch | Memory | HostFolder | Claim | Bucket | SecretFiles | ConfigFiles
