import errno
import itertools
import json
import math
import random
import shutil
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from fnopt import checkpoint
from fnopt._storage import DiskLocation, locate
from fnopt.checkpoint import Manager, _preemption
from fnopt.checkpoint.format import CHECKPOINT, FnoptSource
from fnopt.checkpoint.run import Retention, SavedStep
from tests.checkpoint.helpers import data_files, flip


def names(folder):
    return sorted(item.name for item in folder.iterdir())


def tree(step):
    return {"w": np.full(500, step)}


def filled(path, *steps, **options):
    manager = Manager(path, **options)
    for step in steps:
        manager.save(step, tree(step))
    return manager


def resumed(manager):
    step, loaded = manager.resume(tree(-1))
    assert set(loaded["w"]) == {step}
    return step


HARMS = {
    "empty manifest": lambda step: (step / "fnopt.json").write_text(""),
    "no manifest": lambda step: (step / "fnopt.json").unlink(),
    "no marks": lambda step: [file.unlink() for file in step.iterdir() if file.is_file()],
    "root": lambda step: flip(step / "state/manifest.ocdbt", 200),
    "index": lambda step: flip(next(step.glob("state/d/*")), 200),
}


def spoil_data(step):
    flip(data_files(step)[0], 100)


@pytest.mark.parametrize(("keep", "kept"), [(2, ["10", "9"]), (None, ["0", "10", "9"])])
def test_keeps_the_highest_steps(path, keep, kept):
    manager = Manager(path, keep=keep)
    for step in (0, 9, jnp.array(10)):
        manager.save(step, {"step": int(step), "other": 1})
    assert names(path) == kept
    assert Manager(path).latest_step() == 10
    assert manager.load(keys="step") == {"step": 10}
    assert manager.load(step=9)["step"] == 9


def test_without_steps(path):
    manager, like = Manager(path, metric="loss"), tree(0)
    assert (manager.latest_step(), manager.best_step(), manager.steps()) == (None, None, [])
    assert manager.resume(like) == (None, like)
    with pytest.raises(FileNotFoundError, match="No step is saved"):
        manager.load()
    with pytest.raises(FileNotFoundError, match="has no step 3"):
        manager.metrics(3)
    assert not path.exists()


def test_retention_against_its_definition():
    rng = random.Random(0)
    for _ in range(500):
        scores = {s: rng.choice([None, math.nan, rng.random()]) for s in rng.sample(range(30), 12)}
        steps = {s: {} if x is None else {"loss": x} for s, x in scores.items()}
        keep, every, best = rng.randint(1, 4), rng.choice([None, 5]), rng.randint(0, 3)
        mode, saved = rng.choice(["min", "max"]), rng.choice(list(steps))
        counted = [s for s in steps if s <= saved]
        scored = [s for s in counted if (scores[s] or 0) > 0]
        kept = {s for s in counted if sum(other > s for other in counted) < keep}
        kept |= {s for s in counted if every and s % every == 0}
        kept |= set(sorted(scored, key=scores.get, reverse=mode == "max")[:best])
        bad = {s: set(rng.sample([1, 2, 4], rng.randrange(4))) for s in counted}  # Each is a bit.
        kept |= {s for s in counted if all(bad[later] - bad[s] for later in counted if later > s)}
        policy = Retention(keep, every, best, "loss", mode)
        found = [SavedStep(s, 0, steps[s], {}, policy, sum(bad[s])) for s in sorted(counted)[::-1]]
        expired = policy.expired(found, is_explicit=False)
        assert expired == sorted(set(counted) - kept)


def test_keeps_the_last_the_milestones_and_the_best_across_restarts(path):
    losses = {1: 0.9, 2: 0.2, 3: math.nan, 4: 0.1, 5: 0.5, 6: 0.15, 7: 0.7, 8: 0.8, 9: 0.9}
    for step, loss in losses.items():
        if step % 3 == 1:
            manager = Manager(path, keep=1, keep_every=4, keep_best=2, metric="loss")
        manager.save(step, step, metrics={"loss": jnp.float32(loss), "n": step})
    assert (manager.steps(), manager.best_step()) == ([4, 6, 8, 9], 4)
    assert manager.metrics(6) == {"loss": np.float32(0.15), "n": 6}
    assert Manager(path, metric="loss", mode="max").best_step() == 9


def test_the_same_step_twice(path):
    manager = Manager(path, metric="loss")
    manager.save(5, "first", metrics={"loss": math.inf})
    with pytest.raises(FileExistsError, match="overwrite=True"):
        manager.save(5, "second")
    manager.save(5, "second", overwrite=True)
    assert (manager.load(), manager.metrics(5)) == ("second", {"loss": math.inf})
    with pytest.warns(UserWarning, match="lack 'loss', and have 'los'") as caught:
        manager.save(5, "third", metrics={"los": 1}, overwrite=True)
    assert (manager.metrics(5), caught[0].filename) == ({"los": 1}, __file__)


def test_a_failed_save_deletes_nothing(path):
    manager = filled(path, 5, keep=1)
    with pytest.raises(ValueError, match="cannot be stored"):
        manager.save(6, object())
    assert names(path) == ["5"]


def test_going_back_without_rewind_loses_nothing_and_stops_a_resume(path):
    manager = filled(path, 1000, 2000, 3000)
    for step in (1100, 1200, 1300):
        with pytest.warns(UserWarning, match=rf"below step 3000.*rewind\({step}\)"):
            manager.save(step, tree(step))
    assert (manager.steps(), manager.latest_step()) == ([1100, 1200, 1300, 2000, 3000], 3000)
    with pytest.raises(ValueError, match=r"Step 3000 .* left behind.*rewind\(1300\)"):
        resumed(Manager(path))
    manager.rewind(1300)
    assert (names(path), resumed(Manager(path))) == (["1100", "1200", "1300"], 1300)


@pytest.mark.filterwarnings("ignore:Step .* is saved below")
def test_a_step_is_behind_until_it_is_saved_again(path):
    manager = filled(path, 1, 3, 4)
    manager.save(1, tree(1), overwrite=True)  # Not a first save, so it leaves none behind.
    assert resumed(manager) == 4
    manager = filled(path, 2, keep=1)
    manager.save(3, tree(3), overwrite=True)  # It pushes out step 2, and takes its word over.
    with pytest.raises(ValueError, match=r"rewind\(3\)"):
        resumed(manager)
    manager.save(4, tree(4), overwrite=True)
    assert resumed(manager) == 4


def test_rewind_needs_a_step_that_verifies_and_deletes_from_the_top(path, monkeypatch):
    manager = filled(path, 1, 2, 3, 4, keep=None)
    spoil_data(path / "2")
    (path / "9").mkdir()
    (path / "9" / "notes").touch()
    with pytest.raises(ValueError, match="Cannot rewind to step 2: .*checksum"):
        manager.rewind(2)
    with pytest.raises(FileNotFoundError, match="no step 0"):
        manager.rewind(0)
    order, delete = [], DiskLocation.delete
    monkeypatch.setattr(DiskLocation, "delete", lambda at: order.append(at.name) or delete(at))
    manager.save_async(5, tree(5))
    manager.rewind(1)
    assert (order, names(path)) == (["5", "4", "3", "2"], ["1", "9"])


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_step_is_skipped_and_pushes_out_no_whole_one(path, harm):
    manager = filled(path, 100, 200, keep=2)
    HARMS[harm](path / "200")
    for ask in (manager.latest_step, lambda: resumed(manager), lambda: manager.load()["w"][0]):
        with pytest.warns(UserWarning, match="Step 200 is damaged"):
            assert ask() == 100
    manager.save(300, tree(300))
    assert names(path) == ["100", "200", "300"]
    manager.save(400, tree(400))
    assert names(path) == ["200", "300", "400"]  # It may be worth a rescue.


@pytest.mark.parametrize("harm", HARMS)
def test_a_run_with_only_damaged_steps_never_starts_afresh(path, harm):
    manager = filled(path, 1)
    HARMS[harm](path / "1")
    for ask in (manager.latest_step, manager.load, lambda: resumed(manager)):
        with pytest.raises(ValueError, match="all are damaged"):
            ask()
    manager.save(1, tree(1))
    assert resumed(manager) == 1


def test_resume_falls_back_from_damaged_data_and_remembers_it(path):
    filled(path, 1, 2, 4)
    spoil_data(path / "4")
    manager = Manager(path)
    with pytest.warns(UserWarning, match="Step 4 is damaged.*checksum") as caught:
        assert resumed(manager) == 2
    assert len(caught) == 1
    manager.save(3, tree(3))
    with pytest.warns(UserWarning, match="Step 4 is damaged"):
        assert manager.latest_step() == resumed(Manager(path)) == 3
    manager.save(4, tree(4))
    assert (manager.steps(), resumed(manager)) == ([2, 3, 4], 4)
    for step in "234":
        spoil_data(path / step)
    with pytest.warns(UserWarning, match="is damaged"), pytest.raises(ValueError, match="all are"):
        resumed(manager)


def test_only_damage_makes_resume_fall_back(path, monkeypatch):
    manager = filled(path, 1, 2)
    with pytest.raises(ValueError, match="Missing key"):
        manager.resume({"other": 0})

    def read(self, most, read=DiskLocation.read):
        if self.path.parent.name == "2":
            raise OSError(errno.EACCES, "Denied")
        return read(self, most)

    with monkeypatch.context() as patch:
        patch.setattr(DiskLocation, "read", read)
        with pytest.raises(PermissionError):
            resumed(manager)
        with pytest.warns(UserWarning, match="Step 3 is saved, but no older one is deleted"):
            Manager(path, keep=1).save(3, tree(3))
    (path / "3" / "fnopt.json").write_text('{"version":9,"crc32c":0}')
    for ask in (manager.latest_step, lambda: resumed(manager), lambda: Manager(path).save(3, 3)):
        with pytest.raises(ValueError, match="Upgrade fnopt"):
            ask()


@pytest.mark.parametrize("state", ["open", "data only", "older", "oldest", "several items"])
def test_steps_of_orbax_count_once_they_are_finished(path, state):
    manager, step = filled(path, 1), path / "2"
    if state == "several items":
        ocp.v1.save_checkpointables(step, {"a": tree(2), "b": tree(2)})
        assert manager.latest_step() == 2
        return
    ocp.PyTreeCheckpointer().save(step, tree(2))
    (step / "commit_success.txt").unlink(missing_ok=True)
    fields = json.loads((step / "_CHECKPOINT_METADATA").read_text())
    if state == "open":
        fields["commit_timestamp_nsecs"] = None
        (step / "_CHECKPOINT_METADATA").write_text(json.dumps(fields))
    for name in {"oldest": ["_CHECKPOINT_METADATA"], "data only": step.glob("_*")}.get(state, ()):
        (step / name).unlink()
    if state == "data only":
        (step / "manifest.ocdbt").unlink()
        shutil.rmtree(step / "d")
    assert resumed(manager) == (2 if state.startswith("old") else 1)
    if not state.startswith("old"):
        shutil.copytree(step, path / "0")
        manager.save(2, tree(2))
        assert (resumed(manager), names(path)) == (2, ["1", "2"])


def test_clears_dead_saves_and_nothing_else(path):
    for name in ("1", "99", "logs", f"7.orbax-checkpoint-tmp-{0:016}"):
        (path / name).mkdir(parents=True)
        (path / name / "file").touch()
    (path / "98").touch()
    manager = Manager(path, keep=1)
    assert manager.latest_step() is None
    with pytest.raises(FileExistsError, match="is no checkpoint"):
        manager.save(1, 1, overwrite=True)
    with locate(path / "8").stage(CHECKPOINT, overwrite=False) as draft:
        manager.save(2, 2)
        assert names(path) == ["1", "2", draft.path.parent.name, "98", "99", "logs"]


def test_what_cannot_be_deleted_yet_stops_no_save(path, monkeypatch, caplog):
    def busy(folder):
        raise OSError(errno.EBUSY, "Busy")

    manager = Manager(path, keep=1)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", busy)
        for step in range(3):
            manager.save(step, "text")
    assert "Cannot delete" in caplog.text
    manager.save(3, "text")
    assert names(path) == ["3"]


@pytest.mark.parametrize("code", [errno.EACCES, errno.ENOENT])
def test_a_failure_to_prune_is_at_most_a_warning(path, monkeypatch, code):
    def rename(self, target, rename=Path.rename):
        if self.name == "1":
            raise OSError(code, "No")
        return rename(self, target)

    manager = filled(path, 1, keep=1)
    monkeypatch.setattr(Path, "rename", rename)
    with warnings.catch_warnings(record=True, action="always") as caught:
        manager.save(2, tree(2))
    assert ["step 1 cannot be deleted" in str(w.message) for w in caught] == [True] * (code != 2)
    assert resumed(manager) == 2


def test_a_watcher_gets_a_whole_step_while_the_trainer_prunes(path):
    def train():
        for step in itertools.takewhile(lambda _: not over.is_set(), itertools.count(1)):
            manager.save(step, tree(step))

    manager, watcher, seen, over = filled(path, 0, keep=1), Manager(path), [], threading.Event()
    with ThreadPoolExecutor(1) as pool:
        trainer = pool.submit(train)
        try:
            while len(set(seen)) < 15 and not trainer.done():
                [step] = set(watcher.load()["w"])
                seen += [step, resumed(watcher), watcher.latest_step(), max(watcher.steps())]
        finally:
            over.set()
    assert (trainer.result(), seen) == (None, sorted(seen))


@pytest.mark.parametrize("read", [resumed, lambda manager: manager.load()["w"][0]])
def test_a_step_that_is_pruned_as_it_is_read_gives_way_to_the_next(path, monkeypatch, read):
    def request(self, name, box, request=FnoptSource.request):
        monkeypatch.undo()
        trainer.save(2, tree(2))
        return request(self, name, box)

    trainer = filled(path, 1, keep=1)
    monkeypatch.setattr(FnoptSource, "request", request)
    assert read(Manager(path)) == 2


def test_one_background_save_at_a_time(path, gate):
    with Manager(path) as manager:
        first = manager.save_async(1, tree(1))
        assert (first.done(), manager.steps()) == (False, [])
        threading.Timer(0.05, gate.set).start()
        second = manager.save_async(2, tree(2))
        assert first.done()
    assert second.done()
    assert manager.steps() == [1, 2]


@pytest.mark.parametrize("then", ["wait", "save_async", "save", "__exit__"])
def test_a_background_failure_is_raised_once(path, then):
    manager = filled(path, 1)
    manager.save_async(1, tree(1))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        getattr(manager, then)(*([2, tree(2)] if "save" in then else []))
    manager.wait()
    assert manager.steps() == ([1, 2] if then == "save" else [1])


def test_damage_that_a_load_meets_pushes_out_no_whole_step(path):
    manager = filled(path, 1, 2, keep=2)
    spoil_data(path / "2")
    with pytest.raises(ValueError, match="checksum"):
        manager.load()
    manager.save(3, tree(3))
    with pytest.warns(UserWarning, match="saved below step 3"):
        manager.save(2, tree(2))  # A repair, which is no going back.
    assert (manager.steps(), resumed(manager)) == ([1, 2, 3], 3)


def test_a_steps_own_folder_is_no_new_run(path):
    filled(path, 1)
    with pytest.raises(ValueError, match="one checkpoint, and not a run"):
        Manager(path / "1").resume(tree(0))


def test_a_wrong_step_leads_to_the_right_ones(path):
    manager = filled(path, 9, 10)
    for call in (manager.rewind, manager.metrics, lambda step: manager.load(step=step)):
        with pytest.raises(FileNotFoundError, match="no step 8. The nearest steps: 9, 10"):
            call(8)
    with pytest.raises(ValueError, match="`like` is a single leaf"):
        manager.load(9)
    with pytest.raises(ValueError, match=f"It is a run.*such as {path / '10'}"):
        checkpoint.load(path)


@pytest.mark.parametrize("name", ["checkpoint-5", "step_5", "0005", "5/state", "best", "ckpt_5.pt"])
def test_a_folder_with_checkpoints_and_no_step_is_no_new_run(path, name):
    checkpoint.save(path / name, 1)
    if name.startswith("c"):  # As PyTorch's programs write them.
        shutil.rmtree(path / name)
        (path / name).touch()
    for ask in (Manager(path).latest_step, lambda: Manager(path).resume(0)):
        with pytest.raises(ValueError, match=f"none is a step: '{name}'"):
            ask()


@pytest.mark.parametrize(
    "like",
    [{}, {"layers": None}, {"layers": []}, {"layers": [np.zeros(2)]}, {"layers": [None] * 2}],
)
def test_resume_drops_nothing_unless_it_is_told_to(path, like):
    manager, like = Manager(path), like | {"step": 0}
    manager.save(1, {"layers": [np.ones(2), np.ones(2) + 1], "step": 1})
    with pytest.raises(ValueError, match="'layers.1', which the template lacks.*strict=False"):
        manager.resume(like)
    for options in ({"strict": False}, {"keys": "step"}):
        assert manager.resume(like, **options)[1]["step"] == 1


def test_a_manager_follows_the_policy_that_the_run_recorded(path):
    first = Manager(path, keep=1, keep_every=10, keep_best=1, metric="score", mode="max")
    for step in (10, 11, 12):
        first.save(step, step, metrics={"score": -abs(step - 11)})
    assert (filled(path, 13, 14).steps(), Manager(path).best_step()) == ([10, 11, 14], 11)
    assert filled(path, 15, 16, keep=2).steps() == [10, 11, 15, 16]
    assert Manager(path, keep_best=2).best_step() == 11
    assert filled(path, 17, metric="other").steps() == [10, 11, 16, 17]
    assert filled(path, 18, keep_every=None, keep_best=0).steps() == [17, 18]


def test_steps_without_a_policy_are_deleted_only_by_an_explicit_one(path):
    for step in (1, 2):
        checkpoint.save(path / str(step), tree(step))
    assert filled(path, 3, 4, 5, 6).steps() == [1, 2, 4, 5, 6]
    assert filled(path, 7, keep=2).steps() == [6, 7]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn", "complex64"])
def test_the_last_step_before_a_nan_or_an_infinity_is_kept(path, dtype):
    largest = float(jnp.finfo(dtype).max)
    for turn, bad in enumerate([math.nan, -math.nan, math.inf, -math.inf]):
        for step, value in enumerate([0, largest, bad]):
            tree = np.array([-largest, value, 1]).astype(dtype), np.ones(2, jnp.int4)
            Manager(path / str(turn), keep=1).save(step, tree)
        assert names(path / str(turn)) == ["1", "2"]


def test_a_placeholder_that_is_always_nan_hides_no_divergence(path):
    for step, w in enumerate([0, 1, 2, math.nan, math.nan]):
        Manager(path, keep=1).save(step, {"best": np.float32(math.nan), "w": np.float32(w)})
    assert names(path) == ["2", "4"]
    assert filled(path, 5).steps() == [5]


def test_a_placeholder_that_goes_as_the_run_diverges_hides_nothing(path):
    for step, (best, w) in enumerate([(math.inf, 0), (math.inf, 1), (2, math.nan), (2, math.nan)]):
        Manager(path, keep=1).save(step, {"best": np.float32(best), "w": np.float32(w)})
    assert names(path) == ["1", "3"]


@pytest.mark.parametrize("theirs", [1, 2])
def test_a_manager_stops_once_another_has_saved(path, theirs):
    manager = filled(path, 1)
    Manager(path).save(theirs, tree(theirs), overwrite=True)
    with pytest.raises(OSError, match=f"Another program has saved step {theirs}"):
        manager.save(3, tree(3))
    assert resumed(manager) == theirs
    manager.save(3, tree(3))


def test_a_step_that_is_a_symlink_keeps_its_target(path, tmp_path):
    filled(tmp_path / "other", 1)
    path.mkdir()
    (path / "1").symlink_to(tmp_path / "other/1")
    Manager(path).save(1, "new", overwrite=True)
    assert (Manager(path).load(), resumed(Manager(tmp_path / "other"))) == ("new", 1)


def test_no_best_step_is_not_the_latest(path):
    manager = filled(path, 1, metric="loss")
    with pytest.raises(ValueError, match="`step` is None"):
        manager.load(step=manager.best_step())


def test_a_restart_opens_no_old_milestone(path):
    filled(path, *range(6), keep=1, keep_every=1)
    spy = mock.patch.object(
        FnoptSource, "__init__", autospec=True, side_effect=FnoptSource.__init__
    )
    with spy as opened:
        (manager := Manager(path)).save(resumed(manager) + 1, tree(6))
    assert {call.args[1].name for call in opened.call_args_list} == {"5"}


def test_a_save_opens_no_step_that_the_manager_has_seen(path, monkeypatch):
    manager = filled(path, *range(6), keep=4, keep_every=2, keep_best=1, metric="loss")
    monkeypatch.delattr(FnoptSource, "__init__")
    manager.save(6, tree(6))
    assert names(path) == ["0", "2", "3", "4", "5", "6"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda path: Manager(path, keep=0), "at least 1"),
        (lambda path: Manager(path, keep_every=0), "at least 1"),
        (lambda path: Manager(path, every=0), "at least 1"),
        (lambda path: Manager(path, every_seconds=math.nan), "must be positive"),
        (lambda path: Manager(path).should_save(1), "Nothing says when"),
        (lambda path: Manager(path, keep_best=1), "`metric` must name"),
        (lambda path: Manager(path, mode="best"), "'min' or 'max'"),
        (lambda path: filled(path, 1).best_step(), "Pass `metric=`"),
        (lambda path: Manager(path).save({"w": 1}, 1), "`step` must be an integer"),
        (lambda path: Manager(path).resume(1, step=1), "call `rewind"),
        (lambda path: Manager(path).resume(1, partial=True), "no option 'partial'"),
        (lambda path: Manager(path).save(-1, 1), "negative"),
        (lambda path: Manager(path).save(1, 1, metrics=0.5), "must be a dict"),
        (lambda path: Manager(path).save(1, 1, metrics={"a": np.ones(2)}), "but 'a' is"),
    ],
)
def test_bad_arguments(path, call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call(path)


def test_should_save_by_steps_and_by_the_clock(path, monkeypatch):
    monkeypatch.setattr(_preemption, "time", mock.Mock(monotonic=lambda: 10 * step))
    manager, saved = Manager(path, every=10, every_seconds=35), []
    for step in range(1, 21):
        if manager.should_save(step):
            assert manager.should_save(step)
            manager.save(step, step)
            saved.append(step)
    assert saved == [5, 9, 10, 14, 18, 20]


def test_a_step_opens_by_its_item_too(path):
    Manager(path).save(1, {"text": b"bytes"})
    assert checkpoint.load(path / "1") == checkpoint.load(path / "1/state") == {"text": b"bytes"}


def test_a_step_that_another_job_has_scored_meanwhile_is_not_deleted(path):
    manager = filled(path, 1, 2, keep=2, keep_best=1, metric="loss")
    with pytest.warns(UserWarning, match="saved below"):
        Manager(path).save(1, tree(1), metrics={"loss": 0.1}, overwrite=True)
    for step in (3, 4):
        manager.save(step, tree(step), metrics={"loss": 0.5})
    assert manager.steps() == [1, 3, 4]
