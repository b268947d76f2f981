"""The rules of the source tree."""

import ast
import importlib.metadata
import itertools
import re
import sys
import tomllib
from collections import defaultdict
from dataclasses import fields
from pathlib import Path

import pytest

from normfold.converter.pipeline.settings import Keywords, Settings
from normfold.converter.targets.table import TARGETS
from normfold.runtime.engines.table import ENGINES
from normfold.runtime.formats.table import FORMATS

ROOT = Path(__file__).parents[1]
ORDER = """
    runtime/base runtime/graph runtime/formats runtime/samples runtime/engines runtime/layer
    runtime/training converter/sources converter/parity converter/passes converter/targets
    converter/pipeline converter/jobs cli/show cli/options cli/commands cli/main
""".split()
TREES = {
    path.relative_to(ROOT).with_suffix("").as_posix(): ast.parse(path.read_text("utf-8"))
    for top in ("runtime", "converter", "cli")
    for path in (ROOT / top).rglob("*.py")
}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(module):
    names = (name.split(".") for name in imports(TREES[module]))
    return ["/".join(parts[1:]) for parts in names if parts[0] == "normfold"]


def folder(module, depth=2):
    return "/".join(module.split("/")[:depth])


def test_every_module_lies_in_a_listed_folder():
    loose = {m for m in TREES if folder(m) not in ORDER and m != f"{folder(m, 1)}/__init__"}
    assert not loose


def test_each_folder_imports_only_those_before_it():
    backward = {
        (module, name)
        for module in TREES
        for name in own_imports(module)
        if ORDER.index(folder(name)) > ORDER.index(folder(module))
    }
    assert not backward


def test_no_two_folders_import_each_other():
    def home(name):
        while name not in TREES and f"{name}/__init__" not in TREES:
            name = name.rpartition("/")[0]
        return name.rpartition("/")[0] if name in TREES else name

    edges = {(home(module), home(name)) for module in TREES for name in own_imports(module)}
    nested = {(a, b) for a, b in edges if f"{a}/".startswith(f"{b}/") or b.startswith(f"{a}/")}
    assert not {(a, b) for a, b in edges - nested if (b, a) in edges}


def test_a_types_name_has_one_meaning():
    homes = defaultdict(list)
    for module, tree in TREES.items():
        for node in tree.body:
            targets = node.targets if isinstance(node, ast.Assign) else []
            aliases = [target.id for target in targets if isinstance(target, ast.Name)]
            for name in [node.name] if isinstance(node, ast.ClassDef) else aliases:
                if re.fullmatch(r"[A-Z]\w*[a-z]\w*", name):
                    homes[name].append(module)
    assert not {name: modules for name, modules in homes.items() if len(modules) > 1}


def test_all_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    wanted = itertools.chain(project["dependencies"], *project["optional-dependencies"].values())
    declared = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in wanted}
    providers = importlib.metadata.packages_distributions()
    tops = {name.split(".")[0] for tree in TREES.values() for name in imports(tree)}
    for top in tops - sys.stdlib_module_names - {"normfold"}:
        names = {top, *(name.lower().replace("-", "_") for name in providers.get(top, ()))}
        assert any(known.startswith(name) for known in declared for name in names), top


@pytest.mark.parametrize("table", [ENGINES, [target.format for target in TARGETS]])
def test_a_format_has_three_rows(table):
    assert list(table) == list(FORMATS)


def test_the_python_keywords_are_the_settings():
    assert list(Keywords.__annotations__) == [field.name for field in fields(Settings)]
