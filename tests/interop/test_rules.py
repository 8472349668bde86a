"""Each of PyTorch's optimizers steps here as it does there, through a map that stacks."""

import jax
import numpy as np
import pytest

import fnopt
from fnopt import interop
from tests.interop.saved_runs import tensors

torch = pytest.importorskip("torch")

# One is a Conv1D, so the two get different axes. The other is split into heads.
WEIGHTS = tensors({f"{i}.{name}.weight": (4, 16) for i in range(2) for name in ("dense", "conv")})
LIKE = tensors({"dense.kernel": (16, 2, 2, 2), "conv.kernel": (2, 4, 16)})
MAP = interop.ParamMap(
    WEIGHTS,
    LIKE,
    layouts={"*.dense.*": "linear", "*.conv.*": "same"},
    stack={"{i}.dense.*": ("dense.*", 1), "{i}.conv.*": "conv.*"},
)
OPTIMIZERS = {
    "adam": lambda named: torch.optim.Adam(named, 0.1, weight_decay=0.1),
    "sgd": lambda named: torch.optim.SGD(named, 0.1),
    "momentum": lambda named: torch.optim.SGD(named, 0.1, momentum=0.9, dampening=0.5),
    "muon": lambda named: torch.optim.Muon(named, 0.1),
}


def start(name, weights):
    named = {key: torch.tensor(x, requires_grad=True) for key, x in weights.items()}
    return named, OPTIMIZERS[name](named.items())


def gradients(step):
    rng = np.random.default_rng(step)
    return {name: rng.standard_normal(x.shape, np.float32) for name, x in WEIGHTS.items()}


def step_there(named, optimizer, step):
    for name, grad in gradients(step).items():
        named[name].grad = torch.tensor(grad)
    optimizer.step()
    return {name: x.detach().numpy().copy() for name, x in named.items()}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_there_and_back(tmp_path, name):
    # Muon iterates in bfloat16. The wrong axes would double its step, which is about 0.025.
    tolerance = 2e-3 if name == "muon" else 1e-6
    named, optimizer = start(name, WEIGHTS)
    params = MAP.params_from_torch(step_there(named, optimizer, 0), LIKE)
    tx, state = fnopt.from_state_dict(MAP.optimizer_from_torch(optimizer.state_dict()), params)
    params, state = jax.jit(tx.step)(MAP.params_from_torch(gradients(1), LIKE), params, state)
    step_there(named, optimizer, 1)

    resumed, fresh = start(name, MAP.params_to_torch(params))
    interop.write(
        tmp_path / "back", MAP.optimizer_to_torch(tx.state_dict(state), fresh.state_dict())
    )
    fresh.load_state_dict(torch.load(tmp_path / "back"))
    ours, theirs = fresh.state_dict(), optimizer.state_dict()
    assert ours["param_groups"] == theirs["param_groups"]
    assert jax.tree.structure(ours["state"]) == jax.tree.structure(theirs["state"])
    found, expected = step_there(resumed, fresh, 2), step_there(named, optimizer, 2)
    for key in WEIGHTS:
        np.testing.assert_allclose(found[key], expected[key], rtol=0, atol=tolerance)


def test_sgd_before_its_first_step_has_no_buffer():
    tx, like = fnopt.sgd(momentum=0.9), start("momentum", WEIGHTS)[1].state_dict()
    assert MAP.optimizer_to_torch(tx.state_dict(tx.init(LIKE)), like)["state"] == {}


def test_muons_axes_follow_the_layouts():
    saved = start("muon", WEIGHTS)[1].state_dict()
    groups = MAP.optimizer_from_torch(saved)["param_groups"]
    axes = {name: group["axes"] for group in groups for name in group["params"]}
    assert axes == {"dense.kernel": (0, (2, 3)), "conv.kernel": (2, 1)}
    tx = fnopt.muon(axes=(1, 2), groups=[fnopt.Group("dense.*", axes=(0, (-2, -1)))])
    with pytest.raises(ValueError, match=r"'conv.kernel' has axes=\(1, 2\) here"):
        MAP.optimizer_to_torch(tx.state_dict(tx.init(LIKE)), saved)


@pytest.mark.parametrize("option", ["fuse", "split"])
def test_muons_state_is_neither_fused_nor_split(option):
    parts, whole = tensors({"a": (2, 2), "b": (2, 2)}), tensors({"w": (2, 4)})
    weights, params = (parts, whole) if option == "fuse" else (whole, parts)
    mapping = interop.ParamMap(
        weights, params, layouts={"*": "same"}, **{option: {"w": ["a", "b"]}}
    )
    saved, tx = start("muon", weights)[1].state_dict(), fnopt.muon()
    with pytest.raises(
        ValueError, match="is fused, split or padded, and Muon steps each matrix as a whole"
    ):
        mapping.optimizer_from_torch(saved)
    with pytest.raises(ValueError, match="Muon steps each matrix as a whole"):
        mapping.optimizer_to_torch(tx.state_dict(tx.init(params)), saved)
