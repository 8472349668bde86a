"""The kernel equals the XLA form, and runs exactly where it should."""

import importlib.util
import itertools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnopt
from fnopt.optim.backends import _kernel
from tests.helpers import assert_close, assert_same_bits
from tests.optim.helpers import arrays, both_rules, by_step, by_update, gradients, normal, train

# Empty, shorter than a vector, with a tail, and several blocks for the thread pool.
SHAPES = {"empty": (0, 3), "one": (), "short": (7,), "odd": (33, 31), "long": (3, 70_001)}
RULES = {
    "adamw": fnopt.adamw,
    "amsgrad": lambda **options: fnopt.adamw(amsgrad=True, **options),
    "adamax": fnopt.adamax,
}


@pytest.fixture(params=_kernel.kernel_status().instruction_sets)
def instruction_set(request, monkeypatch):
    status = _kernel.kernel_status()._replace(instruction_sets=(request.param,))
    monkeypatch.setattr(_kernel, "kernel_status", lambda: status)
    jax.clear_caches()
    yield request.param
    jax.clear_caches()


def lowered(tx, **jit_options):
    params = arrays(0, shapes={"w": (8, 4)})
    return jax.jit(tx.step, **jit_options).trace(params, params, tx.init(params))


def test_the_kernel_is_built():
    assert "portable" in _kernel.kernel_status().instruction_sets


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
@pytest.mark.slow
def test_kernel_equals_xla_in_every_dtype(rule, instruction_set, x64):
    pairs = list(itertools.product(["bfloat16", "float16", "float32", "float64"], repeat=2))
    pairs += [("complex64",) * 2, ("complex128",) * 2]
    params = {f"{p}/{g}": arrays(0, p, shapes={"w": (1029,)}) for p, g in pairs}
    grads = [{f"{p}/{g}": normal(i, g, shapes={"w": (1029,)}) for p, g in pairs} for i in (1, 2)]
    options = {"lr": 0.1, "weight_decay": 0.1, "maximize": True, "max_grad_norm": 50.0}
    kernel, xla = (train(rule(fused=fused, **options), params, grads) for fused in (True, False))
    for a, b in zip(*map(jax.tree.leaves, (kernel, xla)), strict=True):
        # A 16-bit weight may land on the other side of a rounding boundary.
        assert_close(a, b, float(jnp.finfo(a.dtype).eps) if a.itemsize == 2 else 1e-6)
        assert a.itemsize > 2 or np.mean(a != b) < 0.01


@pytest.mark.parametrize(
    ("name", "route"), [("adamw", by_step), ("amsgrad", by_update), ("adamax", by_step)]
)
def test_kernel_equals_xla_in_every_size(name, route):
    rule = RULES[name]
    shapes = SHAPES | {f"small{i}": (i % 3 + 1,) for i in range(_kernel._LEAVES_PER_CALL)}
    params, grads = arrays(0, shapes=shapes), gradients(3, shapes=shapes)
    kernel, xla = (train(rule(fused=fused), params, grads, route) for fused in (True, False))
    assert_close(kernel, xla)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_16_bit_value_is_read_and_rounded_exactly(dtype, instruction_set):
    weights = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
    wide = weights.astype(np.float32)
    # XLA flushes float32's subnormals, which bfloat16 shares.
    weights = weights[~(np.abs(wide) < 2.0**-120) | (wide == 0)]
    zeros = np.zeros(weights.shape, np.float32)
    for decay in (0.0, 0.25, 2.0**-9, 2.0**-12, 2.5):
        tx = fnopt.adamw(1.0, weight_decay=decay, fused=True, rounding="nearest")
        ours, _ = train(tx, weights, [zeros])
        with np.errstate(all="ignore"):
            expected = (weights.astype(np.float32) * np.float32(1 - decay)).astype(dtype)
        np.testing.assert_array_equal(np.asarray(ours, np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_nan_reaches_every_moment(rule):
    _, state = train(rule(fused=True), jnp.ones(20), [jnp.full(20, jnp.nan), jnp.ones(20)])
    assert all(jnp.isnan(moment).all() for moment in jax.tree.leaves(state[2:]))


@both_rules
def test_shared_operands_are_not_overwritten(rule):
    """XLA merges the zeros of a fresh state, and here a gradient is a parameter as well."""

    def run(fused, x):
        tx, params = rule(0.1, fused=fused), {"a": x, "b": x, "c": 2 * x}
        return tx.step({"a": params["c"], "b": x, "c": x}, params, tx.init(params))

    jitted = jax.jit(run, static_argnums=0)
    assert_close(jitted(True, jnp.arange(100.0)), jitted(False, jnp.arange(100.0)))


@both_rules
def test_a_donated_step_calls_the_kernel_in_place(rule):
    tx, params = rule(), {"w": jnp.ones(2**18)}
    state = tx.init(params)
    step = jax.jit(tx.step, donate_argnums=(1, 2)).lower(params, params, state).compile()
    assert f'"fnopt_step_{_kernel.kernel_status().instruction_sets[0]}"' in step.as_text()
    assert step.memory_analysis().temp_size_in_bytes < 2**12

    def addresses(params, state):
        return [x.unsafe_buffer_pointer() for x in jax.tree.leaves((params, state[2:]))]

    before = addresses(params, state)
    assert addresses(*step({"w": jnp.ones(2**18)}, params, state)) == before


def test_fused_false_never_calls_the_kernel():
    assert "fnopt_" not in lowered(fnopt.adamw(fused=False, max_grad_norm=1.0)).lower().as_text()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_the_xla_form(platform):
    text = lowered(fnopt.adamw()).lower(lowering_platforms=(platform,)).as_text()
    assert "custom_call" not in text
    with pytest.raises(ValueError, match=f"fused=True.*compiled for {platform}"):
        lowered(fnopt.adamw(fused=True)).lower(lowering_platforms=(platform,))


def test_on_a_gpu_each_dozen_leaves_gets_scalars_of_its_own():
    """XLA merges the leaves that share them into one kernel. `make accelerators` counts those."""
    tx, params = fnopt.adamw(), {f"w{i}": jax.ShapeDtypeStruct((2,), "float32") for i in range(25)}
    traced = jax.jit(tx.step).trace(params, params, jax.eval_shape(tx.init, params))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert re.findall(r"optimization_barrier \S+ : tensor<(\d+)x2xf32>", text) == [
        "25",
        "12",
        "12",
        "1",
    ]


def test_sharded_arrays_are_never_gathered():
    mesh = jax.sharding.Mesh(jax.devices()[:4], "x")
    split, whole = jax.NamedSharding(mesh, jax.P("x")), jax.NamedSharding(mesh, jax.P())
    shardings = split, split, fnopt.AdamWState(whole, whole, split, split, None)
    text = lowered(fnopt.adamw(), in_shardings=shardings).lower().compile().as_text()
    assert "fnopt_step" not in text
    assert "all-gather" not in text
    with pytest.raises(ValueError, match="fused=True.*several devices"):
        lowered(fnopt.adamw(fused=True), in_shardings=shardings).lower()


@pytest.mark.parametrize(
    ("transform", "reason"), [(jax.vmap, "vmap"), (jax.jacfwd, "differentiated")]
)
def test_fused_true_raises_under_transformations(transform, reason):
    with pytest.raises(ValueError, match=f"fused=True.*{reason}"):
        transform(lambda p: train(fnopt.adamw(fused=True), p, [p])[0])(jnp.ones(3))


def test_without_the_extension(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if "_native" in name else find_spec(name)
    )
    monkeypatch.setattr(_kernel, "kernel_status", _kernel.kernel_status.__wrapped__)
    params = arrays(0, shapes={"only here": (3,)})
    expected = train(fnopt.adamw(fused=False), params, [params])
    assert_same_bits(train(fnopt.adamw(), params, [params]), expected)
    with pytest.raises(ValueError, match="without a C\\+\\+ compiler"):
        train(fnopt.adamw(fused=True), params, [params])


REFUSED = """
import ctypes, jax, fnopt.optim._native as native
from fnopt.optim.backends import kernel_status

# A handler that reports no version of the FFI, which XLA refuses as it would one that is too old.
handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda frame: None)
native.handlers = lambda: {"portable": {"step": jax.ffi.pycapsule(handler)}}
print(kernel_status())  # Before the backend has started.

import fnopt
optimizer = fnopt.NamedOptimizer({"a": 1.0, "b": 1.0}, lr=0.5, weight_decay=0, max_grad_norm=1.0)
optimizer.step(optimizer.params)
print(round(float(optimizer.params["a"]), 4))
"""


def test_a_kernel_that_xla_refuses_leaves_the_xla_form():
    *status, stepped = subprocess.check_output([sys.executable, "-c", REFUSED], text=True).split()
    assert "instruction_sets=()," in status[0]
    assert "cannot load it" in " ".join(status)
    assert stepped == "0.5"
