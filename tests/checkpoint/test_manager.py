import errno
import shutil

import jax.numpy as jnp
import pytest

from fnopt import checkpoint
from fnopt._storage import locate
from fnopt.checkpoint.format._folder import CHECKPOINT


def names(folder):
    return sorted(item.name for item in folder.iterdir())


@pytest.mark.parametrize(("keep", "kept"), [(2, ["10", "9"]), (None, ["0", "10", "9"])])
def test_keeps_the_highest_steps(path, keep, kept):
    manager = checkpoint.Manager(path, keep=keep)
    for step in (0, 9, jnp.array(10)):
        manager.save(step, {"step": int(step), "other": 1})
    assert names(path) == kept
    assert checkpoint.Manager(path).latest_step() == 10
    assert manager.load(keys="step") == {"step": 10}


def test_without_steps(path):
    manager = checkpoint.Manager(path)
    assert manager.latest_step() is None
    with pytest.raises(FileNotFoundError, match="No step is saved"):
        manager.load()
    assert not path.exists()


def test_a_failed_save_deletes_nothing_and_a_late_one_survives(path):
    manager = checkpoint.Manager(path, keep=1)
    manager.save(5, "first")
    with pytest.raises(ValueError, match="cannot be stored"):
        manager.save(6, object())
    with pytest.raises(FileExistsError):
        manager.save(5, "second")
    manager.save(3, "late")
    assert (names(path), manager.load()) == (["3", "5"], "first")


def test_clears_dead_saves_and_nothing_else(path):
    for name in ("1", "99", "logs", f"7.orbax-checkpoint-tmp-{0:016}"):
        (path / name).mkdir(parents=True)
        (path / name / "file").touch()
    (path / "98").touch()
    manager = checkpoint.Manager(path, keep=1)
    assert manager.latest_step() is None
    with locate(path / "8").stage(CHECKPOINT, overwrite=False) as draft:
        manager.save(2, 2)
        assert names(path) == [
            "1",
            "2",
            draft.path.parent.name,
            "98",
            "99",
            "logs",
        ]


def test_what_cannot_be_deleted_yet_stops_no_save(path, monkeypatch, caplog):
    def busy(folder):
        raise OSError(errno.EBUSY, "Busy")

    manager = checkpoint.Manager(path, keep=1)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", busy)
        for step in range(3):
            manager.save(step, "text")
    assert "Cannot delete" in caplog.text
    manager.save(3, "text")
    assert names(path) == ["3"]


@pytest.mark.parametrize("name", ["checkpoint_5", "0005"])
def test_steps_under_other_names_are_pointed_out(path, name):
    checkpoint.save(path / name, 1)
    with pytest.warns(UserWarning, match=f"do not count as steps: '{name}'"):
        assert checkpoint.Manager(path).latest_step() is None


def test_bad_numbers(path):
    with pytest.raises(ValueError, match="at least 1"):
        checkpoint.Manager(path, keep=0)
    with pytest.raises(ValueError, match="negative"):
        checkpoint.Manager(path).save(-1, 1)
