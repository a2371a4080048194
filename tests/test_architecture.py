"""The rules of CONTRIBUTING.md that a program can check."""

import ast
from pathlib import Path

import pytest

import spectral_pmf

ROOT = Path(spectral_pmf.__file__).parent
LAYERS = """_typing exceptions _runtime _numerics _validation _blocks _preprocess _solver _nmf
    _doppler _measure _pipeline _io _observation _prepare constraints _products _plotting _results
    _factorize _api simulate _accessor _cli __main__ __init__""".split()
NAMED_TUPLE_API = {"_replace", "_fields"}


@pytest.fixture(scope="module")
def nodes():
    """Each node of the source, with the parts of its file's path."""
    return [
        (path.relative_to(ROOT).with_suffix("").parts, node)
        for path in ROOT.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
    ]


def test_imports_run_one_way(nodes):
    upward = [
        (parts, node.module)
        for parts, node in nodes
        if isinstance(node, ast.ImportFrom) and node.level == len(parts) and node.module
        if LAYERS.index(node.module.split(".")[0]) > LAYERS.index(parts[0])
    ]
    assert not upward


def test_no_call_has_seven_positional_arguments(nodes):
    assert not [(p, n.lineno) for p, n in nodes if isinstance(n, ast.Call) and len(n.args) >= 7]


def test_private_attributes_stay_in_their_package(nodes):
    def name_of(node):
        if isinstance(node, ast.AnnAssign) or (
            isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        ):
            return getattr(node, "attr", None) or getattr(node.target, "id", None)
        return node.name if isinstance(node, ast.FunctionDef) else None

    defined = {(parts[0], name_of(node)) for parts, node in nodes}
    foreign = [
        (parts, node.attr)
        for parts, node in nodes
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[1] != "_"
        if node.attr not in NAMED_TUPLE_API and (parts[0], node.attr) not in defined
        if parts != ("_io", "cube_internals")
    ]
    assert not foreign
