"""`startile demo` and `startile models`."""

import json

import startile
from startile.cli import main


def test_demo_then_models(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("STARTILE_HOME", str(tmp_path / "home"))
    assert main(["models"]) == 0
    assert "No cost models" in capsys.readouterr().out
    assert main(["demo"]) == 0
    assert "Both match" in capsys.readouterr().out
    every = {"qk", "softmax", "pv", "merge", "flash"}
    assert {task.codelet for task in startile.Trace.load("startile-demo.json").tasks} == every
    assert main(["models", "--json"]) == 0
    assert {model["codelet"] for model in json.loads(capsys.readouterr().out)} == every


def test_demo_fails_on_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr("startile.cli.demo.attention", lambda q, *_, **__: q)
    assert main(["demo"]) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_models_prints_names_as_text(capsys, tmp_path, monkeypatch, refused):
    monkeypatch.setenv("STARTILE_HOME", str(tmp_path / "home"))
    with startile.Runtime() as rt:
        rt.submit(startile.codelet((), name="[red]:smile:\x1b[2J")(lambda: None))
    assert main(["models"]) == 0
    assert "[red]:smile:\\x1b[2J" in capsys.readouterr().out
    (tmp_path / "home" / "models.sqlite").write_text("not a database")
    refused("models", "models.sqlite")
