"""The code in the docs and in examples/ runs."""

import re
import runpy
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest

from harness import ROOT, python
from startile.cli import main

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.name)
def test_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = python("\n".join(blocks(page)))
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def example(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_chain_example():
    assert "norm: 8 tasks" in example("chain_with_codelet.py")


def test_distilgpt2_example_matches_the_model_and_feeds_the_command(tmp_path):
    saved, out = tmp_path / "layer.npz", tmp_path / "out.npz"
    assert example("distilgpt2_layer.py", "--save", saved).count("matches the model") == 2
    assert main(["run", str(saved), "-o", str(out), "--causal", "--layout", "blhd"]) == 0
    first_token = np.s_[:, 0]  # It sees only itself.
    np.testing.assert_array_equal(
        np.load(out)["out"][first_token], np.load(saved)["v"][first_token]
    )


def test_the_captured_decoder_gives_the_tokens_of_transformers(rt):
    """Its text crosses into a second page."""
    from tiny_models import TOKENS, tiny

    module = runpy.run_path(ROOT / "examples" / "captured_decoder.py")
    model, prompt = tiny("llama", "sdpa"), TOKENS[0].tolist() * 24
    decoder = module["Decoder"](model, rt)
    ours, theirs = decoder.generate(prompt), module["with_transformers"](model, prompt)
    assert decoder.graph.compiled
    assert (tokens := [*islice(ours, 30)]) == [*islice(theirs, 30)]
    assert len(set(tokens)) > 5


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("cholesky.py", "120 tasks, compiled: True"),
        ("attention_layer.py", "compiled: True"),
        ("conjugate_gradient.py", "converged in"),
        ("learned_bias.py", "The heads look back by [3, 17]"),
        ("own_device.py", "the card held up to 4 MiB"),
    ],
)
def test_examples_that_check_their_own_results(name, printed):
    assert printed in example(name)
