"""No module of the package imports itself by way of others, in a function or for types either."""

import ast
import graphlib

from support.public_api import modules_in
from support.sidecar import ROOT


def imported_by(tree, modules):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would be missed"
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                yield name if name in modules else node.module


def test_the_import_graph_has_no_cycle():
    modules = modules_in(ROOT / "clients/python")
    graph = {name: set(imported_by(tree, modules)) for name, tree in modules.items()}
    assert "unstick._native" in graph["unstick.subscriber"]
    graphlib.TopologicalSorter(graph).prepare()  # Its CycleError names the modules.
