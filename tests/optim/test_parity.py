"""fnopt against the installed PyTorch, over 200 steps."""

import functools

import jax
import numpy as np
import pytest

import fnopt
from fnopt.optim.rules import RULES
from tests.optim.helpers import (
    both_forms,
    by_step,
    by_update,
    gradients,
    normal,
    train,
)

torch = pytest.importorskip("torch")

# PyTorch forces out a notice about its functional optimizers, past any filter.
pytestmark = pytest.mark.usefixtures("recwarn")

TOLERANCE = {"float32": 2e-6, "complex64": 2e-6, "float64": 1e-13, "complex128": 1e-13}
# tests/optim/parity_sweep.py runs these and MORE_CASES in every dtype, back end and route.
CASES = [
    ("adamw", {}),
    ("adamw", {"amsgrad": True, "betas": (0.8, 0.9)}),
    ("adamw", {"maximize": True, "weight_decay": 0.1, "eps": 1e-3}),
    ("adamw", {"betas": (0.0, 0.0), "weight_decay": 0.0}),
    ("adamw", {"betas": (0.3, 0.9999)}),
    ("adamax", {}),
    ("adamax", {"maximize": True, "weight_decay": 0.1, "eps": 1e-3}),
    ("adamax", {"betas": (0.0, 0.0)}),
]
TORCH = {"adamw": torch.optim.AdamW, "adamax": torch.optim.Adamax}
PATHS = [(route, fused) for route in (by_step, by_update) for fused in (True, False)]
MORE_CASES = [
    ("adam", {"weight_decay": 0.1}),
    (
        "adam",
        {"amsgrad": True, "maximize": True, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 2},
    ),
    ("sgd", {}),
    ("sgd", {"weight_decay": 0.5, "maximize": True, "dampening": 0.5}),
    ("sgd", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.5}),
    ("sgd", {"momentum": 0.9, "nesterov": True, "maximize": True, "weight_decay": 0.5}),
]


def sparse_gradients(dtype):
    """Parameter b sits out the first steps, and then every third."""
    return [
        g | {"b": None} if i < 3 or i % 3 == 0 else g for i, g in enumerate(gradients(200, dtype))
    ]


def tensors(tree):
    return {name: None if x is None else torch.tensor(x) for name, x in tree.items()}


def torch_train(optimizer, params, all_grads, before=lambda: None, after=lambda: None):
    for grads in all_grads:
        for name, grad in tensors(grads).items():
            params[name].grad = grad
        before()
        optimizer.step()
        after()
    return params


def distance(ours, theirs, start):
    """max|p - p_torch| / max|p_torch - p_start|"""
    error = max(np.abs(np.asarray(ours[k]) - theirs[k].numpy()).max() for k in start)
    return error / max(np.abs(theirs[k].numpy() - start[k]).max() for k in start)


@functools.cache
def references(case, dtype):
    from torch.distributed.optim import _FunctionalAdamax, _FunctionalAdamW

    rule, options = CASES[case]
    start, grads = normal(0, dtype, 0.02), sparse_gradients(dtype)
    params = tensors(start)
    stateful = torch_train(TORCH[rule](params.values(), lr=1e-3, **options), params, grads)
    params = tensors(start)
    functional = {"adamw": _FunctionalAdamW, "adamax": _FunctionalAdamax}[rule]
    optimizer = functional(list(params.values()), lr=1e-3, **options)
    for g in grads:
        optimizer.step(list(tensors(g).values()))
    return start, grads, (stateful, params)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("case", range(len(CASES)), ids=map(str, CASES))
def test_matches_torch(case, dtype):
    """Each case takes every path in some dtype, and each dtype takes every path in some case."""
    (rule, options), (route, fused) = CASES[case], PATHS[(case + [*TOLERANCE].index(dtype)) % 4]
    start, grads, expected = references(case, dtype)
    with jax.enable_x64(TOLERANCE[dtype] < 1e-10):
        ours, state = train(getattr(fnopt, rule)(1e-3, fused=fused, **options), start, grads, route)
    assert ours["a"].dtype == dtype
    assert state.steps.tolist() == [200, 131, 200]
    for theirs in expected:
        assert distance(ours, theirs, start) <= TOLERANCE[dtype]


def distance_after_200_steps(rule, options, dtype, route, fused):
    start, grads = normal(0, dtype, 0.02), sparse_gradients(dtype)
    params, options = tensors(start), {"lr": 1e-3} | options
    optimizer = getattr(torch.optim, RULES[rule].title)(params.values(), **options)
    with jax.enable_x64(TOLERANCE[dtype] < 1e-10):
        ours, _ = train(getattr(fnopt, rule)(fused=fused, **options), start, grads, route)
    return distance(ours, torch_train(optimizer, params, grads), start)


@pytest.mark.parametrize(
    ("dtype", "route", "fused"), [("float32", by_step, True), ("complex128", by_update, False)]
)
@pytest.mark.parametrize(("rule", "options"), MORE_CASES, ids=str)
def test_adam_and_sgd_match_torch(rule, options, dtype, route, fused):
    assert distance_after_200_steps(rule, options, dtype, route, fused) <= TOLERANCE[dtype]


@both_forms
@pytest.mark.parametrize(
    ("case", "route"), [(1, by_step), (2, by_update), (3, by_step), (6, by_update)]
)
def test_matches_torch_with_the_settings_compiled_in(case, route, fused):
    rule, options = CASES[case]
    start, grads, expected = references(case, "float32")
    tx = getattr(fnopt, rule)(1e-3, fused=fused, **options)
    ours, _ = train(tx, start, grads, jax.jit(route, static_argnums=0))
    assert distance(ours, expected[0], start) <= 2e-6


@both_forms
@pytest.mark.parametrize("rule", TORCH)
def test_groups_and_schedules(rule, fused):
    start, grads = normal(0, scale=0.02), sparse_gradients("float32")
    params = tensors(start)
    own = {"betas": (0.5, 0.99), "eps": 1e-5, "weight_decay": 0.2, "maximize": True}
    own |= {"amsgrad": True} if rule == "adamw" else {}
    optimizer = TORCH[rule]([{"params": [params["a"]]}, {"params": [params["b"]], **own}], lr=1e-3)
    factors = [lambda step: 1 - step / 400, lambda step: 2]
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factors)
    theirs = torch_train(optimizer, params, grads, after=scheduler.step)

    groups = [fnopt.Group("b", lr=2e-3, **own), fnopt.Group("c", frozen=True)]
    tx = getattr(fnopt, rule)(lambda step: 1e-3 * factors[0](step), groups=groups, fused=fused)
    assert distance(train(tx, start, grads)[0], theirs, start) <= 2e-6


@both_forms
def test_step_param_matches_torch(fused):
    from torch.distributed.optim import _FunctionalAdamW

    start = normal(0, scale=0.02)
    theirs, ours = tensors(start), dict(start)
    optimizer = _FunctionalAdamW(list(theirs.values()), amsgrad=True)
    tx = fnopt.adamw(amsgrad=True, fused=fused)
    state = tx.init(ours)
    for grads in gradients(200):
        for name in "ab":
            optimizer.step_param(theirs[name], torch.tensor(grads[name]))
            ours[name], state = tx.step_param(name, grads[name], ours[name], state)
    assert distance(ours, theirs, start) <= 2e-6
    assert (int(state.count), state.steps.tolist()) == (0, [200, 200, 0])


@both_forms
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize(("rule", "route"), [("adamw", by_step), ("adamax", by_update)])
def test_clipping_matches_clip_grad_norm(rule, dtype, route, fused):
    start, grads = normal(0, dtype, 0.02), sparse_gradients(dtype)
    params = tensors(start)
    # About the typical norm, so that some steps are clipped and some are not.
    limit = 17.5 if dtype == "float32" else 25.0
    optimizer = TORCH[rule](params.values(), lr=1e-3, weight_decay=0.1)
    clip = functools.partial(torch.nn.utils.clip_grad_norm_, list(params.values()), limit)
    theirs = torch_train(optimizer, params, grads, before=clip)
    tx = getattr(fnopt, rule)(weight_decay=0.1, max_grad_norm=limit, fused=fused)
    assert distance(train(tx, start, grads, route)[0], theirs, start) <= 2e-6


@both_forms
def test_loss_scaling_matches_torch_fused(fused):
    start = normal(0, scale=0.02)
    theirs, ours = tensors(start), start
    optimizer, tx = torch.optim.AdamW(theirs.values(), fused=True), fnopt.adamw(fused=fused)
    state = tx.init(ours)
    for i, grads in enumerate(gradients(200, scale=1024.0)):
        overflow = i % 7 == 0
        if overflow:
            grads["a"][0] = np.inf
        optimizer.grad_scale, optimizer.found_inf = (
            torch.tensor(1024.0),
            torch.tensor(1.0 * overflow),
        )
        torch_train(optimizer, theirs, [grads])
        ours, state = by_step(tx, grads, ours, state, grad_scale=1024.0, found_inf=overflow)
    assert distance(ours, theirs, start) <= 2e-6
    assert int(state.count) == int(optimizer.state[theirs["a"]]["step"]) == 171


@pytest.mark.parametrize("named", [True, False], ids=["param_names", "names="])
@pytest.mark.parametrize("rule", TORCH)
def test_a_torch_state_dict_resumes(rule, named):
    start, grads = normal(0, scale=0.02), sparse_gradients("float32")
    params = tensors(start)
    listed = {name: (name, p) if named else p for name, p in params.items()}
    groups = [{"params": [listed["c"], listed["a"]]}, {"params": [listed["b"]], "lr": 2e-3}]
    optimizer = TORCH[rule](groups, lr=1e-3, weight_decay=0.1)
    # After two steps, b has no entry yet.
    ours = {k: p.numpy().copy() for k, p in torch_train(optimizer, params, grads[:2]).items()}
    names = None if named else ["c", "a", "b"]
    tx, state = fnopt.from_state_dict(optimizer.state_dict(), ours, names=names)
    assert (int(state.count), state.steps.tolist()) == (2, [2, 0, 2])
    theirs = torch_train(optimizer, params, grads[2:])
    assert distance(train(tx, ours, grads[2:], state=state)[0], theirs, start) <= 2e-6


@pytest.mark.parametrize(("rule", "options"), [MORE_CASES[i] for i in (0, 2, 4)], ids=str)
def test_adam_and_sgd_go_on_from_torch_and_back(rule, options):
    start, grads = normal(0, scale=0.02), sparse_gradients("float32")
    params, cls = tensors(start), getattr(torch.optim, RULES[rule].title)
    optimizer = cls(params.items(), lr=1e-3, **options)
    # After two steps, b has no entry yet, so SGD must not dampen its next gradient.
    ours = {k: p.numpy().copy() for k, p in torch_train(optimizer, params, grads[:2]).items()}
    tx, state = fnopt.from_state_dict(optimizer.state_dict(), ours)
    assert tx == getattr(fnopt, rule)(**options)
    ours, state = train(tx, ours, grads[2:100], state=state)

    back, saved = tensors(jax.device_get(ours)), tx.state_dict(state)
    saved["state"] = {name: tensors(jax.device_get(e)) for name, e in saved["state"].items()}
    for entry in saved["state"].values():
        entry["step"] = entry["step"].float()
    resumed = cls(back.values())
    resumed.load_state_dict(saved)
    theirs = torch_train(optimizer, params, grads[2:])
    assert distance(torch_train(resumed, back, grads[100:]), theirs, start) <= 2e-6


def test_a_schedule_for_torchs_sgd_needs_the_count():
    params = tensors(normal(0))
    optimizer = torch.optim.SGD(params.items(), momentum=0.9)
    torch_train(optimizer, params, gradients(3))
    saved, schedule = optimizer.state_dict(), lambda count: 1e-3 / (1 + count)
    saved["state"][1]["momentum_buffer"] = None  # As older versions had it.
    with pytest.raises(ValueError, match="saves no count.*count="):
        fnopt.from_state_dict(saved, normal(0), lr=schedule)
    with pytest.raises(ValueError, match="saves no count"):
        fnopt.sgd(schedule, momentum=0.9).load_state_dict(saved, normal(0))
    _, state = fnopt.from_state_dict(saved, normal(0), lr=schedule, count=3)
    assert (int(state.count), state.steps.tolist()) == (3, [3, 0, 3])


@pytest.mark.parametrize("stepped", [True, False])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RAdam", {}),
        ("NAdam", {}),
        ("RMSprop", {}),
        ("Adagrad", {}),
    ],
)
def test_other_algorithms_are_refused(name, options, stepped):
    start = normal(0)
    params = tensors(start)
    optimizer = getattr(torch.optim, name)(params.items(), **options)
    torch_train(optimizer, params, gradients(int(stepped)))
    with pytest.raises(ValueError, match="AdamW"):
        fnopt.from_state_dict(optimizer.state_dict(), start)


def test_adam_without_decay_is_adamw():
    start = normal(0)
    saved = torch.optim.Adam(tensors(start).items()).state_dict()
    assert fnopt.from_state_dict(saved, start)[0] == fnopt.adamw(weight_decay=0)


def test_torch_bfloat16_moments_are_widened():
    params = {"w": torch.ones(3, dtype=torch.bfloat16)}
    optimizer = torch.optim.AdamW(params.items())
    params["w"].grad = torch.ones_like(params["w"])
    optimizer.step()
    state = fnopt.adamw().load_state_dict(
        optimizer.state_dict(), {"w": jax.numpy.ones(3, "bfloat16")}
    )
    assert state.exp_avg["w"].dtype == "float32"
    assert state.exp_avg["w"].tolist() == optimizer.state[params["w"]]["exp_avg"].tolist()
