"""A config, and its model if there is one, as a job's fields."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from rankup.base.errors import InputError
from rankup.base.formats import files, names
from rankup.inputs.madengine import pod, program, source, tables
from rankup.inputs.madengine.keys import NOT_FOR_RANKUP, ConfigDraft, Section
from rankup.inputs.madengine.marks import PERFORMANCE
from rankup.inputs.madengine.models import Model, choose, holds_models, models_in, models_near
from rankup.inputs.madengine.shape import Shape, read_shape
from rankup.inputs.madengine.source import Value
from rankup.spec.jobfile import Draft


def read(
    path: str | Path,
    *,
    text: str | None = None,
    command: Sequence[str] | None = None,
    model: str | None = None,
    name: str | None = None,
    models: bool = True,
) -> Draft:
    """Read a config, a `models.json` or a `build_manifest.json`.

    Args:
        text: the file's decoded text, if it is already read.
        command: what to run in place of a model's script.
        model: the name or tag of the model to run.
        name: the job's name, which also picks a model of that name.
        models: whether to look for a model at all.

    Raises:
        InputError: with every mistake found.
    """
    file = "<stdin>" if str(path) == "-" else str(path)
    folder = Path(path).parent
    text = files.read(path).text if text is None else text
    if len(text) > source.MAX_CHARACTERS:
        raise InputError("it is over the limit of 4 MiB for a madengine file", "check the path", file=file)
    root, notes = source.parse(text, file)
    chosen = None
    if holds_models(root):
        listed = models_in(root, folder)
        chosen = choose(listed, model, name) if models else listed[0]
        root = Value("object", root.position, members={"k8s": Value("object", root.position, "k8s")} | chosen.stored)
    elif models and (model or not command):
        listed, more = models_near(folder, model)
        if model and not listed:
            raise InputError(f"there is no models.json to find {model!r} in", "put one beside the config", file=file)
        chosen = choose(listed, model, name) if listed else None
        notes += more
        root = dataclasses.replace(root, members=(chosen.stored if chosen else {}) | root.members)
    draft = ConfigDraft(root.position)
    draft.put(("name",), name or names.to_name(chosen.name if chosen else Path(file).name.partition(".")[0]))
    _convert(Section(root, draft), chosen, command, needs_program=models)
    said = sorted(dict.fromkeys(notes + draft.problems), key=lambda note: (note.file != file, note.line or 0))
    if errors := [problem for problem in said if problem.severity == "error"]:
        raise InputError.of(errors)
    return Draft(draft.fields, draft.positions, folder.resolve(), said)


def _convert(top: Section, chosen: Model | None, command: Sequence[str] | None, needs_program: bool) -> None:
    draft = top.draft
    # The model is kept apart from `top`, whose unread keys draw warnings: a model has many that mean nothing here.
    model = Section(chosen.entry if chosen else None, draft)
    k8s = _target(top)
    distributed = top.section("distributed")
    context = top.section("context")
    shape = read_shape(top, k8s, distributed, model)
    pod.read_pod(k8s, shape)
    variables = [context.section("env_vars"), top.section("env_vars"), *pod.read_tools(top, k8s)]
    pod.read_env(variables, shape)
    if variables[0].value:
        draft.say(variables[0].value, "context.env_vars acts here, below env_vars; madengine never reads it")
    context.ignore(dict.fromkeys(("pre_scripts", "post_scripts"), "madengine never reads it; move it to the top level"))
    pod.read_storage(k8s, model)
    program.launcher_variables(distributed, shape)
    _identity(top, chosen, shape)

    runs = program.from_command(command) if command else None
    if chosen and needs_program and not runs:
        draft.say(chosen.entry, f"running the model {chosen.name}")
        runs = program.from_model(model, chosen.folder)
    elif needs_program and not runs:
        hint = "add --image IMAGE -- COMMAND, or put models.json or build_manifest.json beside the config"
        draft.say(None, "a madengine config does not say what to run", hint, "warning")
    program.read_program(top, model, runs, shape, _about(top, model, chosen))
    draft.put(("metrics",), {"performance": PERFORMANCE})

    top.ignore(tables.IGNORED_AT_TOP)
    distributed.ignore(tables.IGNORED_IN_DISTRIBUTED)
    model.ignore(tables.IGNORED_IN_MODEL)
    top.report_unread()


def _target(top: Section) -> Section:
    """The Kubernetes block, under either of its names."""
    k8s = top.get("k8s", "object")
    alias = top.get("kubernetes", "object")
    slurm = top.get("slurm")
    named = [value for key in ("deploy", "target") if (value := top.get(key))]
    if other := slurm or next((value for value in named if value.text.lower() == "slurm"), None):
        hint = "for Kubernetes, replace the slurm block with a k8s block"
        top.draft.say(other, "this config is for Slurm, which rankup does not submit to", hint, "error", NOT_FOR_RANKUP)
    for value in named:
        if value.text.lower() not in ("k8s", "kubernetes"):
            top.draft.say(value, f"{value.name} is ignored: --local chooses this machine over the cluster")
    if alias:
        top.draft.say(alias, "the kubernetes block acts here, over k8s; madengine loses its contents")
        k8s = dataclasses.replace(alias, members=(k8s.members if k8s else {}) | alias.members)
    elif not k8s:
        top.draft.say(
            None,
            "with no k8s block madengine would use Docker; add --local to run on this machine",
            "",
            "warning",
        )
    return top.within(k8s)


def _identity(top: Section, chosen: Model | None, shape: Shape) -> None:
    """The variables from which a model script learns where it runs."""
    system = top.text("guest_os")
    if architecture := top.text("gpu_architecture"):
        top.draft.default_env(MAD_SYSTEM_GPU_ARCHITECTURE=architecture.text)
    top.draft.default_env(
        MAD_MODEL_NAME=chosen.name if chosen else top.draft.fields["name"],
        MAD_GPU_VENDOR=shape.vendor,
        MAD_GUEST_OS=system.text.upper() if system else "UBUNTU",
        MAD_DEPLOYMENT_TYPE="kubernetes",
        MAD_K8S_JOB="true",
        MAD_K8S_POD_NAME={"field": "metadata.name"},
        MAD_K8S_NAMESPACE={"field": "metadata.namespace"},
    )


def _about(top: Section, model: Section, chosen: Model | None) -> dict[str, str]:
    """Set the image, and return the columns of `perf.csv` that describe the model."""
    built = Section(chosen.built if chosen else None, top.draft)
    given, pushed = top.text("MAD_CONTAINER_IMAGE"), built.text("registry_image")
    if image := given or pushed or built.text("docker_image"):
        top.draft.put(("image",), image.text, image)
    if image and not (given or pushed):
        hint = "push it to a registry, and name it with --image"
        top.draft.say(image, f"the image {image.text} was not pushed, so nodes may fail to pull it", hint, "warning")
    columns = {
        "training_precision": model.text("training_precision"),
        "dataname": model.text("data"),
        "docker_file": built.text("dockerfile") or model.text("dockerfile"),
        **{key: built.text(key) for key in ("base_docker", "docker_sha", "build_duration")},
    }
    described = {"model": chosen.name, "tags": ",".join(chosen.tags)} if chosen else {}
    return described | {key: value.text for key, value in columns.items() if value}
