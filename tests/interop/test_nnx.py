import jax
import numpy as np
import optax
import pytest

from fnopt import interop

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


def test_the_state_of_an_nnx_optimizer_keeps_its_boxes():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer, params = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param), nnx.state(model)
    optimizer.update(model, params)
    saved = interop.from_optax(optimizer.opt_state, params, algorithm="adam")
    back = interop.to_optax(saved, optimizer.opt_state)
    jax.tree.map(np.testing.assert_array_equal, back, optimizer.opt_state)


def test_a_convolutional_model_computes_the_same(tmp_path):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 3, 3), torch.nn.LayerNorm(3), torch.nn.Linear(3, 3)
    torch.save(torch.nn.Sequential(*layers).state_dict(), tmp_path / "model.pt")
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Conv(3, 3, (3, 3), padding="VALID", rngs=rngs),
        nnx.LayerNorm(3, epsilon=1e-5, rngs=rngs),
        nnx.Linear(3, 3, rngs=rngs),
    )
    weights, params = interop.read(tmp_path / "model.pt"), nnx.state(model, nnx.Param)
    layouts = {"0.weight": "conv", "2.weight": "linear"}
    mapping = interop.ParamMap(weights, params, rename={"*": "layers.*"}, layouts=layouts)
    nnx.update(model, mapping.params_from_torch(weights, params))

    x = torch.randn(1, 3, 5, 5)
    expected = layers[2](layers[1](layers[0](x).permute(0, 2, 3, 1))).detach()
    np.testing.assert_allclose(model(x.permute(0, 2, 3, 1).numpy()), expected, atol=1e-5)

    interop.write(tmp_path / "state.pt", nnx.state(model))
    kernel = torch.load(tmp_path / "state.pt")["layers"][2]["kernel"]
    assert torch.equal(kernel, layers[2].weight.T)
