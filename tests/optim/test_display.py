import jax.numpy as jnp
import optax
import pytest

import fnopt

NAME = "<b>\x1b[31m"
GROUPS = [fnopt.Group(NAME, weight_decay=0.25), fnopt.Group("embed", frozen=True)]
TX = fnopt.adamw(optax.constant_schedule(0.1), groups=GROUPS, max_grad_norm=2.0)


def named():
    params = {NAME: jnp.ones(2), "embed": jnp.ones(2), "w": jnp.ones(2)}
    return fnopt.NamedOptimizer(params, lr=lambda _: 0.1, groups=GROUPS, max_grad_norm=2.0)


@pytest.mark.parametrize("make", [lambda: TX, lambda: fnopt.chain(optax.clip(1.0), TX), named])
def test_a_notebook_shows_each_group_with_names_as_text(make):
    html = make()._repr_html_()
    assert html.count("<tr>") == 4
    assert all(text in html for text in ("&lt;b&gt;", "0.25", "frozen", "schedule", "norm=2.0"))
    assert "<b>" not in html
    assert "\x1b" not in html + repr(make())


def test_the_table_follows_edits_and_steps():
    optimizer = named()
    optimizer.step(optimizer.params)
    optimizer.param_groups[1]["lr"] = 0.125
    assert "at step 1" in repr(optimizer)
    assert "0.125" in repr(optimizer).splitlines()[3]
