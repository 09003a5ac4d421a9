"""The rules that keep a device small and the package whole."""

import ast
import configparser
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["core", "runtime", "inputs", "federated", "broker", "edge_client", "models", "tff_pipeline", "app"]
HEAVY = ("tensorflow", "keras", "pocketfed.tff_pipeline", "pocketfed.models")
SOURCES = [path.relative_to(ROOT) for layer in LAYERS for path in (ROOT / layer).rglob("*.py")]


def imports(path):
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def module_name(path):
    parts = path.with_suffix("").parts
    return ".".join(("pocketfed", *parts[parts[0] == "app" :])).removesuffix(".__init__")


def test_imports_point_only_down():
    for path in SOURCES:
        for name in imports(path):
            if name.startswith("pocketfed."):
                layer = name.split(".")[1] if name.split(".")[1] in LAYERS else "app"
                assert LAYERS.index(layer) <= LAYERS.index(path.parts[0]), f"{path} imports {name}"
            if path.parts[0] == "edge_client":
                assert not name.startswith(("pocketfed.broker.coordinator", "pocketfed.broker.setup")), path
            if path.parts[0] != "app" and not module_name(path).startswith(HEAVY):
                assert not name.startswith(HEAVY), f"{path} imports {name}"
            assert name.split(".")[0] != "pickle", path


def test_no_sub_packages_import_each_other():
    packages, imported = {module_name(path.with_name("__init__.py")) for path in SOURCES}, {}
    for path in SOURCES:
        if path != Path("app/__init__.py"):  # It names the API, and imports none of it.
            own = module_name(path.with_name("__init__.py"))
            for name in imports(path):
                found = max(
                    (each for each in packages if f"{name}.".startswith(f"{each}.")), key=len, default=own
                )
                imported.setdefault(own, set()).update({found} - {own})
    assert "pocketfed.core" in imported["pocketfed.runtime"]
    graphlib.TopologicalSorter(imported).prepare()


def test_a_type_name_has_one_meaning():
    names = [
        node.name
        for path in SOURCES
        for node in ast.parse((ROOT / path).read_text()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    ]
    assert {name for name in names if names.count(name) > 1} == set()


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        (
            [module_name(path) for path in SOURCES if path.parts[0] == "app" and path.stem != "__main__"],
            "tensorflow",
        ),
        (
            ["pocketfed.commands.device", "pocketfed.commands.predict"],
            "tensorflow amqtt cryptography matplotlib PIL scipy",
        ),
    ],
    ids=["app", "device"],
)
def test_nothing_heavy_loads_until_it_is_used(modules, absent):
    script = f"import sys, {', '.join(modules)}; print(*set({absent.split()}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True).strip() == ""


def test_every_package_is_installed():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert set(setup["options"]["packages"].split()) == {
        module_name(path.with_name("__init__.py")) for path in SOURCES
    }
