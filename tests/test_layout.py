"""The shape of the package: who may import whom, and what an import costs."""

import ast
import os
import tomllib

import pytest

from harness import ROOT, python

MAY_IMPORT = {
    "api": {"api", "codelets", "runtime", "kernels"},
    "codelets": {"codelets", "runtime", "kernels"},
    "runtime/devices": {"runtime", "kernels"},
    "runtime": {"runtime"},
    "kernels": {"kernels"},
}
SOURCES = sorted({path for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.py")})


def folders_imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for package, part, *_ in (f"{name}.".split(".") for name in names):
            if package == "startile":
                yield part if part in MAY_IMPORT else "api"


def test_the_import_scan_sees_every_spelling():
    source = "import startile\nfrom startile import runtime\ndef f(): import startile.kernels.tile"
    assert set(folders_imported(source)) == {"api", "runtime", "kernels"}


def test_folders_import_only_downwards():
    for path in SOURCES:
        folder = next(f for f in MAY_IMPORT if path.is_relative_to(ROOT / f))
        assert set(folders_imported(path.read_text())) <= MAY_IMPORT[folder], path


def test_every_source_folder_is_packaged():
    packaged = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"][
        "packages"
    ]
    folders = {".".join(("startile", *path.relative_to(ROOT).parent.parts)) for path in SOURCES}
    assert {name.replace("startile.api", "startile") for name in folders} == set(packaged)


def test_no_folder_shadows_an_installed_package():
    assert not (ROOT / "kernels" / "__init__.py").exists()
    assert not (ROOT / "startile").exists()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_attention_loads_no_heavy_library(dtype):
    result = python(f"""
        import sys, numpy as np, startile
        startile.attention(*np.ones((3, 4, 4), "{dtype}"))
        heavy = "dask distributed scipy torch jax cupy numba ml_dtypes typer rich pandas".split()
        print([name for name in heavy if name in sys.modules])
    """)
    assert result.stdout == "[]\n", result.stderr


def test_the_gpu_commands_stand_in_for_msgspec_can_keep_a_trace():
    program = """
        import msgspec, numpy as np, startile
        startile.attention(*np.ones((3, 4, 4)))
        trace = startile.get_runtime().trace
        print(hasattr(msgspec, "json"), trace.tasks[0].kind, trace.summary().tasks)
    """
    paths = [str(ROOT / "tests" / "stand_ins"), os.environ.get("PYTHONPATH", "")]
    result = python(program, PYTHONPATH=os.pathsep.join(filter(None, paths)))
    assert result.stdout == "False cpu 1\n", result.stderr


def test_an_adapter_without_its_framework_names_the_extra():
    result = python("import sys, startile; sys.modules['torch'] = None; startile.transformers")
    assert "needs Startile installed with its hf extra" in result.stderr
