"""The source stays easy to find one's way in: small folders, and one meaning for each class."""

import ast
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("distreg_dask", "flows/distreg_flows", "storage/distreg_storage")
MODULES = [path.relative_to(ROOT) for name in PACKAGES for path in (ROOT / name).rglob("*.py")]
MAX_MODULES = 16


def test_no_folder_has_too_many_modules():
    """Every ``.py`` file counts, including ``__init__.py``. Subfolders are counted separately."""
    counts = Counter(module.parent.as_posix() for module in MODULES)
    assert set(PACKAGES) <= counts.keys()
    assert {folder: count for folder, count in counts.items() if count > MAX_MODULES} == {}


def test_no_two_classes_share_a_name():
    modules_of = defaultdict(list)
    for module in MODULES:
        for node in ast.walk(ast.parse((ROOT / module).read_bytes())):
            if isinstance(node, ast.ClassDef):
                modules_of[node.name.lstrip("_")].append(module.as_posix())
    assert "Study" in modules_of
    assert {name: modules for name, modules in modules_of.items() if len(modules) > 1} == {}
