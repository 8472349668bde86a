"""Objects that are saved as their state, and `PerProcess`."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt
from fnopt import checkpoint
from tests.checkpoint.helpers import assert_same, data_files, flip, sharding


class Box:
    def __init__(self, state, refuses=None):
        self.state, self.refuses = state, refuses

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state
        if self.refuses is not None and state == self.refuses:
            raise RuntimeError("Refused")


@pytest.mark.parametrize(
    "state",
    [
        b"bytes",
        None,
        {"a": [1, (2.5, "x")], "b": {3: None, 4: {}}, "c": np.arange(3), "d": np.int8(1)},
        {"key": jax.random.key(1)},
    ],
)
def test_a_state_comes_back_whatever_the_new_object_holds(path, state):
    checkpoint.save(path, {"box": Box(state), "list": [1, 2]})
    box = Box({"other": 0})
    assert checkpoint.load(path, {"box": box, "list": []}) == {"box": box, "list": [1, 2]}
    assert_same(box.state, state)


def test_a_dict_keeps_its_order_its_keys_and_its_class(path):
    counts = collections.defaultdict(int, {np.int64(7): 1, "other": 2, 3: 5})
    checkpoint.save(path, {"box": Box({"z": collections.OrderedDict(b=1, a=2), "n": [counts]})})
    box = Box({"n": [collections.defaultdict(int)], "z": collections.OrderedDict()})
    checkpoint.load(path, {"box": box})
    assert (type(box.state), list(box.state)) == (dict, ["z", "n"])
    assert box.state["z"] == collections.OrderedDict(b=1, a=2)
    assert list(box.state["n"][0].items()) == [(7, 1), ("other", 2), (3, 5)]
    assert box.state["n"][0]["new"] == 0


@pytest.mark.parametrize("wrap", [dict, collections.namedtuple("Wrapped", "counts")])
@pytest.mark.parametrize("value", [5, None])
def test_a_key_that_would_come_back_as_text_is_refused(path, wrap, value):
    with pytest.raises(ValueError, match=r"the key \(0, 1\), and a tuple cannot be stored"):
        checkpoint.save(path, {"box": Box(wrap({(0, 1): value}))})


def test_an_optimizer_state_within_a_state_keeps_its_classes_and_counts(path):
    params = collections.namedtuple("Params", "z a")(jnp.ones(2), {"w": jnp.ones(3)})
    ours, theirs = fnopt.adamw(0.1).init(params), optax.adam(0.1).init(params)
    saved = {"ours": ours._replace(steps=jnp.array([5, 6])), "theirs": theirs}
    checkpoint.save(path, {"box": Box(saved)})
    checkpoint.load(path, {"box": (box := Box({"ours": ours, "theirs": theirs}))})
    assert jax.tree.structure(box.state) == jax.tree.structure(saved)
    assert_same(box.state, saved)


def test_the_hint_of_a_prefix_allows_for_objects(path):
    checkpoint.save(path, {"state": {"box": Box({"x": 1}), "w": 2}})
    with pytest.raises(ValueError, match="All its names are saved under 'state'"):
        checkpoint.load(path, {"box": Box(0), "w": 0})


def test_keys_and_rename_pick_whole_objects(path):
    checkpoint.save(path, {"a": Box({"x": 1}), "b": Box({"x": 2})})
    like = {"c": Box(0), "b": Box(0), "new": Box(0)}
    checkpoint.load(path, like, rename=lambda name: name.replace("a.", "c."), keys="c")
    assert [box.state for box in like.values()] == [{"x": 1}, 0, 0]
    with pytest.raises(ValueError, match="Missing key .*: new"):
        checkpoint.load(path, like)
    assert like["b"].state == 0


def test_a_failed_load_leaves_every_object_as_it_was(path):
    checkpoint.save(path, {"a": Box(1), "b": Box(2), "w": np.ones(999)})
    like = {"a": Box(-1), "b": Box(-2, refuses=2), "w": np.zeros(999)}
    with pytest.raises(RuntimeError, match="Refused"):
        checkpoint.load(path, like)
    assert (like["a"].state, like["b"].state) == (-1, -2)
    flip(data_files(path)[0], 9)
    with pytest.raises(ValueError, match="checksum"):
        checkpoint.load(path, like | {"b": Box(-2)})
    assert like["a"].state == -1


def test_nothing_is_pickled(path):
    with pytest.raises(ValueError, match="'box.f' is a builtin_function"):
        checkpoint.save(path, {"box": Box({"f": len})})


@pytest.mark.parametrize("kind", ["dataset", "loader"])
def test_a_grain_iterator_goes_on(path, kind):
    grain = pytest.importorskip("grain.python")

    def make():
        if kind == "dataset":
            return iter(grain.MapDataset.range(99).shuffle(1).to_iter_dataset().batch(2))
        sampler = grain.IndexSampler(99, grain.NoSharding(), shuffle=True, seed=1)
        return iter(grain.DataLoader(data_source=range(99), sampler=sampler))

    old, new = make(), make()
    next(old), next(old)
    checkpoint.Manager(path).save_async(1, {"data": checkpoint.PerProcess(old)}).result()
    _, tree = checkpoint.Manager(path).resume({"data": checkpoint.PerProcess(new)})
    assert tree["data"].value is new
    assert_same([next(new) for _ in range(5)], [next(old) for _ in range(5)])


@pytest.mark.filterwarnings("ignore")
def test_a_stateful_data_loader_goes_on(path):
    torch = pytest.importorskip("torch")
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    old, new = (
        loaders.StatefulDataLoader(
            range(99), 3, True, generator=torch.Generator().manual_seed(seed)
        )
        for seed in (0, 1)
    )
    batches = iter(old)
    next(batches)
    checkpoint.save(path, {"data": old})
    checkpoint.load(path, {"data": new})
    assert [batch.tolist() for batch in new] == [batch.tolist() for batch in batches]


def test_a_torch_optimizer_and_its_scheduler_go_on(path):
    torch = pytest.importorskip("torch")

    def make():
        model = torch.nn.Linear(2, 2, dtype=torch.bfloat16)
        optimizer = torch.optim.AdamW(model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])

    def train(model, optimizer, scheduler):
        for _ in range(2):
            model(torch.ones(2, dtype=torch.bfloat16)).sum().backward()
            optimizer.step(), optimizer.zero_grad(), scheduler.step()
        return model.weight.tolist(), scheduler.get_last_lr(), type(scheduler.milestones)

    train(*(old := make()))
    checkpoint.save(path, old)
    expected = train(*old)
    assert train(*checkpoint.load(path, make())) == expected
    assert expected[2] is collections.Counter


def test_a_named_optimizer_goes_on_in_its_shards(path):
    def make():
        params = {"w": jax.device_put(jnp.ones((8, 2)), sharding((4,), "x"))}
        return fnopt.NamedOptimizer(params, fnopt.adamw, lr=0.1, weight_decay=0)

    old, new = make(), make()
    grads = jax.tree.map(jnp.sin, old.params)
    old.step(grads)
    old.param_groups[0]["lr"] = 0.5
    checkpoint.save(path, {"opt": old})
    checkpoint.load(path, {"opt": new})
    assert_same(new.state, old.state)
    assert new.param_groups[0]["lr"] == 0.5
    assert new.state.exp_avg["w"].sharding == old.params["w"].sharding


def test_another_number_of_processes_is_told_how_to_go_on(path):
    checkpoint.Manager(path).save(1, {"rng": {0: 5, 1: 6}, "w": 1})  # As two processes save it.
    with pytest.raises(ValueError, match="'rng' was saved by 2 processes, and this job has 1"):
        checkpoint.Manager(path).resume({"rng": checkpoint.PerProcess(0), "w": 0})
    assert checkpoint.Manager(path).resume({"w": 0}, strict=False) == (1, {"w": 1})
    assert checkpoint.Manager(path).load(keys="rng") == {"rng": {0: 5, 1: 6}}
