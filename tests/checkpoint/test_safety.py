"""Nothing is lost by a save that fails, and nothing is garbled by a load that does not."""

import errno
import fcntl
import gc
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import google_crc32c
import numpy as np
import pytest

from fnopt import checkpoint
from fnopt._common.errors import DamageError
from fnopt._storage import _disk, locate
from fnopt.checkpoint import format
from fnopt.checkpoint._save import Save
from fnopt.checkpoint.format import _manifest, _store
from fnopt.checkpoint.format._folder import CHECKPOINT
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
    assert kill_overwrites(path, 4).total() == 4
    checkpoint.save(path, generation(0), overwrite=True)
    assert_only(path, 0)


def test_flipped_bits_give_no_wrong_value(path):
    assert flip_bits(path, 35)["refused"] >= 20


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
    monkeypatch.setattr(_disk, "_is_taken", lambda target, kind: False)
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
        if "probe" not in self.name and next(allowed, None) is None:
            raise OSError(errno.EIO, "Gone")
        return rename(self, target)

    monkeypatch.setattr(_disk, "_exchange", lambda a, b: False)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", failing_rename)
        error = checkpoint.save_async(saved, generation(2), overwrite=True).exception()
    assert (error is None) == (renames >= 2)
    assert_same(checkpoint.load(saved), generation(1 if renames < 2 else 2))
    checkpoint.save(saved, generation(3), overwrite=True)
    assert_only(saved, 3)


def test_an_empty_folder_does_not_hide_the_checkpoint_set_aside(saved):
    saved.rename(f"{saved}.orbax-checkpoint-tmp-previous")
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
    def merge(folder, roots, merge=format.merge):
        shutil.rmtree(folder.path / "ocdbt.process_0")
        return merge(folder, roots)

    monkeypatch.setattr(format, "merge", merge)
    with pytest.raises(OSError, match="process 0 is not visible"):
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


def test_saves_need_no_orbax_and_work_as_python_exits(tmp_path):
    script = """
import atexit, sys
from fnopt import checkpoint
atexit.register(checkpoint.save, sys.argv[1] + "/hook", 3)
atexit.register(checkpoint.save_async, sys.argv[1] + "/late", 4)
manager = checkpoint.Manager(sys.argv[1] + "/run", keep=1)
for step in (6, 5):
    atexit.register(manager.save, step, step)
for number in (1, 2):
    checkpoint.save_async(sys.argv[1] + "/pending", number, overwrite=True)
assert "orbax.checkpoint" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=120)
    names = "pending", "hook", "late", "run/6"
    assert [checkpoint.load(tmp_path / name) for name in names] == [2, 3, 4, 6]
    assert not (tmp_path / "run/5").exists()


def test_a_failed_last_sync_says_that_the_new_one_is_in_place(saved, monkeypatch):
    def fsync(descriptor, fsync=os.fsync):
        if os.path.samestat(os.fstat(descriptor), saved.parent.stat()):
            raise OSError(errno.EIO, "Gone")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=r"^\[Errno 5\] The new checkpoint is in place at"):
        checkpoint.save(saved, generation(2), overwrite=True)
    assert_only(saved, 2)


def test_a_mount_that_cannot_rename_folders_is_refused_before_any_write(path, monkeypatch):
    def rename(self, target):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    monkeypatch.setattr(Path, "rename", rename)
    monkeypatch.delattr(_store, "write")
    with pytest.raises(OSError, match="cannot rename folders.*gs://"):
        checkpoint.save(path, generation(1))
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("without_locks", [(), ("first",), ("second",), ("first", "second")])
def test_a_live_save_is_never_cleared_away(path, monkeypatch, without_locks):
    def flock(file, operation, flock=fcntl.flock):
        assert Path(file.name).is_file()  # Other hosts do not see the lock of a folder.
        if writer in without_locks:
            raise OSError(errno.ENOSYS, "No locks")
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    writer = "first"
    with locate(path).stage(CHECKPOINT, overwrite=True) as draft:
        writer = "second"
        checkpoint.save(path, generation(2))
        assert draft.path.is_dir()
    assert_only(path, 2)


def test_a_save_that_was_cleared_away_publishes_nothing(saved, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda file, operation: None)  # As between two hosts.
    with locate(saved).stage(CHECKPOINT, overwrite=True) as draft:
        checkpoint.save(saved, generation(2), overwrite=True)
        draft.path.mkdir(parents=True)  # As TensorStore would, to go on writing.
        with pytest.raises(OSError, match="took this one for dead"):
            draft.publish()
    assert_only(saved, 2)


def test_a_failed_future_holds_no_array(saved):
    class Lazy:
        shape, dtype = (4,), np.dtype("float32")

        def __array__(self, dtype=None, copy=None):
            return np.ones(self.shape, self.dtype)

    def copies():
        gc.collect()
        holders = [vars(x) for x in gc.get_objects() if type(x) is Save]
        return [fields for fields in holders if fields["_snapshot"] or fields["_plan"].arrays]

    tree = [Lazy(), np.ones(5)]
    references = [weakref.ref(leaf) for leaf in tree]
    future = checkpoint.save_async(saved, tree)
    del tree
    assert isinstance(future.exception(), FileExistsError)
    assert not copies()
    assert [reference() for reference in references] == [None, None]


def test_a_background_save_takes_its_copy_only_once_the_last_has_ended(tmp_path, gate):
    first, done = checkpoint.save_async(tmp_path / "a", "a"), threading.Event()
    first.add_done_callback(lambda _: (checkpoint.save(tmp_path / "c", "c"), done.set()))
    threading.Timer(0.1, gate.set).start()
    second = checkpoint.save_async(tmp_path / "b", "b")
    assert first.done()
    assert done.wait(60)
    second.result()
    assert [checkpoint.load(tmp_path / name) for name in "abc"] == list("abc")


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
        with pytest.raises(DamageError, match="checkpoint") as error:
            function(saved)
        assert max(map(len, str(error.value).replace(str(saved), "").splitlines())) < 160


@pytest.mark.parametrize("kept", ["", "manifest.ocdbt"])
def test_a_step_that_has_lost_all_its_small_files_is_damaged(path, kept):
    manager = checkpoint.Manager(path)
    manager.save(1, generation(1))
    for file in filter(Path.is_file, [*path.glob("1/*"), *path.glob("1/*/*")]):
        if file.name != kept and file.parent.name != "d":
            file.unlink()
    with pytest.raises(DamageError, match="has array data, but state/_METADATA is missing"):
        checkpoint.load(path / "1")
    with pytest.raises(DamageError, match="all are damaged"):
        manager.resume(generation(0))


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
    (saved / "fnopt.json").write_text('{"version":3,"anything":[]}')
    with pytest.raises(ValueError, match="format version 3, and this fnopt reads up to version 2"):
        checkpoint.load(saved)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"shard":[700]', b'"shard":[0]', "'arrays.1' has the shape"),
        (b'"shard":[700]', b'"chunks":[[[0],[600]]]', "'arrays.1' has a gap"),
        (b'"float32"', b'"object"', "malformed"),
        (b'"cell":[3]', b'"cell":[0]', "malformed"),
        (b'"entries":', b'"entries":' + b"[" * 10**6, "nested too deeply"),
        (b'["dict","number"]', b'["dict",0],' * 100 + b'["dict",0]', "100 levels"),
    ],
    ids=["shard", "gap", "dtype", "cell", "json depth", "path depth"],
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
        patch.delattr(_store, "write")  # It is refused before any data is written.
        for tree, file in [(b"x" * 10_000, "fnopt.json"), ([0] * 100, "_METADATA")]:
            with pytest.raises(ValueError, match=f"{file} would take .* past the limit of 10,000"):
                checkpoint.save(saved, tree, overwrite=True)
    assert_only(saved, 1)
    monkeypatch.setattr(_manifest, "MAX_BYTES", 10_000)
    os.truncate(saved / "fnopt.json", 2**40)
    with pytest.raises(DamageError, match="grown past the limit"):
        checkpoint.load(saved)


@pytest.mark.parametrize(("then", "code"), [("", 1), (".exception()", 0)])
def test_a_background_failure_that_nobody_sees_fails_the_process(saved, then, code):
    script = "import atexit; atexit.register(print, 'hook'); from fnopt import checkpoint; "
    script += f"checkpoint.save_async({str(saved)!r}, 1){then}"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (code, "hook\n")
    assert "overwrite=True" in ended.stderr


@pytest.mark.parametrize("can_link", [True, False])
def test_overwriting_keeps_links_and_folders_that_the_user_added(saved, monkeypatch, can_link):
    def link(*args, **options):
        raise OSError(errno.EPERM, "No links")

    (saved / "d" / "notes.txt").write_text("mine")
    (saved / "data").symlink_to("/nowhere")
    if not can_link:
        monkeypatch.setattr(os, "link", link)
    checkpoint.save(saved, generation(2), overwrite=True)
    assert_only(saved, 2)
    assert ((saved / "d/notes.txt").read_text(), str((saved / "data").readlink())) == (
        "mine",
        "/nowhere",
    )


def growth_over_background_saves(path):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    tree = [np.full(2**20, i, np.float32) for i in range(32)]
    checkpoint.save_async(path, 0).result()
    before = resident()
    for _ in range(4):
        checkpoint.save_async(path, tree, overwrite=True).result()
    return (resident() - before) / sum(array.nbytes for array in tree)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_background_saves_give_their_memory_back(path):
    assert processes.run(growth_over_background_saves, 1, path)[0] < 0.25
