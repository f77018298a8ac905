"""Programs that import from the packages of an earlier release get the same objects as those that use today's."""

import importlib

import pytest

from rankup.base.moved import NEW_HOMES


@pytest.mark.parametrize("name", [*NEW_HOMES, "catalog.machines", "kube.client"])
def test_an_earlier_import_path_gives_the_same_module(name):
    home = NEW_HOMES[name.partition(".")[0]]
    assert importlib.import_module(f"rankup.{name}") is importlib.import_module(f"rankup.{home}.{name}")


def test_the_from_form_works_too():
    from rankup import kube
    from rankup.backends.kube import connect

    assert kube.connect is connect
