"""A wheel and a git URL each give a working command, in a new environment outside the checkout."""

import json
import shutil
import subprocess
import sys

import pytest

from harness import ROOT

pytestmark = pytest.mark.timeout(900)


def run(*command, cwd):
    result = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def checkout(tmp_path):
    unwanted = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=unwanted)


def wheel(checkout):
    run(sys.executable, "-m", "build", "--outdir", "dist", cwd=checkout)  # By way of the sdist.
    return next(checkout.glob("dist/*.whl"))


def git_url(checkout):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        run(*git, *step, cwd=checkout)
    return f"git+{checkout.as_uri()}"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """Of one environment for both sources, since the dependencies take most of the time."""
    folder = tmp_path_factory.mktemp("env")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    return folder / "bin"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_installed_demo_runs(source, checkout, programs, tmp_path):
    command = programs / "startile"
    run(programs / "pip", "uninstall", "--yes", "startile", cwd=tmp_path)
    assert not command.exists()
    run(programs / "pip", "install", "--no-compile", source(checkout), cwd=tmp_path)
    shutil.rmtree(checkout)
    report = json.loads(run(command, "demo", "--json", cwd=tmp_path))
    assert report["correct"]
    # These two read the files that are not Python: the page's assets, and the chips' presets.
    run(command, "trace", "report", "startile-demo.json", "-o", "page.html", cwd=tmp_path)
    assert "uPlot" in (tmp_path / "page.html").read_text()
    assert "crossbar-8bit" in run(command, "photonic", "presets", cwd=tmp_path)
    assert "torch" not in run(programs / "pip", "list", cwd=tmp_path)
