"""Checks of the step and of checkpoints. Each returns what it measured, or raises.

A step on the device, jitted and donated, is compared with the same step on the CPU, which runs
one operation at a time and in float64 where the mode allows. Both start each step from the device's
last state, so errors do not add up, and each limit follows from the rounding in a single step.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnopt

# More like leaves than one GPU kernel takes, and sizes that end in a part of a vector or a block.
LARGE = {f"w{i}": (192, 768) for i in range(14)} | {"odd": (1031, 517), "bias": (7,)}
SMALL = {"w0": (48, 192), "w1": (48, 192), "bias": (7,)}

# The gradients' size at each step. The small one is not clipped, and lets AMSGrad's maximum lead.
GRADIENT_SIZES = 0.02, 1e-4, 0.05, 0.02
LOSS_SCALE, OVERFLOWING_STEP = 1024.0, 2

LIMITS = {
    # Of a leaf's largest value. A step rounds about 20 times by 6e-8, and a GPU's division, root
    # and exponential are a few times less exact. A lost weight decay or a 16-bit product is 5e-4.
    "float32 error": 1e-5,
    # The same for bfloat16, where that error can tip a rounding over to the next value.
    "bfloat16 error": 2**-7,
    # The share of a leaf's roundings that it tips, which is a few in 2**16. Other noise, or none,
    # would change a quarter of them or more.
    "rounded otherwise": 1e-3,
    # Of the change, in the Frobenius norm. The iteration magnifies each tipped bfloat16 rounding:
    # rescaling its input, which changes only those, moves it by 2%. One iteration less is 30%.
    "Muon's error": 0.05,
}


def through_step(tx, **options):
    return lambda grads, carry: tx.step(grads, *carry, **options)


def through_update(tx):
    def step(grads, carry):
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return step


class Case(NamedTuple):
    rule: str
    settings: dict
    dtype: str = "float32"
    route: Callable = through_step
    scales_loss: bool = False
    sharded: bool = False
    offload: bool = False

    def optimizer(self):
        # At this rate a step is nearly as large as a weight, so no error of it hides in the sum.
        return getattr(fnopt, self.rule)(0.01, weight_decay=0.1, **self.settings)


# Where Adam's weight decay cancels a gradient, the usual eps would magnify the rounding of the sum.
COUPLED = {"eps": 1e-4}
BFLOAT16, INT8 = ({"state_dtype": x, "rounding": "stochastic"} for x in ("bfloat16", "int8"))
CLIPPED = {"max_grad_norm": 1.0}
CASES = {
    "adamw": Case("adamw", {}),
    "amsgrad": Case("adamw", {"amsgrad": True}),
    "adam": Case("adam", COUPLED),
    "adamax": Case("adamax", COUPLED),
    "sgd": Case("sgd", {"momentum": 0.9, "nesterov": True}),
    "muon": Case("muon", {}),
    "bfloat16 moments": Case("adamw", {"state_dtype": "bfloat16", "rounding": "nearest"}),
    "stochastic rounding": Case("adamw", BFLOAT16, "bfloat16"),
    "int8 moments": Case("adamw", INT8, "bfloat16"),
    "clipping": Case("adamw", CLIPPED),
    "loss scaling, one step skipped": Case("adamw", {}, scales_loss=True),
    "update": Case("adamw", {}, route=through_update),
    "sharded, clipping": Case("adamw", CLIPPED, sharded=True),
    "sharded, int8 moments": Case("adamw", INT8, "bfloat16", sharded=True),
    "sharded, muon": Case("muon", {}, sharded=True),
    "offload": Case("adamw", {}, offload=True),
    "offload, update": Case("adamw", {}, route=through_update, offload=True),
    "offload, sharded": Case("adamw", CLIPPED, sharded=True, offload=True),
}
SAVED = {
    "float32": CASES["adamw"],
    "sharded int8": CASES["sharded, int8 moments"],
    "offloaded": CASES["offload"],
}


class WrongResult(Exception):
    pass


def describe_device():
    devices = jax.devices()
    return f"{len(devices)} x {devices[0].device_kind}, JAX {jax.__version__}"


def steps(case, shapes):
    """Takes some steps, and compares each with the CPU's."""
    if case.rule == "muon":
        shapes = {name: shape for name, shape in shapes.items() if len(shape) == 2}
    tx, rng, worst = case.optimizer(), np.random.default_rng(0), {}
    carry = start(case, draw(rng, shapes, 0.02, case.dtype))
    options = {"grad_scale": LOSS_SCALE, "found_inf": "auto"} if case.scales_loss else {}
    step, places = jax.jit(case.route(tx, **options), donate_argnums=1), places_of(carry)
    for number, size in enumerate(GRADIENT_SIZES):
        grads = draw(rng, shapes, size * options.get("grad_scale", 1), case.dtype)
        if overflows := case.scales_loss and number == OVERFLOWING_STEP:
            grads["w1"][-1, -1] = np.inf
        before = on_host(carry)
        carry = step(jax.device_put(grads, places[0]), carry)
        require_places(carry, places)
        if overflows:
            require_same_bits(carry, before, "a skipped step")
            continue
        expected = on_cpu(case, grads, before, options)
        for name, leaves in by_name(before, on_host(carry), expected):
            is_muons = case.rule == "muon" and name.startswith("params.")
            for measure, error in errors(*leaves, is_muons).items():
                if not error <= (limit := LIMITS.get(measure, 0)):
                    found = f"{measure} {error:.1e}, over {limit:.1e}"
                    raise WrongResult(f"{name} after step {number + 1}: {found}")
                worst[measure] = max(error, worst.get(measure, 0))
    found = [f"{m} {worst[m]:.1e} (limit {LIMITS[m]:.1e})" for m in LIMITS if m in worst]
    return ", ".join(found + ["moments in pinned_host"] * case.offload)


def round_trip(case, shapes, path):
    """Saves in the background, while a donated step overwrites what is being saved."""
    from fnopt import checkpoint

    rng = np.random.default_rng(0)
    carry = start(case, draw(rng, shapes, 0.02, case.dtype))
    places, step = places_of(carry), jax.jit(through_step(case.optimizer()), donate_argnums=1)
    grads = jax.device_put(draw(rng, shapes, 0.02, case.dtype), places[0])
    carry = step(grads, carry)
    saved = on_host(carry)
    pending = checkpoint.save_async(path, carry)
    carry = step(grads, carry)
    pending.result()
    loaded = checkpoint.load(path, carry)
    require_places(loaded, places)
    require_same_bits(loaded, saved, "a save and a load")
    require_same_bits(step(grads, loaded), on_host(carry), "resuming")
    return "the same bits in the same places, and the same next step"


def draw(rng, shapes, size, dtype):
    return {n: (size * rng.standard_normal(s, np.float32)).astype(dtype) for n, s in shapes.items()}


def start(case, params):
    """The parameters and a new state: on the first device, or sharded over all."""
    if case.sharded:
        plan = fnopt.sharding.plan(params, jax.sharding.Mesh(jax.devices(), "x"), min_size=0)
        params = fnopt.sharding.fully_shard(params, plan)
    else:
        params = jax.device_put(jax.tree.map(jnp.array, params), jax.devices()[0])
    if not case.sharded and not case.offload:
        return params, jax.device_put(case.optimizer().init(params), jax.devices()[0])
    state = fnopt.sharding.init_optimizer(case.optimizer(), params, offload=case.offload)
    if case.offload:
        kinds = {x.sharding.memory_kind for x in jax.tree.leaves((state.exp_avg, state.exp_avg_sq))}
        if kinds != {"pinned_host"}:
            raise WrongResult(f"offloaded moments start in {', '.join(sorted(kinds))} memory")
    return params, state


def on_cpu(case, grads, carry, options):
    """Without jit nothing is fused, so this differs from the step even if the device is a CPU."""
    wide = "state_dtype" not in case.settings
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(wide), jax.disable_jit():
        grads, carry = jax.tree.map(
            lambda x: jnp.array(x, np.float64 if wide and x.dtype == np.float32 else x.dtype),
            (grads, carry),
        )
        return on_host(case.optimizer().step(grads, *carry, **options))


def errors(before, found, expected, is_muons):
    """How far one leaf is off, by each measure for its dtype. A NaN gives a NaN."""
    dtype = found.dtype
    if dtype != before.dtype:
        raise WrongResult(f"a step turned {before.dtype} into {dtype}")
    before, found, expected = (x.astype(np.float64) for x in (before, found, expected))
    if is_muons:
        return {
            "Muon's error": np.linalg.norm(found - expected) / np.linalg.norm(expected - before)
        }
    if dtype == np.int32:
        return {"error in a count": np.abs(found - expected).max()}
    distance, measures = np.abs(found - expected) / np.abs(expected).max(), {}
    if jnp.issubdtype(dtype, jnp.floating):
        measures[f"{dtype} error"] = distance.max()
    if dtype.itemsize < 4:
        # A sum that cancels leaves only float32's error, which is not the rounding's doing.
        # And however small the leaf, two of its roundings may tip.
        tipped = np.sum(distance > LIMITS["float32 error"])
        measures["rounded otherwise"] = tipped / max(found.size, 2000)
    return measures


def on_host(tree):
    """Copies, since on a CPU a view would keep its buffer from being donated."""
    return jax.tree.map(np.array, tree)


def places_of(tree):
    return jax.tree.map(lambda x: x.sharding, tree)


def by_name(*carries):
    """Yields the name of each leaf, and that leaf of each pair of parameters and state."""
    flat = [fnopt.tree.flatten({"params": params, "state": state}) for params, state in carries]
    return ((name, [leaves[name] for leaves in flat]) for name in flat[0])


def require_places(carry, places):
    for name, (x, place) in by_name(carry, places):
        if x.sharding.memory_kind != place.memory_kind:
            raise WrongResult(f"{name} went from {place.memory_kind} to {x.sharding.memory_kind}")
        if not x.sharding.is_equivalent_to(place, x.ndim):
            raise WrongResult(f"{name} went from {place} to {x.sharding}")


def require_same_bits(carry, expected, cause):
    for name, (x, y) in by_name(on_host(carry), expected):
        if x.dtype != y.dtype or x.tobytes() != y.tobytes():
            raise WrongResult(f"{cause} changed {name}")
