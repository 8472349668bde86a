import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt
from fnopt import Group
from tests.helpers import assert_same_bits
from tests.optim.helpers import arrays, gradients, normal, train

GROUPS = [Group("b", lr=0.1, betas=(0.5, 0.6)), Group("c", frozen=True)]


def trained(tx, dtype="float32"):
    first, *rest = gradients(3)
    return train(tx, arrays(0, dtype), [first | {"a": None}, *rest])


def test_shape_is_pytorchs():
    tx = fnopt.adamw(optax.linear_schedule(1.0, 0.0, 4), amsgrad=True, groups=GROUPS)
    saved = tx.state_dict(trained(tx)[1])
    assert {name: entry["step"] for name, entry in saved["state"].items()} == {"a": 2, "b": 3}
    assert list(saved["state"]["a"]) == ["step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"]
    common = {"eps": 1e-8, "weight_decay": 0.01, "amsgrad": True, "maximize": False}
    common |= {"rule": "adamw", "decoupled_weight_decay": True, "count": 3, "rounding": None}
    assert saved["param_groups"] == [
        {"params": ["b"], "lr": 0.1, "betas": (0.5, 0.6), **common},
        {"params": ["a"], "lr": 0.25, "betas": (0.9, 0.999), "schedules": {"lr": None}, **common},
    ]


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        ("float32", {}),
        ("bfloat16", {"state_dtype": "bfloat16", "rounding": "stochastic", "max_grad_norm": 1.0}),
    ],
)
def test_both_loaders_continue_the_run(dtype, settings):
    tx = fnopt.adamw(groups=GROUPS, **settings)
    params, state = trained(tx, dtype)
    saved = tx.state_dict(state)
    saved = {"state": dict(reversed(saved["state"].items())), "param_groups": saved["param_groups"]}
    expected = tx.step(normal(1), params, state)
    assert_same_bits(tx.step(normal(1), params, tx.load_state_dict(saved, params)), expected)
    rebuilt, state = fnopt.from_state_dict(saved, params)
    assert_same_bits(rebuilt.step(normal(1), params, state), expected)


def test_a_loaded_state_can_be_donated_and_the_dict_survives():
    tx = fnopt.adamw()
    params, state = trained(tx)
    saved = tx.state_dict(state)
    saved["state"]["a"]["exp_avg_sq"] = saved["state"]["a"]["exp_avg"]
    saved["state"]["b"]["exp_avg"] = np.ones(129, np.float32)
    jax.jit(tx.step, donate_argnums=2)(params, params, tx.load_state_dict(saved, params))
    assert not saved["state"]["a"]["exp_avg"].is_deleted()
    assert (saved["state"]["b"]["exp_avg"] == 1).all()


def test_an_override_continues_a_schedule():
    schedule = optax.linear_schedule(1.0, 0.0, 10)
    tx = fnopt.adamw(schedule, groups=[Group("b", weight_decay=0)])
    params, state = trained(tx)
    rebuilt, loaded = fnopt.from_state_dict(tx.state_dict(state), params, lr=schedule)
    assert_same_bits(rebuilt.step(normal(1), params, loaded), tx.step(normal(1), params, state))
    with pytest.raises(ValueError, match="groups differ in weight_decay"):
        fnopt.from_state_dict(tx.state_dict(state), params, lr=schedule, weight_decay=0.5)
    with pytest.raises(ValueError, match="lr followed a schedule.*pass lr="):
        fnopt.from_state_dict(tx.state_dict(state), params)


def test_differing_constants_are_warned_of_and_dropped_state_is_refused():
    params, state = trained(fnopt.adamw())
    saved = fnopt.adamw().state_dict(state)
    with pytest.warns(UserWarning, match="for 'b', lr is 0.1, but was saved as 0.001"):
        fnopt.adamw(groups=GROUPS[:1]).load_state_dict(saved, params)
    with pytest.raises(ValueError, match="state for 'c'.*strict=False"):
        fnopt.adamw(groups=GROUPS[1:]).load_state_dict(saved, params)
    loaded = fnopt.adamw(groups=GROUPS[1:]).load_state_dict(saved, params, strict=False)
    assert_same_bits(loaded.exp_avg, state.exp_avg | {"c": None})


def test_a_resume_that_would_drift_is_refused():
    schedule = optax.linear_schedule(1.0, 0.0, 10)
    tx = fnopt.adamw(schedule, groups=[Group("b", weight_decay=0)])
    params, state = trained(tx)
    saved = tx.state_dict(state)
    for group in saved["param_groups"]:  # As a PyTorch scheduler leaves them.
        group.update(initial_lr=1.0, lr=np.array([0.7]))
    fnopt.from_state_dict(saved, params, lr=schedule)

    with pytest.raises(ValueError, match="gives 0.6 at step 3, but lr was 0.7"):
        fnopt.from_state_dict(saved, params, lr=lambda count: schedule(count + 1))
    with pytest.raises(ValueError, match="would stay at 0.7, so pass lr="):
        fnopt.from_state_dict(saved, params)
    fnopt.from_state_dict(saved, params, lr=0.7)
    with pytest.raises(ValueError, match="'a', weight_decay is 0.0, but was saved as 0.01"):
        fnopt.from_state_dict(saved, params, groups=[Group("b", lr=schedule)])
    saved["param_groups"][0]["max_momentum"] = 0.95
    with pytest.raises(ValueError, match="so pass betas="):
        fnopt.from_state_dict(saved, params, lr=schedule)
    assert "lr=0.7" in repr(fnopt.from_state_dict(saved, params, strict=False)[0])


def test_a_tie_under_two_names_is_refused():
    tx, params = fnopt.adamw(), {"embed": jnp.arange(6.0).reshape(2, 3)}
    params, state = tx.step(params, params, tx.init(params))
    fnopt.from_state_dict(tx.state_dict(state), params | {"head": -params["embed"]})
    with pytest.raises(ValueError, match="'head' equals 'embed' but would be frozen"):
        fnopt.from_state_dict(tx.state_dict(state), params | {"head": params["embed"]})


def test_a_dtype_predicate_needs_the_params():
    tx = fnopt.adamw(groups=[Group(lambda _, leaf: leaf.dtype == "bfloat16", lr=0.5)])
    params = {"low": jnp.ones(2, "bfloat16"), "full": jnp.ones(2)}
    with pytest.raises(ValueError, match=r"`dtype`.*state_dict\(state, params\)"):
        tx.state_dict(tx.init(params))  # Both parameters have float32 moments.
    groups = tx.state_dict(tx.init(params), params)["param_groups"]
    assert [(group["params"], group["lr"]) for group in groups] == [
        (["low"], 0.5),
        (["full"], 1e-3),
    ]


def test_a_predicate_that_the_moments_answer_needs_no_params():
    base = Group(lambda _, leaf: leaf.dtype == "bfloat16", frozen=True)
    vectors = Group(lambda _, x: x.ndim == 1 and jnp.issubdtype(x.dtype, jnp.floating), lr=0.5)
    params = {"base": jnp.ones(2, "bfloat16"), "b": jnp.ones(2), "w": jnp.ones((2, 2))}
    tx = fnopt.adamw(groups=[base, vectors])
    groups = tx.state_dict(jax.device_get(tx.init(params)))["param_groups"]
    assert [group["params"] for group in groups] == [["b"], ["w"]]


def numbered(saved):
    saved["state"] = dict(enumerate(saved["state"].values()))
    saved["param_groups"][0]["params"] = [0, 1, 2]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d.pop("state"), "has the keys 'state' and 'param_groups'"),
        (lambda d: d["state"].update(z=d["state"]["a"]), "match no parameter: 'z'"),
        (lambda d: d["state"]["a"].update(exp_avg=np.ones(3)), r"exp_avg of 'a' is float32\[3\]"),
        (lambda d: d["state"]["a"].update(step=-1), "step of 'a'"),
        (lambda d: d["state"]["a"].pop("exp_avg_sq"), "state of 'a' has 'exp_avg', 'step'"),
        (lambda d: d["param_groups"][0]["params"].append("a"), "'a' more than once"),
        (lambda d: d["param_groups"][0]["params"].remove("a"), "'a', but in no group"),
        (lambda d: d["param_groups"][0].update(decoupled_weight_decay=False), "coupled"),
        (lambda d: d["param_groups"][0].update(betas=0.9), "betas in the state dict"),
        (lambda d: d["state"]["a"].update(step=None), "step of 'a'"),
        (lambda d: d["state"].update(a=1), "map each parameter to a dict"),
        (numbered, "Pass names="),
    ],
)
def test_bad_state_dicts(damage, message):
    tx = fnopt.adamw()
    params, state = trained(tx)
    saved = tx.state_dict(state)
    damage(saved)
    for load in (tx.load_state_dict, fnopt.from_state_dict):
        with pytest.raises(ValueError, match=message):
            load(saved, params)


def test_names_may_be_a_mapping():
    tx = fnopt.adamw()
    params, state = trained(tx)
    saved = tx.state_dict(state)
    numbered(saved)
    assert_same_bits(tx.load_state_dict(saved, params, names={2: "c", 1: "b", 0: "a"}), state)


def test_the_algorithm_is_never_guessed():
    params = arrays(0)
    adamw, adamax = (tx.state_dict(tx.init(params)) for tx in (fnopt.adamw(), fnopt.adamax()))
    with pytest.raises(ValueError, match="not a state dict of adamw.*exp_inf"):
        fnopt.adamw().load_state_dict(adamax, params)
    with pytest.raises(ValueError, match="not a state dict of adamax.*exp_avg_sq"):
        fnopt.adamax().load_state_dict(adamw, params)
    with pytest.raises(ValueError, match="saved without amsgrad"):
        fnopt.adamw(amsgrad=True).load_state_dict(adamw, params)
    del adamw["param_groups"][0]["decoupled_weight_decay"]
    with pytest.raises(ValueError, match="AdamW's or Adam's"):
        fnopt.from_state_dict(adamw, params)


def test_names_in_alphabetical_order_are_refused():
    names = [f"layers.{i}.w" for i in range(12)]
    params, tx = dict.fromkeys(names, jnp.ones(2)), fnopt.adamw()
    saved = tx.state_dict(tx.init(params))
    saved["state"] = dict(enumerate(saved["state"].values()))
    saved["param_groups"][0]["params"] = list(range(12))
    tx.load_state_dict(saved, params, names=names)
    tx.load_state_dict(saved, params, names=dict(enumerate(sorted(names))))
    with pytest.raises(ValueError, match="'layers.11.w' before 'layers.2.w'"):
        tx.load_state_dict(saved, params, names=sorted(names))
    with pytest.raises(ValueError, match="names= may be out of order"):
        tx.load_state_dict(saved, params | {"layers.0.w": jnp.ones(3)}, names=names)


@pytest.mark.parametrize("committed", [False, True])
@pytest.mark.parametrize("library", ["numpy", "jax.numpy", "torch"])
def test_a_loaded_state_goes_where_the_parameters_are(library, committed):
    convert, device = pytest.importorskip(library).asarray, jax.devices()[3]
    saved = fnopt.adamw().state_dict(fnopt.adamw().init({"w": jnp.ones(2)}))
    saved["state"]["w"] |= {"exp_avg": convert([1.0, 2.0]), "step": convert(3.0)}
    with jax.default_device(device):
        params = {"w": jnp.ones(2, device=device if committed else None)}
    _, state = fnopt.from_state_dict(saved, params)
    assert {(x.device, x.committed) for x in jax.tree.leaves(state)} == {(device, committed)}
    assert state.exp_avg["w"].tolist() == [1, 2]


@pytest.mark.parametrize(("name", "key"), [("AdamW", "betas"), ("SGD", "momentum")])
def test_a_cycled_momentum_follows_pytorch(name, key):
    torch = pytest.importorskip("torch")
    weight = torch.tensor(normal(0)["b"])
    optimizer = getattr(torch.optim, name)([weight], lr=0.1)
    scheduler, seen = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12), []
    for grads in gradients(10):
        group, weight.grad = optimizer.param_groups[0], torch.tensor(grads["b"])
        seen.append((group["lr"], np.ravel(group[key])[0]))
        optimizer.step()
        scheduler.step()
    lr, cycled = (lambda count, x=x: x[count] for x in jnp.array(seen).T)
    tx = getattr(fnopt, name.lower())(lr, **{key: (cycled, 0.999) if key == "betas" else cycled})
    ours, state = train(tx, normal(0)["b"], [grads["b"] for grads in gradients(10)])
    np.testing.assert_allclose(ours, weight.numpy(), atol=2e-6)
    assert key in tx.state_dict(state._replace(count=jnp.int32(3)))["param_groups"][0]["schedules"]
