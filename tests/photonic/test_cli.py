"""`startile photonic`, `startile run --photonic`, and the perplexity example."""

import json
import os
import runpy
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

import startile
from harness import ROOT, python
from oracle import dense, random_qkv
from startile.cli import main
from startile.cli import sweep_costs as _sweep
from startile.cli.sweep_costs import Point, Setup
from startile.runtime.devices.photonic.description import PRESETS, load

TINY = "photonic sweep --lengths 48 --bits 8 --links pcie"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)


@pytest.fixture
def printed(capsys):
    def run(arguments):
        assert main(arguments.split()) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in arguments else out

    return run


def write_chip(path, text):
    with open(path, "w", encoding="utf-8") as file:
        file.write(f'base = "crossbar-8bit"\n{text}\n')


def point(document, **fields):
    (found,) = (p for p in document["points"] if fields.items() <= p.items())
    return found


def relative_error(out, exact):
    return np.linalg.norm(out - exact) / np.linalg.norm(exact)


@pytest.mark.usefixtures("no_matplotlib")
def test_the_figures_follow_length_bits_and_link(printed):
    found = printed("photonic sweep --lengths 128,48,48 --bits 4,8 --json")
    assert [p["length"] for p in found["points"]] == [48] * 7 + [128] * 7
    assert all(("measured_seconds" in p) == (p["device"] == "cpu") for p in found["points"])
    cpu = point(found, device="cpu", length=48)
    watts = _sweep.host().workers * _sweep.host().watts
    assert cpu["modelled_joules"] == pytest.approx(watts * cpu["measured_seconds"])

    for device in ({"device": "gpu"}, {"bits": "8"}):
        card, package, shorter = (
            point(found, **device, link=link, length=length)
            for link, length in (("pcie", 128), ("co-packaged", 128), ("pcie", 48))
        )
        for figure in ("modelled_seconds", "modelled_joules"):
            assert card[figure] > max(package[figure], shorter[figure])
    narrow, wide = (point(found, bits=bits, link="pcie", length=128) for bits in "48")
    assert narrow["modelled_joules"] < wide["modelled_joules"]
    assert narrow["measured_error"] > 2 * wide["measured_error"] > 0.1


@pytest.mark.usefixtures("no_matplotlib")
def test_optical_loss_sets_the_lasers_power(printed):
    write_chip("lossy.toml", 'insertion_loss = "14.22 dB"')
    usual, lossy = (printed(f"{TINY} --json --chip {c}") for c in ("crossbar-8bit", "lossy.toml"))
    # Lightening-Transformer has 96.26 mW for each of 8 cores at 4 bits, doubled for each bit.
    assert usual["lasers"][0]["modelled_watts"] == pytest.approx(0.09626 * 8 * 16, rel=0.01)
    assert lossy["lasers"][0]["modelled_watts"] == pytest.approx(0.09626 * 8 * 160, rel=0.01)
    assert point(lossy, bits="8")["modelled_joules"] > point(usual, bits="8")["modelled_joules"]


@pytest.mark.parametrize("causal", [False, True])
def test_the_gpu_has_flash_attentions_rate_and_pays_for_both_ways_of_its_link(causal):
    heads, length, size = 2, 8192, 128
    problem = _sweep._Problem(_sweep.Sweep("", (), (), (), heads, size, causal, None, 0), length)
    card, package = (
        problem.price(_sweep._gpu_like(startile.Photonic(link=link), causal))[0]
        for link in ("pcie", "co-packaged")
    )
    flops = 4 * heads * length**2 * size / (1 + causal)
    assert package == pytest.approx(flops / (335e12 if causal else 370e12) + 15e-6, rel=0.1)
    assert card - package == pytest.approx(4 * heads * length * size * 2 / 32e9, rel=0.1)


@pytest.mark.parametrize("causal", [False, True])
def test_sampled_queries_give_the_error_of_the_whole_call(causal, monkeypatch):
    monkeypatch.setattr(_sweep, "SAMPLED_QUERIES", 64)
    problem = _sweep._Problem(_sweep.Sweep("", (), (), (), 1, 64, causal, None, 0), 256)
    chip, (exact, _) = startile.Photonic(), dense(*problem._qkv, causal=causal)
    with startile.Runtime(devices=[chip], clock="virtual"):
        whole = relative_error(
            startile.attention(*problem._qkv, causal=causal, on="photonic"), exact
        )
    assert problem.sample_error(chip, exact) == pytest.approx(whole, rel=0.15)


@pytest.mark.usefixtures("no_matplotlib")
def test_a_tolerance_is_kept_and_a_call_that_stays_digital_wins_nothing(printed):
    command = "photonic sweep --lengths 640 --bits 2,8 --links pcie --tolerance 0.2 --json"
    found = printed(command)
    hopeless, able = (point(found, bits=bits) for bits in "28")
    assert hopeless["optical_share"] == 0
    assert hopeless["measured_error"] < 1e-3
    assert able["optical_share"] >= 0.5
    assert 0.01 < able["measured_error"] <= 0.2
    assert [c["wins"] for c in found["crossovers"] if c["bits"] == "2"] == [[]] * 4


def test_redone_tiles_are_not_counted_as_optical():
    def task(codelet, kind, first, flops, **notes):
        tag = {"batch": [0, 1], "heads": [0, 1], "queries": [first, first + 8]}
        tag |= {} if codelet == "verify" else {"keys": [0, 16]}
        cost = {"flops": flops}
        return SimpleNamespace(
            codelet=codelet, kind=kind, tag=json.dumps(tag), cost=cost, notes=notes
        )

    tasks = [
        task("qk", "photonic", 0, 3), task("softmax", "photonic", 0, 50), task("pv", "cpu", 0, 3),
        task("verify", "cpu", 0, 70, redone=False),
        task("qk", "photonic", 8, 2), task("pv", "photonic", 8, 2),
        task("verify", "cpu", 8, 70, redone=True),
    ]  # fmt: skip
    assert _sweep.optical_share(tasks) == 0.3


@pytest.mark.parametrize(
    ("seconds", "wins", "crossover"),
    [
        ((1, 1, 1), (10, 20, 30), 10),
        ((3, 1, 1), (20, 30), 20),
        ((1, 3, 1), (10, 30), 30),
        ((1, 1, 3), (10, 20), None),
        ((2, 2, 2), (), None),
    ],
)
def test_a_crossover_is_where_the_chip_starts_to_win_for_good(seconds, wins, crossover):
    points = []
    for length, ours in zip((10, 20, 30), seconds, strict=True):
        points += [
            Point(Setup("cpu"), length, 9, 1),
            Point(Setup("gpu", "co-packaged"), length, 0, 0),
            Point(Setup("gpu", "pcie"), length, 2, 9),
            Point(Setup("photonic", "pcie", "8"), length, ours, 5),
        ]
    found = {
        (c.rival.device, c.quantity): (c.wins, c.crossover) for c in _sweep.comparisons(points)
    }
    assert found == {
        ("cpu", "latency"): ((10, 20, 30), 10),
        ("cpu", "energy"): ((), None),
        ("gpu", "latency"): (wins, crossover),
        ("gpu", "energy"): ((10, 20, 30), 10),
    }


def test_the_table_marks_its_figures_and_shows_a_loss(printed):
    lines = printed(TINY).splitlines()
    rows = {line.split()[1]: line for line in lines if line.startswith("48 ")}
    assert ["measured" in row for row in rows.values()] == [True, False, False]
    assert "modelled" in rows["photonic"]
    assert next(line for line in lines if line.startswith("pcie")).count("none") >= 1
    with open("startile-sweep.png", "rb") as file:
        assert file.read(4) == b"\x89PNG"


def test_a_users_text_stays_text_in_the_plot(printed):
    name = r"$\nonsense$ <b> 光"
    write_chip("mine.toml", f"name = '{name}'")
    assert printed(f"{TINY} --chip mine.toml --tolerance 0.2 -o p.svg --json")["plot"] == "p.svg"
    assert name in "".join(ElementTree.parse("p.svg").getroot().itertext())
    assert sorted(os.listdir()) == ["mine.toml", "p.svg"]


@pytest.mark.usefixtures("no_matplotlib")
def test_without_matplotlib_there_is_a_table_and_a_hint(capsys):
    assert main(TINY.split()) == 0
    out, err = capsys.readouterr()
    assert ("Crossover" in out, err.count("\n"), "startile[plot]" in err) == (True, 1, True)
    assert main([*TINY.split(), "-o", "p.png"]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), "startile[plot]" in err, os.listdir()) == ("", 1, True, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("photonic sweep --chip crossbar-9bit", "did you mean 'crossbar-8bit'"),
        ("photonic sweep --chip bad.toml", "clok"),
        ("photonic sweep --chip phase-change", "few writes"),
        ("photonic sweep --lengths 512,", "--lengths takes integers"),
        ("photonic sweep --lengths 0", "--lengths"),
        ("photonic sweep --lengths 65537", "--lengths"),
        ("photonic sweep --lengths 65536 --heads 5", "scores, over"),
        ("photonic sweep --lengths 32768 --tolerance 0.1", "scores to simulate"),
        ("photonic sweep --lengths 4096 --heads 128 --head-size 256", "elements in q"),
        (f"photonic sweep --lengths {','.join(map(str, range(1, 34)))}", "33 lengths"),
        ("photonic sweep --bits 17", "--bits"),
        ("photonic sweep --links pci", "did you mean 'pcie'"),
        ("photonic sweep --heads 0", "--heads"),
        ("photonic sweep --head-size 257", "--head-size"),
        ("photonic sweep --tolerance nan", "--tolerance"),
        ("photonic sweep --seed -1", "--seed"),
        ("photonic sweep -o plot.gif", ".png, .svg, .pdf"),
        ("photonic sweep -o nowhere/plot.png", "cannot write"),
        ("photonic show bad.toml", "clok"),
        ("photonic show missing.toml", "missing.toml"),
        ("photonic shwo", "shwo"),
        ("run in.npz -o out.npz --tolerance 0.1", "no effect without --photonic"),
        ("run in.npz -o out.npz --photonic crossbar-8bit --tolerance 0", "tolerance"),
        ("run in.npz -o out.npz --photonic crossbar-8bit --cluster 2", "--cluster"),
        ("run in.npz -o out.npz --photonic bad.toml", "clok"),
        ("run in.npz -o out.npz --photonic bad.toml --trace bad.toml", "would overwrite"),
    ],
    ids=lambda text: text[:60],
)
def test_a_mistake_is_one_line(arguments, message, capsys):
    write_chip("bad.toml", 'clok = "4 GHz"')
    np.savez("in.npz", **dict(zip("qkv", random_qkv(), strict=True)))
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert sorted(os.listdir()) == ["bad.toml", "in.npz"]


def test_presets(printed):
    assert [line.split()[0] for line in printed("photonic presets").splitlines()[1:]] == [*PRESETS]
    lightmatter = printed("photonic presets --json")[PRESETS.index("lightmatter-2025")]
    assert (lightmatter["bits"], lightmatter["modelled_peak_tflops"]) == ("10/7/11", 65.5)


def test_a_shown_chip_loads_again_whatever_the_locale(printed):
    write_chip("mine.toml", 'name = "é\\u009b🔦"\nclock = { value = "4 GHz", source = "Müller" }')
    shown = printed("photonic show mine.toml")
    with open("again.toml", "w", encoding="ascii") as file:
        file.write(shown)
    first, again = load("mine.toml"), load("again.toml")
    assert (again, again.sources) == (first, first.sources)
    assert printed("photonic show mine.toml --json")["clock"]["source"] == "Müller"

    program = """
        import sys
        sys.modules["matplotlib"] = None
        from startile.cli import main
        sys.exit(main(sys.argv[1:]))
    """
    result = python(program, *TINY.split(), "--chip", "mine.toml", PYTHONIOENCODING="ascii")
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(r"\xe9\x9b")


def test_run_on_a_chip(printed):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 384, 64), np.float32)
    np.savez("in.npz", q=q, k=k, v=v)
    exact, _ = dense(q, k, v)
    command = "run in.npz -o out.npz --photonic crossbar-8bit"

    one_pass = printed(f"{command} --json")
    assert 0.05 < relative_error(np.load("out.npz")["out"], exact) < 0.2
    assert 3 <= one_pass["photonic_tasks"] <= one_pass["tasks"]
    assert {"modelled_seconds", "modelled_joules"} == {k for k in one_pass if k.startswith("m")}

    assert printed(f"{command} --tolerance 0.05").endswith(", modelled.\n")
    assert relative_error(np.load("out.npz")["out"], exact) <= 0.05


def test_the_example_pays_in_perplexity_only_for_what_goes_optical(monkeypatch, capsys):
    text = "The lighthouse at the end of the north wall had been dark for eleven years."
    arguments = ["--text", text, "--bits", "3", "--tolerances", "0.001"]
    monkeypatch.setattr(sys, "argv", ["photonic_perplexity.py", *arguments])
    try:
        runpy.run_path(str(ROOT / "examples" / "photonic_perplexity.py"), run_name="__main__")
    finally:
        startile.transformers.register()  # Without the example's options, for other tests.
    exact, narrow, strict = (
        line.split()[-5:] for line in capsys.readouterr().out.splitlines()[-3:]
    )
    assert float(narrow[0]) > 1.2 * float(exact[0])
    assert float(strict[0]) == pytest.approx(float(exact[0]), rel=1e-3)
    assert [row[3] for row in (exact, narrow, strict)] == ["0%", "100%", "0%"]
