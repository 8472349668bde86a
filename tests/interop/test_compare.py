import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnopt import interop

torch = pytest.importorskip("torch")
X = np.random.default_rng(0).standard_normal((5, 8), "f4")


@pytest.fixture
def model():
    torch.manual_seed(0)
    blocks = (torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()) for _ in range(3))
    return torch.nn.Sequential(*blocks).eval()


def linen(kernels, biases):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.tanh(nn.Dense(8, name="fc")(x)), None

    stack = nn.scan(nn.remat(Block), variable_axes={"params": 0}, length=3)()
    variables = {"params": {"fc": {"kernel": kernels, "bias": biases}}}
    return jax.jit(lambda x: stack.apply(variables, x, None)[0])


def nnx_module(kernels, biases):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Stack(nnx.Module):
        def __init__(self):
            self.layers = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
            self.layers.kernel, self.layers.bias = nnx.Param(kernels), nnx.Param(biases)

        @nnx.jit
        def __call__(self, x):
            scan = nnx.scan(lambda x, fc: jnp.tanh(fc(x)), out_axes=nnx.Carry)
            return scan(x, self.layers)

    return Stack()


def equinox(kernels, biases):
    blank = eqx.nn.Linear(8, 8, key=jax.random.key(0))
    pairs = zip(kernels.mT, biases, strict=True)
    linears = (eqx.tree_at(lambda fc: (fc.weight, fc.bias), blank, pair) for pair in pairs)
    layers = [layer for fc in linears for layer in (fc, eqx.nn.Lambda(jnp.tanh))]
    return eqx.filter_jit(eqx.filter_vmap(eqx.nn.Sequential(layers)))


def reversed_scan(kernels, biases):
    def layer(x, w):
        x = jax.lax.cond(x.sum() < 1e9, lambda: jnp.tanh(x @ w[0] + w[1][None]), lambda: x)
        return x, x

    return lambda x: jax.lax.scan(layer, x, (kernels[::-1], biases[::-1]), reverse=True)[1][0]


@pytest.mark.parametrize("port", [linen, nnx_module, equinox, reversed_scan])
def test_any_function_is_followed_into_its_layers(port, model):
    kernels = jnp.stack([block[0].weight.detach().numpy().T for block in model])
    biases = jnp.stack([block[0].bias.detach().numpy() for block in model])
    right = interop.compare(model, port(kernels, biases), X)
    assert (right.first, right.error < 1e-5, "agree" in str(right)) == (None, True, True)
    wrong = interop.compare(model, port(kernels.at[1].set(kernels[1].T), biases), torch.tensor(X))
    assert (wrong.first, wrong.error > 0.01) == ("1.0", True)
    last, first = (row.split("  ") for row in str(wrong).splitlines()[2:])
    assert [cell.strip() for cell in last if cell][:2] == ["last match", "0"]
    assert first[-1] == "1.0.weight (8, 8), 1.0.bias (8,)"
    assert not any(module._forward_hooks for module in model.modules())


def test_a_projection_that_only_pytorch_fuses_is_not_blamed():
    class Gated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.both, self.out = torch.nn.Linear(8, 12, False), torch.nn.Linear(6, 3, False)

        def forward(self, x):
            gate, up = self.both(x).chunk(2, -1)
            return self.out(gate.tanh() * up)

    model = Gated().eval()
    (gate, up), out = (
        np.split(model.both.weight.detach().numpy(), 2),
        model.out.weight.detach().numpy(),
    )
    assert (
        interop.compare(model, lambda x: jnp.sin(x @ gate.T) * (x @ up.T) @ out.T, X).first == "out"
    )


def test_channels_last_is_no_fault_and_permuted_results_are_one():
    model, x = (
        torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2, bias=False)).eval(),
        X.reshape(1, 2, 4, 5),
    )
    kernel = model[0].weight.detach().numpy()

    def port(x):
        return jax.lax.conv_general_dilated(
            x, kernel, (1, 1), "VALID", None, None, ("NCHW", "OIHW", "NHWC")
        )

    assert interop.compare(model, port, x).first is None
    assert interop.compare(model, lambda x: port(x)[..., ::-1], x).first == "(output)"
    assert interop.compare(model, lambda x: port(x * jnp.nan), x).first == "0"
    assert interop.compare(model, lambda x: port(x * 1.01), x, tolerance=0.02).first is None


def test_bad_input_is_named(model):
    with pytest.raises(TypeError, match="PyTorch module comes first"):
        interop.compare(jnp.sin, model, X)
    with pytest.raises(ValueError, match=r"shape \(5, 8\), but the JAX function returns \[\(\)\]"):
        interop.compare(model, jnp.sum, X)
    model[1].train()
    with pytest.raises(ValueError, match=r"1 is in training mode.*\.eval\(\)"):
        interop.compare(model, jnp.sin, X)
