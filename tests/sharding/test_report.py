import inspect

import jax
import jax.numpy as jnp
import pytest

from fnopt import sharding
from tests.helpers import make_mesh
from tests.sharding import counted


@pytest.mark.parametrize("name", counted.PROGRAMS)
def test_traffic_that_was_counted_by_hand(name):
    report, expected = counted.measure(name, jax.devices()[:4])
    assert report.sent_bytes == expected
    assert report.unknown_loops == (name == "a loop of unknown length")
    assert ("depends on the data" in str(report)) == bool(report.unknown_loops)


def test_the_table_tells_weights_from_activations_and_names_their_lines():
    mesh = make_mesh(x=4)
    plan = sharding.plan({"w": jnp.ones((3, 8, 16))}, mesh, min_size=0)

    def step(params, h):
        total = jax.lax.map(lambda w: (h @ plan.gather(w, "w")).sum(1), params["w"])
        return total, jax.lax.with_sharding_constraint(jnp.sin(h), jax.NamedSharding(mesh, jax.P()))

    h = jax.ShapeDtypeStruct((20, 8), "f4", sharding=jax.NamedSharding(mesh, jax.P("x")))
    compiled, line = (
        jax.jit(step).lower(plan.abstract, h).compile(),
        inspect.getsourcelines(step)[1],
    )
    report = sharding.report(compiled)
    assert report.collectives == (
        ("all-gather", "f32", (8, 16), 3, 3 * 384, f"test_report.py:{line + 1}", True),
        ("all-gather", "f32", (20, 8), 1, 480, f"test_report.py:{line + 2}", False),
    )
    assert report.scratch_bytes == compiled.memory_analysis().temp_size_in_bytes > 0
    assert ["ACTIVATIONS" in row for row in str(report).splitlines()[2:]] == [False, True]
    assert "ACTIVATIONS" in report._repr_html_()


def test_a_step_that_nnx_compiled():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layer = nnx.eval_shape(lambda: nnx.Linear(8, 16, use_bias=False, rngs=nnx.Rngs(0)))
    plan = sharding.plan(layer, make_mesh(x=4), min_size=0)
    step = nnx.jit(lambda layer: plan.gather(layer).kernel[...])
    (sent,) = sharding.report(step.lower(plan.abstract).compile()).collectives
    assert (sent.kind, sent.shape, sent.has_weight_shape) == ("all-gather", (8, 16), True)
    with pytest.raises(TypeError, match="got a Lowered"):
        sharding.report(step.lower(plan.abstract))


def test_one_device_sends_nothing_and_a_function_is_no_program():
    assert sharding.report(jax.jit(lambda: jnp.ones(3)).lower().compile()).collectives == ()
    with pytest.raises(TypeError, match=r"compile\(\), but it got a Lowered"):
        sharding.report(jax.jit(jnp.sin).lower(1.0))
