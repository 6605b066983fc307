"""Imports point one way, and each heavy dependency stays in its own layer."""

import ast
import graphlib

import pytest
from support import ROOT

LEVELS = {"errors": 0, "spec": 1, "engines": 2, "inputs": 2, "store": 2, "cluster": 3, "pipeline": 3}
LEVELS |= {"launch": 4, "report": 4, "api": 5, "cli": 6}
HOMES = {"ray": {"cluster", "pipeline"}, "submitit": {"launch"}}
HOMES |= {name: {"engines"} for name in ("vllm", "sglang", "peft", "torch", "transformers")}


def imports_of(layer):
    """Each file with a package that it imports, or for our own package with the layer."""
    for path in [*ROOT.glob(f"hpcbatch/{layer}.py"), *ROOT.glob(f"hpcbatch/{layer}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for name in [node.module] if isinstance(node, ast.ImportFrom) else names:
                package, inner, *_ = [*name.split("."), "api"]
                yield path, inner if package == "hpcbatch" else package


def test_every_module_is_in_a_layer():
    assert {path.stem for path in ROOT.glob("hpcbatch/[a-z]*")} == {*LEVELS, "py"}


@pytest.mark.parametrize("layer", LEVELS)
def test_a_layer_imports_only_what_it_may(layer):
    for path, name in imports_of(layer):
        assert layer in HOMES.get(name, {layer}) and LEVELS.get(name, 0) <= LEVELS[layer], f"{path} imports {name}"


def test_no_two_layers_import_each_other():
    uses = {layer: {name for _, name in imports_of(layer) if name in LEVELS} - {layer} for layer in LEVELS}
    assert len(list(graphlib.TopologicalSorter(uses).static_order())) == len(LEVELS)
