"""Nothing is lost by a save that fails, and nothing is garbled by a load that does not."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import google_crc32c
import numpy as np
import pytest

from fnopt import checkpoint
from fnopt.checkpoint import _commit, _manifest
from fnopt.checkpoint._read import Read, read
from fnopt.checkpoint._source import open_source
from tests import processes
from tests.checkpoint.faults import flip_bits, generation, kill_overwrites
from tests.checkpoint.helpers import assert_same, data_files, flip


@pytest.fixture
def saved(path):
    checkpoint.save(path, generation(1))
    return path


def assert_only(path, number):
    assert list(path.parent.iterdir()) == [path]
    assert_same(checkpoint.load(path), generation(number))


def test_kills_lose_nothing_and_the_next_save_clears_up(path):
    assert kill_overwrites(path, 8).total() == 8
    checkpoint.save(path, generation(0), overwrite=True)
    assert_only(path, 0)


def test_flipped_bits_give_no_wrong_value(path):
    assert flip_bits(path, 70)["refused"] >= 40


def test_overwriting_takes_consent(saved):
    with pytest.raises(FileExistsError, match="overwrite=True"):
        checkpoint.save(saved, generation(2))
    assert_only(saved, 1)
    checkpoint.save(saved, generation(2), overwrite=True)
    assert_only(saved, 2)


@pytest.mark.parametrize("target", ["", "notes.txt"])
def test_what_is_no_checkpoint_is_never_replaced(saved, target):
    (saved.parent / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="is no checkpoint"):
        checkpoint.save(saved.parent / target, 1, overwrite=True)
    assert (saved.parent / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["fnopt.json", "_METADATA"])
def test_a_file_name_alone_makes_no_checkpoint(tmp_path, name):
    (tmp_path / name).write_text('{"version":1,"lr":0.1}')
    with pytest.raises(FileExistsError, match="is no checkpoint"):
        checkpoint.save(tmp_path, 1, overwrite=True)


def test_a_rival_save_is_not_replaced_without_consent(saved, monkeypatch):
    monkeypatch.setattr(_commit, "_check_target", lambda target, overwrite: None)
    with pytest.raises(OSError, match="Cannot save"):
        checkpoint.save(saved, 2)
    assert_only(saved, 1)


def test_an_empty_folder_is_filled(path):
    path.mkdir()
    (path / ".DS_Store").touch()
    checkpoint.save(path, generation(1))
    assert_only(path, 1)


@pytest.mark.parametrize("renames", [0, 1, 2, 3])
def test_overwriting_where_folders_cannot_be_swapped(saved, monkeypatch, renames):
    rename, allowed = Path.rename, iter(range(renames))

    def failing_rename(self, target):
        if next(allowed, None) is None:
            raise OSError(errno.EIO, "Gone")
        return rename(self, target)

    monkeypatch.setattr(_commit, "_exchange", lambda a, b: False)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", failing_rename)
        error = checkpoint.save_async(saved, generation(2), overwrite=True).exception()
    assert (error is None) == (renames == 3)
    assert_same(checkpoint.load(saved), generation(1 if renames < 2 else 2))
    checkpoint.save(saved, generation(3), overwrite=True)
    assert_only(saved, 3)


def test_an_empty_folder_does_not_hide_the_checkpoint_set_aside(saved):
    saved.rename(_commit._aside(saved))
    saved.mkdir()
    assert_same(checkpoint.load(saved), generation(1))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        checkpoint.save(saved, 2)
    assert_only(saved, 1)


def test_all_is_synced_before_the_rename_and_the_parent_after(path, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda f: synced.append((os.fstat(f).st_ino, path.exists())) or fsync(f)
    )
    checkpoint.save(path, generation(1))
    assert {(item.stat().st_ino, False) for item in (path, *path.rglob("*"))} <= set(synced)
    assert synced[-1] == (path.parent.stat().st_ino, True)


def test_data_that_process_0_cannot_see_is_not_published(saved, monkeypatch):
    monkeypatch.setattr(Path, "glob", lambda self, pattern: [])
    with pytest.raises(OSError, match="Only 0 of 1 processes' data is visible"):
        checkpoint.save(saved, generation(2), overwrite=True)
    assert_only(saved, 1)


def save_without_room(path):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    trees = generation(2), {"text": b"x" * 200_000}  # In the data, and in the manifest.
    return [checkpoint.save_async(path, tree, overwrite=True).exception() for tree in trees]


def test_a_disk_without_room(saved):
    [errors] = processes.run(save_without_room, 1, saved)
    assert [(e.errno, e.strerror) for e in errors] == [
        (errno.EFBIG, f"Cannot save {saved}: {os.strerror(errno.EFBIG)}")
    ] * 2
    assert_only(saved, 1)


def test_ctrl_c_during_a_save(saved):
    class Interrupting:
        shape, dtype = (1,), np.dtype("float32")

        def __array__(self, dtype=None, copy=None):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        checkpoint.save(saved, [np.ones(10**7), Interrupting()], overwrite=True)
    assert_only(saved, 1)


def test_saves_as_python_exits(tmp_path):
    script = """
import atexit, sys
from fnopt import checkpoint
atexit.register(checkpoint.save, sys.argv[1] + "/hook", 3)
for number in (1, 2):
    checkpoint.save_async(sys.argv[1] + "/pending", number, overwrite=True)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=120)
    assert [checkpoint.load(tmp_path / name) for name in ("pending", "hook")] == [2, 3]


def test_a_reader_never_mixes_two_checkpoints(saved):
    source = open_source(saved)
    checkpoint.save(saved, generation(2), overwrite=True)
    array = source.entries["arrays.3"]
    with pytest.raises((ValueError, OSError), match="'arrays.3' cannot be read"):
        next(read(source, [Read("arrays.3", tuple(array.chunks), array.dtype)]))


def test_the_index_of_another_checkpoint_is_refused(saved, tmp_path):
    checkpoint.save(tmp_path / "newer", generation(2))
    not_yet_copied = shutil.ignore_patterns("fnopt.json", "_*")
    shutil.copytree(tmp_path / "newer", saved, ignore=not_yet_copied, dirs_exist_ok=True)
    for function in (checkpoint.load, checkpoint.verify):
        with pytest.raises(ValueError, match="manifest.ocdbt is damaged"):
            function(saved)


def test_verify_reads_the_index_that_only_orbax_needs(path):
    checkpoint.save(path, {"step": 1})
    flip(next(path.glob("d/*")), 200)
    with pytest.raises(ValueError, match="The index cannot be read"):
        checkpoint.verify(path)


def test_damage_names_the_entry_and_spares_the_others(saved):
    flip(data_files(saved)[0], 8 * 100_000)
    for function in (checkpoint.load, checkpoint.verify):
        with pytest.raises(ValueError, match=r"checkpoint.*: 'arrays.3' .* its checksum\.$"):
            function(saved)
    assert_same(checkpoint.load(saved, keys="tied"), {"tied": generation(1)["tied"]})


@pytest.mark.parametrize("harm", [Path.unlink, lambda f: os.truncate(f, f.stat().st_size // 2)])
@pytest.mark.parametrize("file", ["fnopt.json", "manifest.ocdbt", "d/*", "ocdbt.process_0/d/*"])
def test_missing_and_truncated_files(saved, harm, file):
    harm(next(saved.glob(file)))
    for function in (checkpoint.load, checkpoint.verify):
        with pytest.raises((ValueError, OSError), match="checkpoint") as error:
            function(saved)
        assert max(map(len, str(error.value).replace(str(saved), "").splitlines())) < 160


def test_paths_that_are_no_checkpoint(saved):
    with pytest.raises(FileNotFoundError, match="Cannot load .*absent"):
        checkpoint.load(saved / "absent")
    with pytest.raises(NotADirectoryError, match="is a file"):
        checkpoint.load(saved / "fnopt.json")
    with pytest.raises(ValueError, match="It is no checkpoint"):
        checkpoint.load(saved / "d")
    with pytest.raises(ValueError, match="Name one of its folders: 'checkpoint'"):
        checkpoint.load(saved.parent)
    for url in (saved.as_uri(), Path(saved.as_uri())):
        with pytest.raises(ValueError, match="is a URL"):
            checkpoint.save(url, 1)


def test_a_newer_format_is_refused_by_name(saved):
    (saved / "fnopt.json").write_text('{"version":2,"anything":[]}')
    with pytest.raises(ValueError, match="format version 2, and this fnopt reads version 1"):
        checkpoint.load(saved)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"chunks":[[[0],[700]]]', b'"chunks":[[[0],[600]]]', "'arrays.1' has a gap"),
        (b'"float32"', b'"object"', "malformed"),
        (b'"cell":[3]', b'"cell":[0]', "malformed"),
        (b'"entries":', b'"entries":' + b"[" * 10**6, "nested too deeply"),
        (b'["dict","number"]', b'["dict",0],' * 100 + b'["dict",0]', "100 levels"),
    ],
    ids=["gap", "dtype", "cell", "json depth", "path depth"],
)
def test_a_wrong_manifest_with_a_right_checksum(saved, old, new, cause):
    content = (saved / "fnopt.json").read_bytes().partition(b'"content":')[2][:-2].replace(old, new)
    text = b'{"version":1,"crc32c":%d,"content":%b}\n' % (google_crc32c.value(content), content)
    (saved / "fnopt.json").write_bytes(text)
    with pytest.raises(ValueError, match=cause):
        checkpoint.metadata(saved)


def test_a_manifest_past_the_limit_is_neither_read_nor_written(saved, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_manifest, "MAX_BYTES", 10_000)
        with pytest.raises(ValueError, match="past the limit of 10,000"):
            checkpoint.save(saved, b"x" * 10_000, overwrite=True)
        with pytest.raises(ValueError, match="past the limit"):
            checkpoint.save_async(saved, b"x" * 10_001, overwrite=True)  # At the call itself.
    assert_only(saved, 1)
    os.truncate(saved / "fnopt.json", 2**40)
    with pytest.raises(ValueError, match="past the limit of 268,435,456"):
        checkpoint.load(saved)
