"""Drafts: those of killed processes are removed, and those of live ones never."""

import errno
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import filelock
import pytest

import startile
from harness import command, python
from startile.cli import main
from startile.kernels.cache import cached
from startile.runtime.base.atomic import replacing, replacing_together

WRITER = """
    import pathlib, sys
    from startile.runtime.base.atomic import replacing

    with replacing(pathlib.Path(sys.argv[1])) as draft:
        draft.write_text("theirs")
        print(flush=True)
        input()
"""


def write(path, text="ours"):
    with replacing(path) as draft:
        draft.write_text(text)


@pytest.fixture
def writer(tmp_path):
    """Another process, in the middle of writing a file."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command(WRITER, tmp_path / "theirs"), **pipes) as process:
        assert process.stdout.readline() == b"\n"
        yield process
        process.kill()


def report(rt, path):
    rt.trace.save(trace := path.parent.with_suffix(".json"))
    assert main(["trace", "report", str(trace), "-o", str(path)]) == 0


@pytest.mark.parametrize(
    "save",
    [
        lambda rt, path: rt.trace.save(path),
        lambda rt, path: startile.Runtime(trace_file=path, home=False).close(),
        report,
    ],
    ids=["trace", "stream", "report"],
)
def test_the_next_write_removes_the_draft_of_a_killed_process(rt, tmp_path, writer, save):
    writer.kill()
    writer.wait()
    assert len(os.listdir(tmp_path)) == 2
    save(rt, tmp_path / "ours")
    assert os.listdir(tmp_path) == ["ours"]


def test_a_live_draft_stays_and_so_do_the_users_hidden_files(tmp_path, writer):
    (tmp_path / ".startile-notes").mkdir()
    (tmp_path / ".startile-notes.lock").touch()
    with replacing(tmp_path / "outer") as draft:
        draft.write_text("outer")
        write(tmp_path / "ours")
    writer.communicate(b"\n")
    names = "ours", "outer", "theirs"
    assert sorted(os.listdir(tmp_path)) == [".startile-notes", ".startile-notes.lock", *names]
    assert tuple((tmp_path / name).read_text() for name in names) == names


def test_a_lock_file_removed_before_it_is_locked_is_made_again(tmp_path, monkeypatch):
    lock = filelock.lock_descriptor

    def after_another_write(descriptor, blocking):
        monkeypatch.undo()
        write(tmp_path / "first")
        return lock(descriptor, blocking=blocking)

    monkeypatch.setattr(filelock, "lock_descriptor", after_another_write)
    with replacing(tmp_path / "slow") as draft:
        draft.write_text("slow")
        write(tmp_path / "second")
    assert sorted(os.listdir(tmp_path)) == ["first", "second", "slow"]


def test_a_file_system_without_locks_is_written_and_keeps_other_drafts(
    tmp_path, writer, monkeypatch
):
    def unsupported(descriptor, blocking):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock, "lock_descriptor", unsupported)
    write(tmp_path / "ours")
    writer.communicate(b"\n")
    assert sorted(os.listdir(tmp_path)) == ["ours", "theirs"]


def test_two_writers_of_a_group_do_not_mix_their_files(tmp_path, monkeypatch):
    paths, rename, rivals = [tmp_path / "a", tmp_path / "b"], os.replace, []

    def write_both(text):
        with replacing_together(paths, outdated=[]) as drafts:
            for draft in drafts:
                draft.write_text(text)

    def rename_and_let_a_rival_try(draft, target):
        rename(draft, target)
        monkeypatch.undo()
        rivals.append(pool.submit(write_both, "second"))
        with pytest.raises(TimeoutError):
            rivals[0].result(timeout=0.3)

    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(os, "replace", rename_and_let_a_rival_try)
        write_both("first")
    assert [path.read_text() for path in sorted(tmp_path.iterdir())] == ["second", "second"]


def test_a_process_killed_while_caching_a_kernel_leaves_nothing_for_good(tmp_path):
    program = """
        import pathlib, resource, signal, sys
        from startile.kernels.cache import cached

        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        cached(pathlib.Path(sys.argv[1]), "kernel", 0, lambda: b"old" * 100)
    """
    assert python(program, tmp_path).returncode < 0
    assert [path.stat().st_size for path in tmp_path.rglob("*.bin")] == [100]
    for code in (b"new", b"never compiled"):
        assert cached(tmp_path, "kernel", 0, code.strip) == b"new"
    assert len(os.listdir(tmp_path)) == 1
