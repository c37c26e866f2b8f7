import ast
import graphlib

from helpers import ROOT

PACKAGE = ROOT / "tqc_torchrl"
ROOT_MODULES = {path.stem for path in PACKAGE.glob("[!_]*.py")}
# A package may import itself and the later layers. Packages of one layer never import each other.
LAYERS = [
    {"__init__", "__main__"},
    {"cli"},
    {"analysis"},
    {"training"},
    {"persistence"},
    {"learner", "collectors", "replay", "policy"},
    {"objectives", "envs"},
    {"modules"},
    {"config"},
    ROOT_MODULES,
]
LAYER_INDEX = {name: index for index, names in enumerate(LAYERS) for name in names}
TREES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}


def iterate_imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "a relative import would escape these tests"
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names)


def get_imported_modules(tree):
    """Return this package's modules that `tree` imports, type-checking and function-level imports included."""
    paths = [path[1:] for path in iterate_imports(tree) if path[0] == "tqc_torchrl"]
    return {name for path in paths for name in (".".join(path), ".".join(path[:-1])) if name in TREES}


IMPORTS = {name: get_imported_modules(tree) for name, tree in TREES.items()}
PACKAGE_IMPORTS = {(name.split(".")[0], other.split(".")[0]) for name, others in IMPORTS.items() for other in others}


def test_imports_follow_the_layers():
    violations = {
        (importer, imported)
        for importer, imported in PACKAGE_IMPORTS
        if importer != imported and not {importer, imported} <= ROOT_MODULES
        if LAYER_INDEX[imported] <= LAYER_INDEX[importer]
    }
    assert violations == set()


def test_there_is_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(TREES) > 50


def test_only_the_outer_layers_import_the_config():
    importers = {importer for importer, imported in PACKAGE_IMPORTS if imported == "config"}
    assert importers == {"__init__", "cli", "config", "persistence", "training"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in ("_replace", "_asdict", "_fields")


def test_private_names_of_other_libraries_are_in_one_file():
    usages = []
    for name, tree in TREES.items():
        defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        usages += [(name, path) for path in iterate_imports(tree) if any(map(is_private, path))]
        usages += [
            (name, node.attr)
            for node in ast.walk(tree)
            if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in defined
            if getattr(node.value, "id", None) != "self"
        ]
    assert [usage for usage in usages if usage[0] != "private_api"] == [] != usages
