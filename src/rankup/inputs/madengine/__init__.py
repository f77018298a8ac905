"""madengine's Kubernetes JSON configs, read as jobs. Every key acts or is reported, with its line."""

from rankup.inputs.madengine.reader import read

__all__ = ["read"]
