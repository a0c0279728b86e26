"""The cache stays within its limit and its disk, and never deletes what a live process uses."""

import fcntl
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

from pixrelay.stores import StoreError
from pixrelay.stores.cache import Cache, discard
from pixrelay.stores.folder import Folder
from pixrelay_predictor.storage.copies import Copies

SIZE = 100_000
# Another process, which stops in the middle of a download or after it.
OTHER = """
import contextlib, pathlib, sys
from pixrelay.stores.cache import Cache
cache, holder = Cache(pathlib.Path(sys.argv[1]), 1 << 30), contextlib.ExitStack()
cache.hold(entry := cache.entry("copy", "theirs"), holder)
with cache.adding(entry, 100_000) as draft:
    draft.write_bytes(bytes(100_000))
    if sys.argv[2] == "downloading":
        input(".")
input(".")
"""


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache", 35 * SIZE // 10)


@pytest.fixture
def use(tmp_path, cache, caplog):
    """Holds the copy of one file, and says whether it had to be made."""
    caplog.set_level("INFO")
    (models := tmp_path / "models").mkdir()
    for name in "abcde":
        (models / name).write_bytes(name.encode() * SIZE)
    copies = Copies(store := Folder(models), cache)

    def use(name, holder=None):
        caplog.clear()
        with ExitStack() as briefly:
            copy = copies.hold([e for e in store.entries() if e.path == name], holder or briefly)
            assert (copy / name).read_bytes() == name.encode() * SIZE
        return "copying" in caplog.text

    return use


@pytest.fixture
def small_disk(monkeypatch, cache):
    """It has room for two files and a half."""

    def usage(_):
        return SimpleNamespace(free=2.5 * SIZE - sum(f.stat().st_size for f in files(cache)))

    monkeypatch.setattr(shutil, "disk_usage", usage)


def files(cache):
    return [f for f in cache.folder.rglob("*") if f.is_file() and not f.name.startswith(".")]


def kept(cache):
    return "".join(sorted(file.name for file in files(cache) if len(file.name) == 1))


@contextmanager
def other_process(cache, state):
    command = sys.executable, "-c", OTHER, cache.folder, state
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.read(1) == b"."
            yield
        finally:
            process.kill()


def test_the_least_recently_used_goes_first(cache, use):
    for name in "abc":
        use(name)
    for second, name in enumerate("abc"):  # A disk's clock may not tick between two uses.
        os.utime(next(cache.folder.glob(f"*/{name}")).parent, (second, second))
    assert [use("a"), use("d"), kept(cache)] == [False, True, "acd"]


def test_what_is_held_stays_even_beyond_the_limit(cache, use, caplog):
    with ExitStack() as holder:
        for name in "abcd":
            use(name, holder)
        assert "exceed --cache-limit" in caplog.text
        use("a")  # One of two holders lets go.
        use("e")
        assert kept(cache) == "abcde"
    assert [use("a"), len(kept(cache))] == [False, 5]
    shutil.rmtree(next(cache.folder.glob("*/e")).parent)
    assert [use("e"), len(kept(cache))] == [True, 3]


@pytest.mark.parametrize("state", ["downloading", "serving"])
def test_another_processs_files_stay_until_it_is_killed(cache, use, small_disk, state):
    with ExitStack() as holder:
        with other_process(cache, state):
            (theirs,) = files(cache)
            use("a", holder)
            with pytest.raises(StoreError, match=r"its disk is full.*see --cache-dir"):
                use("b")
            assert theirs.exists()
        assert use("b")
    assert (kept(cache), theirs.exists(), [*cache.folder.glob("*.partial")]) == ("ab", False, [])


def test_a_copy_that_cannot_fit_costs_no_download_and_no_other_entry(
    tmp_path, cache, use, small_disk, caplog
):
    use("a")
    (tmp_path / "models/b").write_bytes(bytes(3 * SIZE))
    with pytest.raises(StoreError, match="its disk is full"):
        use("b")
    assert (kept(cache), "copying" in caplog.text) == ("a", False)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/locks")
def test_the_lock_is_one_that_nfs_passes_on(cache, use):
    with ExitStack() as holder, open("/proc/locks") as locks:  # noqa: PTH123
        use("a", holder)
        (file,) = filter(os.path.isfile, cache.folder.iterdir())
        assert any("POSIX" in line and f":{file.stat().st_ino} " in line for line in locks)


def test_a_damaged_copy_or_a_deleted_cache_is_made_again(cache, use):
    with ExitStack() as holder:
        use("a", holder)
        files(cache)[0].write_bytes(b"cut")
        assert [use("a"), use("a")] == [True, False]
        shutil.rmtree(cache.folder)
        assert [use("a"), use("a")] == [True, False]


def test_a_discarded_entry_keeps_its_files_for_those_who_use_them(cache, use):
    with ExitStack() as holder:
        use("a", holder)
        discard(files(cache)[0].parent)
        for name in "bcde":
            use(name)
        assert "a" in kept(cache)


def test_what_the_last_release_left_goes_first_unless_its_process_holds_it(cache, use):
    store = cache.folder / "downloads" / ("0" * 32)
    conversion, idle, held = cache.folder / ("1" * 32), store / ("2" * 32), store / ("3" * 32)
    for folder in (conversion, idle, held, unfinished := store / "tmpab_d1234.partial"):
        folder.mkdir(parents=True)
        for name, size in {"pixrelay.json": 0, "model.xml": 0, "model.bin": SIZE}.items():
            (folder / name).write_bytes(bytes(size))
        os.utime(folder, (0, 0))
    with ExitStack() as old_process:
        old_process.callback(os.close, descriptor := os.open(held, os.O_RDONLY))
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        use("a")
        use("b")
    left = [folder for folder in (conversion, idle, held, unfinished) if folder.exists()]
    assert (left, kept(cache)) == ([held], "ab")


def test_the_users_own_files_are_never_deleted(cache, use):
    names = f"{'0' * 32}/model.bin", "copy-1", "notes.partial", f"downloads/{'0' * 32}/a.pt"
    theirs = [cache.folder / name for name in names]
    for file in theirs:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(4 * SIZE))
    for name in "abcde":
        use(name)
    assert (all(file.exists() for file in theirs), len(kept(cache))) == (True, 3)
