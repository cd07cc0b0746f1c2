import os

import pytest

from startile.cli import main


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def refused(capsys):
    def check(arguments, message):
        before = sorted(os.listdir())
        capsys.readouterr()
        assert main(arguments.split()) == 2
        printed = capsys.readouterr()
        assert (printed.out, printed.err.count("\n")) == ("", 1)
        assert message in printed.err
        assert sorted(os.listdir()) == before

    return check
