"""Imports point one way, and each heavy dependency stays in its own layer."""

import ast

import pytest
from support import ROOT

LEVELS = {"errors": 0, "spec": 1, "engines": 2, "inputs": 2, "store": 2, "cluster": 3, "pipeline": 3}
LEVELS |= {"launch": 4, "report": 4, "api": 5, "cli": 6}
HOMES = {"ray": {"cluster", "pipeline"}, "submitit": {"launch"}}
HOMES |= {name: {"engines"} for name in ("vllm", "sglang", "peft", "torch", "transformers")}


@pytest.mark.parametrize("layer", LEVELS)
def test_a_layer_imports_only_what_it_may(layer):
    paths = [*ROOT.glob(f"hpcbatch/{layer}.py"), *ROOT.glob(f"hpcbatch/{layer}/*.py")]
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for name in [node.module] if isinstance(node, ast.ImportFrom) else names:
                package, inner, *_ = [*name.split("."), "api"]
                assert layer in HOMES.get(package, {layer}), f"{path} imports {name}"
                assert package != "hpcbatch" or LEVELS[inner] <= LEVELS[layer], f"{path} imports {name}"
