"""Images are decoded once, and the cache never serves stale or half-written pixels."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import dlcore as dl
from dlcore.data import decoded, fit_image, load
from tests.data.helpers import GREEN, noise, picture, pixels, write

SIZE = (6, 5)


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("DLCORE_CACHE", str(tmp_path / "cache"))
    for number in range(40):
        path = write(tmp_path / "data" / "ab"[number % 2] / f"{number}.bmp", b"")
        Image.fromarray(noise(10, 12, 3, seed=number)).save(path)
    return tmp_path / "data"


@pytest.fixture
def decodes(monkeypatch):
    """The paths that have been decoded."""
    seen, fit_bytes = [], decoded.fit_bytes
    monkeypatch.setattr(
        decoded, "fit_bytes", lambda path, *rest: seen.append(path) or fit_bytes(path, *rest)
    )
    return seen


def assert_current(split, size=SIZE, channels=3):
    cached = pixels(split, size, channels)
    np.testing.assert_array_equal(cached, [fit_image(name, size, channels) for name in split.names])


def cache_file(root, suffix):
    (path,) = root.parent.glob(f"cache/images/*/*{suffix}")
    return path


def test_each_file_is_decoded_once_across_splits_subsets_and_runs(root, decodes):
    data = load(root)
    for split in (data.val, data.train.subset([5, 2, 5]), data.train, load(root).whole):
        assert_current(split)
    assert_current(load(root, classes=1, per_class=3).train)
    assert len(decodes) == len(set(decodes)) == 40


def test_a_subset_decodes_only_its_own_files(root, decodes):
    assert_current(load(root, classes=1, per_class=3).train)
    assert len(decodes) == 3


def test_sizes_and_channels_are_kept_apart(root):
    for size, channels in (((6, 5), 3), ((5, 6), 3), ((6, 5), 1)):
        assert_current(load(root).train, size, channels)


def test_changed_added_and_removed_files_are_noticed(root, decodes):
    first = load(root).whole
    held, before = first.pixels(SIZE, 3), pixels(first, SIZE)
    changed = root / "a" / "0.bmp"
    old = changed.stat()
    os.utime(picture(changed, GREEN), ns=(old.st_atime_ns, old.st_mtime_ns))
    assert changed.stat().st_size == old.st_size
    assert load(root).whole.fingerprint() != first.fingerprint()
    picture(root / "b" / "new.png")
    (root / "b" / "1.bmp").unlink()
    os.utime(root / "a" / "2.bmp")  # touched, but the same
    decodes.clear()
    assert_current(load(root).whole)
    assert sorted(decodes) == [str(changed), str(root / "b" / "new.png")]
    np.testing.assert_array_equal(held[:], before)  # a run in progress is undisturbed


def test_a_file_that_changes_after_loading_is_noticed(root):
    split = load(root).whole
    assert_current(split)
    picture(root / "a" / "0.bmp", GREEN)
    (root / "b" / "1.bmp").unlink()
    assert_current(split)
    assert len(split) == 39 and "1.bmp" in split.notes[0]


def test_a_cache_that_is_mostly_stale_starts_again(root):
    held = load(root).whole.pixels(SIZE, 3)
    before = held[:]
    for path in sorted(root.glob("*/*"))[4:]:
        path.unlink()
    assert_current(load(root).whole)
    assert cache_file(root, ".pixels").stat().st_size == 4 * 6 * 5 * 3
    np.testing.assert_array_equal(held[:], before)


@pytest.mark.parametrize("suffix", [".pixels", ".keys", ".screened"])
@pytest.mark.parametrize("length", [None, 0, 101])
def test_a_cut_off_or_missing_cache_file_is_made_good(root, suffix, length):
    assert_current(load(root).whole)
    path = cache_file(root, suffix)
    path.unlink() if length is None else os.truncate(path, length)
    for _ in range(2):
        assert_current(load(root).whole)


def test_an_interrupted_fill_carries_on(root, decodes, monkeypatch):
    split, fit_bytes = load(root).whole, decoded.fit_bytes

    def interrupt(path, *rest):
        if path == split.names[32]:
            raise KeyboardInterrupt
        return fit_bytes(path, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(decoded, "fit_bytes", interrupt)
        split.pixels(SIZE, 3)
    decodes.clear()
    assert_current(split)
    assert len(decodes) == 8


def test_runs_at_the_same_time_fill_it_once(root, decodes):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: assert_current(load(root).whole), range(3)))
    assert len(decodes) == 40


@pytest.mark.parametrize("threads", [1, 4])
def test_threads_and_commits_do_not_change_the_pixels(root, threads, monkeypatch):
    monkeypatch.setattr(decoded, "COMMIT_BYTES", 500)
    monkeypatch.setattr(decoded, "RESIDENT_BYTES", 0)
    dl.set_threads(threads)
    assert_current(load(root).whole)


def test_a_cache_that_cannot_be_written_only_costs_time(root, monkeypatch):
    monkeypatch.setenv("DLCORE_CACHE", str(write(root.parent / "a file", b"") / "cache"))
    assert_current(load(root).whole)


def test_a_full_disk_is_reported_before_decoding(root, decodes, monkeypatch):
    usage = shutil.disk_usage(root)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(dl.InputError, match=r"decoding 40 images needs .* DLCORE_CACHE"):
        load(root).whole.pixels(SIZE, 3)
    assert decodes == []


def test_running_out_of_memory_is_not_blamed_on_the_image(root, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    split = load(root).whole
    monkeypatch.setattr(Image.Image, "load", exhausted)
    with pytest.raises(MemoryError):
        split.pixels(SIZE, 3)
