"""What holds on every storage: a disk, S3 and GCS."""

from pathlib import Path

import jax
import numpy as np
import pytest

from fnopt import checkpoint
from fnopt._common.errors import DamageError
from fnopt._storage import locate
from fnopt.checkpoint.format import CHECKPOINT, FnoptSource, condition, identity
from fnopt.cli import main
from tests.checkpoint.helpers import assert_same, sharding
from tests.checkpoint.test_format import contents
from tests.storage.bucket_faults import number_in, read, save, tree

# Moto is slow, so the longest tests leave it to the slow suite.
long = pytest.mark.parametrize(
    "storage", ["disk", pytest.param("s3", marks=pytest.mark.slow), "gs"]
)


class Disk:
    """Files behind the methods by which the tests reach into a bucket."""

    def objects(self, path):
        files = sorted(file for file in Path(path).rglob("*") if file.is_file())
        return {file.relative_to(path).as_posix(): file.read_bytes() for file in files}

    def put(self, path, objects):
        for key, content in objects.items():
            file = Path(path, key)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.unlink() if content is None else file.write_bytes(content)


@pytest.fixture(params=["disk", "s3", "gs"])
def storage(request):
    return request.param


@pytest.fixture
def raw(storage, request):
    return Disk() if storage == "disk" else request.getfixturevalue("cloud")


@pytest.fixture
def root(storage, raw, tmp_path):
    return str(tmp_path) if storage == "disk" else raw.new_bucket(storage)


@pytest.fixture
def saved(root):
    save(f"{root}/run", 1)
    return f"{root}/run"


def test_every_kind_of_leaf_and_a_new_sharding(root):
    path = f"{root}/a b+c%41?#é/lr=0.1"
    checkpoint.save_async(path, contents()).result()
    checkpoint.verify(f"{path}/")
    assert_same(checkpoint.load(path), contents())
    assert checkpoint.metadata(path)["params.head"].same_as == "params.embed"
    wanted = jax.ShapeDtypeStruct((32, 20), "float32", sharding=sharding((4,), None, "x"))
    head = checkpoint.load(path, {"params": {"head": wanted}})["params"]["head"]
    assert head.sharding == wanted.sharding
    assert_same(head, contents()["params"]["head"])


def test_overwriting_takes_consent_and_removes_only_what_the_old_save_wrote(saved, raw):
    before = identity(locate(saved))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        checkpoint.save(saved, tree(2))
    assert (read(saved), identity(locate(saved))) == (1, before)
    raw.put(saved, {"config.json": b"mine"})
    save(f"{saved}/state", 3)
    checkpoint.save(saved, "no arrays", overwrite=True)
    checkpoint.verify(saved)
    assert checkpoint.load(saved) == "no arrays"
    assert identity(locate(saved)) != before
    files = "_CHECKPOINT_METADATA _METADATA _strings.json commit_success.txt config.json fnopt.json"
    assert [key for key in raw.objects(saved) if not key.startswith("state/")] == files.split()
    assert read(f"{saved}/state") == 3


@pytest.mark.parametrize("name", ["notes.txt", "fnopt.json", "1/fnopt.json"])
def test_what_is_no_checkpoint_is_never_replaced(root, raw, name):
    raw.put(f"{root}/run", {name: b"mine"})
    with pytest.raises(FileExistsError, match="is no checkpoint"):
        save(f"{root}/run", 1)
    assert raw.objects(root) == {f"run/{name}": b"mine"}
    assert condition(locate(f"{root}/run")) == "other"


def test_nor_is_what_appears_during_a_save(root, raw):
    class Intruding:
        shape, dtype = (1,), np.dtype("float32")

        def __array__(self, dtype=None, copy=None):
            raw.put(f"{root}/run", {"notes.txt": b"mine"})
            return np.ones(1, self.dtype)

    with pytest.raises(FileExistsError, match="is no checkpoint"):
        checkpoint.save(f"{root}/run", Intruding(), overwrite=True)
    assert raw.objects(f"{root}/run")["notes.txt"] == b"mine"


def test_a_failed_overwrite_changes_nothing(saved, root, raw):
    class Failing:
        shape, dtype = (1,), np.dtype("float32")

        def __array__(self, dtype=None, copy=None):
            raise KeyboardInterrupt

    before = raw.objects(root)
    with pytest.raises(KeyboardInterrupt):
        checkpoint.save(saved, [np.ones(1000), Failing()], overwrite=True)
    assert raw.objects(root) == before


def test_no_reader_sees_a_draft(root):
    location = locate(f"{root}/run")
    with location.stage(CHECKPOINT, overwrite=False) as draft:
        assert not draft.published
        assert condition(location) != "finished"
        assert identity(location) is None
        with pytest.raises(FileNotFoundError, match="Cannot load"):
            checkpoint.load(str(location))
    checkpoint.save(str(location), tree(1))
    assert read(str(location)) == 1


def test_read_list_and_delete_keep_to_their_folder(root, raw):
    neighbours = {"run2/x": b"1", "run.txt": b"22", "run-1/x": b"", "run0": b"", "ru": b""}
    raw.put(f"{root}/all", neighbours)
    folder = locate(f"{root}/all")
    for number in (1, 2):
        save(str(folder / "run"), number)
    assert folder.children() == ["ru", "run", "run-1", "run.txt", "run0", "run2"]
    assert (folder / "run.txt").read(2) == b"22"
    assert (folder / "run.txt").read(1) == b"2"
    for _ in range(2):
        (folder / "run").delete()
    assert ((folder / "run").children(), (folder / "run").read(9)) == ([], None)
    assert raw.objects(f"{root}/all") == neighbours
    with pytest.raises(FileNotFoundError, match="no such folder"):
        checkpoint.load(str(folder / "run"))


HARMS = {
    "lost": lambda content: None,
    "cut": lambda content: content[: len(content) // 2],
    "flipped": lambda content: content[:99] + bytes([content[99] ^ 1]) + content[100:],
}


@long
def test_damage_is_found_and_can_be_saved_over(saved, raw):
    objects = raw.objects(saved)
    for start in ("d/", "ocdbt.process_0/d/", "_METADATA", "fnopt.json"):
        [key] = (key for key in objects if key.startswith(start))
        for harm in HARMS.values():
            raw.put(saved, {key: harm(objects[key])})
            assert condition(locate(saved)) == "finished"
            with pytest.raises(DamageError):
                checkpoint.verify(saved) if start == "_METADATA" else checkpoint.load(saved)
        raw.put(saved, {key: objects[key]})
    raw.put(saved, {"fnopt.json": None})
    save(saved, 2)
    assert (read(saved), len(raw.objects(saved))) == (2, len(objects))


@pytest.mark.parametrize("verb", ["replaced", "deleted"])
def test_a_reader_is_told_what_a_writer_did_meanwhile(saved, monkeypatch, verb):
    def request(self, name, box, request=FnoptSource.request):
        monkeypatch.undo()
        save(saved, 2) if verb == "replaced" else locate(saved).delete()
        return request(self, name, box)

    monkeypatch.setattr(FnoptSource, "request", request)
    with pytest.raises(OSError, match=f"was {verb} while it was read"):
        (checkpoint.load if verb == "replaced" else checkpoint.verify)(saved)


def test_the_commands(saved, tmp_path, capsys):
    other = str(tmp_path / "other.pt")
    assert main(["convert", saved, other]) == main(["convert", other, f"{saved}2"]) == 0
    assert main(["diff", saved, f"{saved}2"]) == main(["verify", saved]) == 0
    assert main(["inspect", saved]) == 0
    assert "int64[2000]" in capsys.readouterr().out
    assert main(["convert", other, saved]) == 2
    assert "--overwrite replaces it" in capsys.readouterr().err


@long
def test_a_run_from_its_start_to_a_rewind(root):
    options = {"keep": 1, "keep_every": 4, "keep_best": 1, "metric": "loss"}
    with checkpoint.Manager(f"{root}/run", **options) as manager:
        assert manager.resume("new") == (None, "new")
        for step, loss in {1: 0.5, 2: 0.1, 4: 0.4, 5: 0.3}.items():
            manager.save_async(step, tree(step), metrics={"loss": loss})
    manager = checkpoint.Manager(f"{root}/run")
    assert locate(f"{root}/run").children() == ["2", "4", "5"]
    assert (manager.steps(), manager.latest_step(), manager.best_step()) == ([2, 4, 5], 5, 2)
    assert_same(manager.resume(tree(0))[1], tree(5))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        manager.save(5, tree(6))
    manager.save(5, tree(6), overwrite=True)
    assert (manager.metrics(5), number_in(manager.load(step=5))) == ({"loss": 0.3}, 6)
    with pytest.warns(UserWarning, match="rewind"):
        manager.save(3, tree(3))
    with pytest.raises(ValueError, match="Step 5 .* was left behind"):
        manager.resume(tree(0))
    manager.rewind(3)
    assert manager.resume(tree(0))[0] == 3
    assert locate(f"{root}/run").children() == ["2", "3"]


@long
def test_a_run_with_damaged_unfinished_and_foreign_steps(root, raw):
    run = f"{root}/run"
    manager = checkpoint.Manager(run, keep=3)
    for step in (1, 2, 3):
        manager.save(step, tree(step))
    raw.put(run, {key: b"?" for key in raw.objects(run) if key.startswith("2/state/ocdbt")})
    raw.put(run, {"3/fnopt.json": None, "6/notes.txt": b"mine"})
    for step in (4, 5):  # As Orbax leaves a step that it began to write in place.
        raw.put(run, {f"{step}/_CHECKPOINT_METADATA": b'{"commit_timestamp_nsecs": null}'})
    with pytest.warns(UserWarning, match="Step [23] is damaged"):
        assert manager.resume(tree(0))[0] == 1
    with pytest.raises(FileExistsError, match="is no checkpoint"):
        manager.save(6, tree(6), overwrite=True)
    for step in (2, 3, 5):
        manager.save(step, tree(step))
    assert manager.steps() == [2, 3, 5]
    assert locate(run).children() == ["2", "3", "5", "6"]
