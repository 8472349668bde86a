"""Eight-bit moments in a checkpoint: codes are never taken for values, or values for codes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import fnopt
from fnopt import checkpoint, cli
from fnopt.tree import flatten
from tests.helpers import assert_same_bits
from tests.optim.helpers import arrays, gradients, train

TX = fnopt.adamw(state_dtype="int8", rounding="stochastic")
SHAPES = {"a": (4, 3), "b": (3,)}
PARAMS = arrays(0, shapes=SHAPES)
CODED = {f"opt.{slot}.{name}" for slot in ("exp_avg", "exp_avg_sq") for name in SHAPES}
PLAIN = jnp.int8([-128, 5])


@pytest.fixture(scope="module")
def tree():
    return {"opt": train(TX, PARAMS, gradients(2, shapes=SHAPES))[1], "plain": PLAIN}


@pytest.fixture(scope="module", params=["fnopt", "orbax"])
def saved(request, tree, tmp_path_factory):
    path = tmp_path_factory.mktemp("codes") / "run"
    (checkpoint.save if request.param == "fnopt" else ocp.PyTreeCheckpointer().save)(path, tree)
    return path


def coded(entries):
    return {name for name, entry in entries.items() if getattr(entry, "encoding", None) == "adam8"}


def test_codes_are_marked_and_come_back(saved, tree):
    assert coded(checkpoint.metadata(saved)) == CODED
    assert "int8[4, 3] of adam8 codes" in str(checkpoint.metadata(saved))
    like = {"opt": TX.init(PARAMS), "plain": jnp.zeros(2)}
    assert_same_bits(checkpoint.load(saved, like, cast=True), tree | {"plain": jnp.float32(PLAIN)})


@pytest.mark.parametrize("form", [serialization.to_state_dict, flatten])
def test_a_state_is_known_in_any_form(form, tree):
    assert coded(checkpoint.SavePlanner().metadata(form(tree))) == CODED


def test_arrays_that_only_look_alike_are_plain():
    pair = {"exp_avg": PLAIN, "exp_avg_sq": jnp.uint8([1, 2])}
    counts = {"count": jnp.int32(0), "steps": jnp.int32([0])}
    for tree in pair, counts | pair | {"exp_avg_sq": PLAIN}, counts | {"exp_avg": PLAIN}:
        assert not coded(checkpoint.SavePlanner().metadata(tree))


@pytest.mark.parametrize("cast", [False, True])
def test_codes_never_become_values(saved, cast):
    with pytest.raises(ValueError, match="'opt.exp_avg.a': saved as int8.*No cast") as error:
        checkpoint.load(saved, {"opt": fnopt.adamw().init(PARAMS)}, cast=cast)
    assert "cast=True" not in str(error.value)


def test_values_never_become_codes(tmp_path):
    checkpoint.save(tmp_path / "run", train(fnopt.adamw(), PARAMS, [PARAMS])[1])
    with pytest.raises(ValueError, match="saved as float32.*wanted as uint8 codes.*state_dict"):
        checkpoint.load(tmp_path / "run", jax.eval_shape(TX.init, PARAMS), cast=True)


@pytest.mark.parametrize(
    "options",
    [
        {"keys": "opt.exp_avg"},
        {"like": {"opt": TX.init(PARAMS)}, "keys": ["opt.exp_avg_sq.a", "*.b"]},
        {"like": {"opt": {"exp_avg": TX.init(PARAMS).exp_avg}}},
        {"like": {"m": jnp.zeros(3, "int8")}, "rename": lambda n: n.replace("opt.exp_avg.b", "m")},
        {
            "like": {"opt": TX.init(PARAMS)},
            "rename": lambda name: name.replace("_sq.a", "_sq.gone"),
            "allow_partial": True,
        },
    ],
)
def test_one_code_is_not_loaded_without_the_other(saved, options):
    with pytest.raises(ValueError, match="no value without those of 'opt.exp_avg"):
        checkpoint.load(saved, **options)


def test_a_whole_parameter_can_be_picked_and_renamed(saved, tree):
    like = {"opt": TX.init({"c": PARAMS["a"], "b": PARAMS["b"]})}
    state = checkpoint.load(saved, like, keys="*.c", rename=lambda n: n.replace(".a", ".c"))["opt"]
    assert_same_bits(state.exp_avg["c"], tree["opt"].exp_avg["a"])
    assert state.steps.tolist() == [0, 2]
    assert not np.any(state.exp_avg_sq["b"])


@dataclasses.dataclass
class Changing(checkpoint.SavePlanner):
    change: object = None

    def transform(self, name, value):
        return self.change(value) if name == "opt.exp_avg.a" else value


@pytest.mark.parametrize(
    ("change", "message"), [(jnp.bfloat16, "must keep its dtype"), (lambda _: None, "both")]
)
def test_a_planner_cannot_spoil_the_codes(change, message, tree, tmp_path):
    with pytest.raises(ValueError, match=message):
        checkpoint.save(tmp_path / "run", tree, planner=Changing(change=change))


def test_a_copy_keeps_the_mark_and_the_pairs(saved, tmp_path, capsys):
    command = ["convert", str(saved), str(tmp_path / "copy"), "--format", "fnopt", "--keys"]
    assert cli.main([*command, "opt.exp_avg"]) != 0
    assert "Take both or neither" in capsys.readouterr().err
    assert cli.main([*command, "*.a"]) == 0
    assert coded(checkpoint.metadata(tmp_path / "copy")) == {n for n in CODED if n.endswith("a")}
    assert cli.main(["inspect", str(tmp_path / "copy"), "--json"]) == 0
    assert capsys.readouterr().out.count('"encoding": "adam8"') == 2


def test_a_conversion_keeps_the_pairs(saved, tmp_path, capsys):
    command = ["convert", str(saved), str(tmp_path / "part.pt"), "--keys"]
    assert cli.main([*command, "opt.exp_avg"]) != 0
    assert "Take both or neither" in capsys.readouterr().err
    assert cli.main([*command, "*.a"]) == 0
