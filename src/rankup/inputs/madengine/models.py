"""The other half of a madengine job: a model's script and image, from models.json or a build manifest."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from rankup.base.errors import InputError, Problem
from rankup.base.formats import files
from rankup.base.formats.names import nearest, to_name
from rankup.inputs.madengine.source import Value, parse

MANIFEST, MODELS = "build_manifest.json", "models.json"


@dataclass(frozen=True)
class Model:
    """One model's entry, and what its file says about it. Its script's path is relative to `folder`."""

    entry: Value
    folder: Path
    built: Value | None = None  # its entry in `built_images`
    stored: dict[str, Value] = field(default_factory=dict)  # the config that `madengine build` kept

    @property
    def name(self) -> str:
        """madengine's name for it, which need not suit Kubernetes."""
        return self.entry.members["name"].text

    @property
    def tags(self) -> list[str]:
        """Its tags, which may be a list or one string with commas."""
        tags = self.entry.members.get("tags")
        if tags is None or tags.kind == "null":
            return []
        return [item.text for item in tags.items] or [tag.strip() for tag in tags.text.split(",") if tag.strip()]


def holds_models(root: Value) -> bool:
    """Whether the document is a list of models or a build manifest, rather than a config."""
    return root.kind == "list" or "built_models" in root.members


def models_in(root: Value, folder: Path) -> list[Model]:
    """The models of a `models.json` or `build_manifest.json`."""
    if not holds_models(root):
        raise InputError.of([root.problem("it lists no models", "expected a list of models, or `built_models`")])
    if root.kind == "list":
        found = [Model(entry, folder) for entry in root.items]
    else:
        images, stored = _members(root, "built_images"), _stored_config(root)
        found = [Model(entry, folder, images.get(key), stored) for key, entry in _members(root, "built_models").items()]
    for model in found:
        if "name" not in model.entry.members or model.entry.members["name"].kind != "string":
            raise InputError.of([model.entry.problem("this model has no name", 'give it a "name"')])
    if not found:
        raise InputError.of([root.problem("it lists no models", "add one, or give the command after --")])
    return found


def _members(value: Value, key: str) -> dict[str, Value]:
    return value.members[key].members if key in value.members else {}


def _stored_config(manifest: Value) -> dict[str, Value]:
    context = _members(manifest, "context")
    kept = ("tools", "pre_scripts", "post_scripts", "gpu_vendor", "guest_os", "gpu_architecture")
    return {key: context[key] for key in kept if key in context} | _members(manifest, "deployment_config")


def models_near(config_folder: Path, wanted: str | None) -> tuple[list[Model], list[Problem]]:
    """The models beside the config, or else in the current folder, where madengine looks.

    A build manifest wins, since it also names the image, unless it lacks the wanted model.
    """
    first: tuple[list[Model], list[Problem]] = [], []
    for folder in dict.fromkeys((config_folder, Path())):
        for path in filter(Path.is_file, (folder / MANIFEST, folder / MODELS)):
            root, notes = parse(files.read(path).text, str(path))
            found = models_in(root, folder)
            if wanted is None or matching(found, wanted):
                return found, notes
            first = first if first[0] else (found, notes)
    return first


def matching(models: list[Model], wanted: str) -> list[Model]:
    """The models of that name, as madengine or Kubernetes would spell it, or else those with that tag."""
    exact = [model for model in models if model.name == wanted]
    named = [model for model in models if to_name(model.name) == to_name(wanted)]
    return exact or named or [model for model in models if wanted in model.tags]


def choose(models: list[Model], wanted: str | None, name: str | None) -> Model:
    """The one model meant. madengine takes the first of several, which is too easy to miss."""
    found = models
    if wanted:
        found = matching(models, wanted)
    elif name:
        found = matching(models, name) or models
    if len(found) == 1:
        return found[0]
    names = [model.name for model in found or models]
    listed = ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
    match = nearest(wanted, names) if wanted and not found else None
    message = f"{len(found)} models could be meant" if found else f"no model has the name or tag {wanted!r}"
    hint = f"did you mean --model {match}?" if match else f"choose one with --model: {listed}"
    raise InputError.of([replace((found or models)[0].entry.problem(message, hint), column=None)])
