"""`read_run` on small checkpoints in the frameworks' layouts."""

import itertools
import json
import random
import shutil

import jax
import numpy as np
import optax
import pytest

import fnopt
from fnopt import interop
from fnopt.cli import main
from fnopt.interop.runs import _order
from tests.helpers import make_mesh
from tests.interop.helpers import assert_same, flip_a_bit
from tests.interop.saved_runs import GROUPS, WEIGHTS, lightning_run, optimizer, tensors, trainer_run

NO_CLIPPING = {"max_grad_norm": None}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.ckpt"


def loaded(weights):
    return {name: np.asarray(x) for name, x in weights.items()}


def rates(tx, state, *counts):
    dicts = (tx.state_dict(state._replace(count=np.int32(count))) for count in counts)
    return [pytest.approx(saved["param_groups"][0]["lr"]) for saved in dicts]


def assert_moments_are_weights(run, **overrides):
    params, _, state = run.resume(**overrides)
    for name, moment in fnopt.tree.flatten(state.exp_avg).items():
        np.testing.assert_array_equal(moment, params[name])
    return params


@pytest.mark.parametrize("skipped", [0, 2])
def test_trainer_there_and_back(tmp_path, skipped):
    folder = trainer_run(tmp_path / "there", skipped=skipped)
    (folder / "extra").mkdir()
    (folder / "extra" / "notes.txt").write_text("kept")
    run = interop.read_run(folder, names=GROUPS)
    assert_same(loaded(run.weights), WEIGHTS)
    params, tx, state = run.resume()
    assert (run.step, state.count, state.steps[0]) == (10, 10, 10 - skipped)
    assert "max_grad_norm=1.0" in repr(tx)
    assert rates(tx, state, 10, 15) == [0.5 + skipped / 20, 0.25 + skipped / 20]

    params, state = tx.step(params, params, state)
    run.write(back := tmp_path / "back", params, tx, state)
    assert (back / "extra" / "notes.txt").read_text() == "kept"
    assert interop.read(back / "scheduler.pt")["last_epoch"] == 11 - skipped
    assert json.loads((back / "trainer_state.json").read_text())["epoch"] == 2.75
    assert "param_names" not in interop.read(back / "optimizer.pt")["param_groups"][0]
    again = interop.read_run(back, names=GROUPS).resume()
    assert again[1] == tx
    jax.tree.map(np.testing.assert_array_equal, (again[0], again[2]), (params, state))


def test_writing_over_the_runs_own_checkpoint(tmp_path):
    run, other = (interop.read_run(f, names=GROUPS) for f in [trainer_run(tmp_path / "run")] * 2)
    params, tx, state = run.resume()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        run.write(tmp_path / "run", params, tx, state)
    with pytest.raises(ValueError, match="within the run's own"):
        run.write(tmp_path / "run" / "inner", params, tx, state)
    with pytest.raises(ValueError, match="at step 0, before the run's 10"):
        run.write(tmp_path / "new", params, tx, tx.init(params))
    for step in (11, 12):
        params, state = tx.step(params, params, state)
        run.write(tmp_path / "run", params, tx, state, overwrite=True)
        assert run.step == interop.read(tmp_path / "run" / "scheduler.pt")["last_epoch"] == step
        np.testing.assert_array_equal(run.weights["h.0.bias"], params["h.0.bias"])
    with pytest.raises(ValueError, match="changed since"):
        other.resume()
    with pytest.raises(ValueError, match="changed since `read_run` opened it"):
        other.write(tmp_path / "new", params, tx, state)


def test_an_output_dir_is_never_replaced(tmp_path):
    run = interop.read_run(folder := trainer_run(tmp_path / "out" / "checkpoint-10"), names=GROUPS)
    resumed = run.resume()
    # As `Trainer.save_model` and `save_state` leave it, with and without checkpoints.
    for out in (tmp_path / "out", tmp_path / "final"):
        shutil.copytree(folder, out, ignore=lambda *_: ["optimizer.pt"], dirs_exist_ok=True)
    trainer_run(trainer_run(tmp_path / "reused") / "checkpoint-20")
    before = set(tmp_path.rglob("*"))
    for name, overwrite in itertools.product(("out", "final", "reused"), (False, True)):
        with pytest.raises(FileExistsError, match="is no Trainer checkpoint"):
            run.write(tmp_path / name, *resumed, overwrite=overwrite)
    assert set(tmp_path.rglob("*")) == before


def test_a_finished_run_has_no_schedule_left(tmp_path):
    folder = trainer_run(tmp_path, optimizer(lr=0.0, initial_lr=1.0))
    (folder / "trainer_state.json").write_text('{"global_step": 10, "max_steps": 10}')
    run = interop.read_run(folder, names=GROUPS)
    with pytest.raises(ValueError, match="schedule ended at step 10. Pass lr="):
        run.resume()
    assert rates(*run.resume(lr=0.1)[1:], 15) == [0.1]


def test_wrong_calls_say_what_to_pass(tmp_path):
    folder, back = trainer_run(tmp_path / "checkpoint-10"), tmp_path / "back"
    with pytest.raises(FileNotFoundError, match="-9: It does not exist.*has 'checkpoint-10'"):
        interop.read_run(tmp_path / "checkpoint-9")
    run, other = (interop.read_run(folder, names=GROUPS) for _ in range(2))
    like = tensors({"h.weight": (2, 4, 8), "h.bias": (2, 4)})
    mapping = interop.ParamMap(run.weights, like, stack={"h.{i}.*": "h.*"})
    params, tx, state = run.resume(like, mapping=mapping)
    for call, cause in [
        (lambda: run.resume(like), "pass mapping=interop.ParamMap.*Try adding stack="),
        (lambda: other.write(back, params, tx, state), "pass mapping=interop.ParamMap"),
        (lambda: run.resume(mapping), r"call `resume\(like, mapping=mapping\)`"),
        (lambda: run.resume(like, mapping={"h.*": "*"}), "must be a ParamMap"),
        (lambda: run.write(back, params, state, tx), "`tx` must be an fnopt optimizer"),
        (lambda: run.resume(learning_rate=0.1), "learning_rate"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            call()
    run.write(back, params, tx, state)  # A `resume` that failed has left the mapping alone.
    assert_same(interop.read(back), WEIGHTS)


def test_what_the_map_ignores_goes_back_as_it_was(tmp_path):
    run = interop.read_run(trainer_run(tmp_path / "there"), names=GROUPS)
    like = {"kernel": jax.ShapeDtypeStruct((2, 8, 4), "f4")}
    options = {"layouts": {"*.weight": "linear"}, "stack": {"h.{i}.*": "*"}, "ignore": "*.bias"}
    mapping = interop.ParamMap(run.weights, like, **options)
    with pytest.raises(TypeError, match="needs `like`"):
        run.resume(mapping=mapping)
    with pytest.warns(UserWarning, match="ignored 'h.0.bias', 'h.1.bias' is dropped"):
        params, tx, state = run.resume(like, mapping=mapping)
    run.write(tmp_path / "back", params, tx, state)
    for name in ("model.safetensors", "optimizer.pt"):
        assert_same(*(interop.read(tmp_path / folder / name) for folder in ("back", "there")))


def test_writing_leaves_no_host_copies(tmp_path):
    weights = tensors({f"{i}.w": (256, 256) for i in range(2)})
    run = interop.read_run(lightning_run(tmp_path / "a", optimizer(weights, [weights]), weights))
    sharding = jax.NamedSharding(jax.make_mesh((8,), ("x",)), jax.P(None, "x"))
    like = {"w": jax.ShapeDtypeStruct((2, 256, 256), "f4", sharding=sharding)}
    mapping = interop.ParamMap(run.weights, like, stack={"{i}.*": "*"})
    params, tx, state = run.resume(like, mapping=mapping, **NO_CLIPPING)
    run.write(tmp_path / "b", params, tx, state, mapping=mapping)
    interop.write(tmp_path / "c", params)
    assert_same(mapping.params_to_torch(params), weights)
    assert_same(interop.read(tmp_path / "b"), interop.read(tmp_path / "a"))
    assert params["w"]._npy_value is None
    assert state.exp_avg["w"]._npy_value is None
    np.asarray(params["w"])
    assert params["w"]._npy_value is not None


def test_a_tied_weight_has_one_name_here_and_both_there(path):
    weights = WEIGHTS | {"head.weight": WEIGHTS["h.0.weight"]}
    run = interop.read_run(lightning_run(path, weights=weights))
    params, tx, state = run.resume(**NO_CLIPPING)
    assert params.keys() == run.weights.keys() == WEIGHTS.keys()
    run.write(path, params | {"h.0.weight": params["h.0.weight"] + 1}, tx, state, overwrite=True)
    back = interop.read(path)["state_dict"]
    assert back["head.weight"] is back["h.0.weight"]
    np.testing.assert_array_equal(back["head.weight"], WEIGHTS["h.0.weight"] + 1)


def test_an_equal_head_is_tied_unless_its_whole_network_is_a_copy(path):
    net = tensors({"net.embed.weight": (4, 8), "net.fc.bias": (3,)})
    net["net.head.weight"] = net["net.embed.weight"].copy()
    weights = net | {name.replace("net", "target"): x.copy() for name, x in net.items()}
    names = list(net)[:2]
    run = interop.read_run(lightning_run(path, optimizer(net, [names]), weights), names=names)
    assert run.weights.keys() == weights.keys() - {"net.head.weight"}


@pytest.mark.parametrize("is_sgd", [False, True])
def test_ties_that_were_saved_as_copies_are_found_under_any_name(tmp_path, is_sgd):
    shapes = {"tok.table": (4, 8), "cls.bias": (4,), "conv.w": (2, 3, 3), "still": (5,)}
    trained = tensors(shapes) | {"ones": np.ones(6, "f4")}
    copies = {f"copy{i}": x.copy() for i, x in enumerate(trained.values())}
    saved = optimizer(trained, [trained], param_names=list(trained))
    saved["state"][3]["exp_avg"] = np.zeros(5, "f4")  # It may still equal its initial copy.
    if is_sgd:
        group = {"lr": 0.1, "momentum": 0, "dampening": 0, "weight_decay": 0, "nesterov": False}
        saved = {"state": {}, "param_groups": [group | {"params": list(trained)}]}
    others = {"cls.original_module.bias": trained["cls.bias"].copy(), "b": trained["cls.bias"] + 1}
    interop.write(tmp_path, {"model": trained | copies | others, "optimizer": saved}, "dcp")
    kept = interop.read_run(tmp_path).weights.keys() - trained.keys()
    assert kept == {*others, "copy4", *["copy3"] * (not is_sgd)}


@pytest.mark.parametrize("format", ["torch", "dcp"])
def test_a_frozen_copy_whose_first_rows_differ_is_no_tie(path, format):
    static = tensors({"embed.static": (2000, 64)})["embed.static"]
    tuned = {"embed.tuned": np.concatenate([static[:100] + 1, static[100:]])}
    saved = optimizer(tuned, [tuned], param_names=list(tuned))
    interop.write(path, {"model": tuned | {"embed.static": static}, "optimizer": saved}, format)
    assert interop.read_run(path).weights.keys() == {"embed.tuned", "embed.static"}


def test_the_model_decides_whether_equal_matrices_are_tied(path):
    torch = pytest.importorskip("torch")
    first = {"0.weight": WEIGHTS["h.0.weight"]}
    weights = first | {"1.weight": first["0.weight"].copy()}
    saved = optimizer(first, [first], param_names=list(first))
    interop.write(path, {"model": weights, "optimizer": saved})
    with pytest.raises(ValueError, match="'1.weight' equals '0.weight'.*Pass model="):
        interop.read_run(path)
    layer, other = (torch.nn.Linear(8, 4, bias=False) for _ in range(2))
    for second, expected in ((layer, first), (other, weights)):
        run = interop.read_run(path, model=torch.nn.Sequential(layer, second))
        assert run.weights.keys() == expected.keys()


def test_a_module_that_dcp_saved_twice_is_tied_only_if_the_model_says_so(tmp_path):
    torch = pytest.importorskip("torch")
    first = {"0.weight": WEIGHTS["h.0.weight"], "0.bias": WEIGHTS["h.0.bias"]}
    weights = first | {name.replace("0", "1"): x for name, x in first.items()}
    saved = optimizer(first, [first], param_names=list(first))
    interop.write(tmp_path, {"model": weights, "optimizer": saved}, "dcp")
    with pytest.raises(ValueError, match="'1.weight' equals '0.weight'.*Pass model="):
        interop.read_run(tmp_path)
    layer, other = torch.nn.Linear(8, 4), torch.nn.Linear(8, 4)
    for second, expected in ((layer, first), (other, weights)):
        run = interop.read_run(tmp_path, model=torch.nn.Sequential(layer, second))
        assert run.weights.keys() == expected.keys()


@pytest.mark.parametrize("format", ["torch", "dcp"])
@pytest.mark.parametrize("damaged", ["weight", "moment"])
def test_a_flipped_bit_is_found_in_what_is_read_by_columns(path, format, damaged):
    saved = optimizer(param_names=GROUPS[0])
    saved["param_groups"][1]["param_names"] = GROUPS[1]
    interop.write(path, {"model": WEIGHTS, "optimizer": saved}, format)
    values = WEIGHTS["h.1.weight"] ** (2 if damaged == "moment" else 1)
    flip_a_bit(path if format == "torch" else path / "__0_0.distcp", values)
    mesh = make_mesh(x=2)
    columns = {
        n: jax.NamedSharding(mesh, jax.P(*[None, "x"][-x.ndim :])) for n, x in WEIGHTS.items()
    }
    with pytest.raises(ValueError, match=f"{path}.*fails its checksum"):
        interop.read_run(path).resume(jax.device_put(WEIGHTS, columns), lr=0.1, **NO_CLIPPING)


def test_lightnings_order_passes_over_buffers(path):
    norm = tensors(
        {f"bn.{name}": (4,) for name in ("weight", "bias", "running_mean", "running_var")}
    )
    weights = {
        **norm,
        "bn.num_batches_tracked": np.array(3),
        "mask": np.ones((3, 3), "f4"),
        **WEIGHTS,
    }
    saved = optimizer(weights, [GROUPS[0], ["bn.weight", "bn.bias", *GROUPS[1]]])
    run = interop.read_run(lightning_run(path, saved, weights))
    assert assert_moments_are_weights(run, **NO_CLIPPING).keys() == weights.keys()


def test_an_order_that_is_not_certain_is_refused(path, tmp_path):
    by_layer = [list(WEIGHTS)[2:], list(WEIGHTS)[:2]]
    lightning_run(path, optimizer(groups=by_layer))
    with pytest.raises(ValueError, match="more than one way. Pass model=.* or names="):
        interop.read_run(path)
    assert_moments_are_weights(interop.read_run(path, names=by_layer), **NO_CLIPPING)
    for names, cause in [
        (GROUPS, "but its state would be.*out of order"),
        ([by_layer[0][:1], by_layer[0][1:] + by_layer[1]], r"groups of \[1, 3\] names"),
        (["a", "b", "c", "d"], "'a', which the weights lack"),
        (["h.0.weight"], "has 1 names"),
    ]:
        with pytest.raises(ValueError, match=cause):
            interop.read_run(path, names=names)
    with pytest.raises(ValueError, match="in no way"):
        interop.read_run(lightning_run(tmp_path / "b", optimizer(groups=[list(WEIGHTS)[::-1]])))


def test_assignments_are_counted_as_by_trying_all():
    rng, counts = random.Random(0), set()
    for _ in range(200):
        order = {name: (rng.randrange(3),) for name in "abcde"}
        shapes = [rng.choices([(0,), (1,), (2,), None], k=rng.randrange(3)) for _ in range(2)]
        dealt = (
            [[name for name, to in zip(order, deal, strict=True) if to == i] for i in (0, 1)]
            for deal in itertools.product((0, 1, None), repeat=5)
        )
        expected = [
            groups
            for groups in dealt
            if list(map(len, groups)) == list(map(len, shapes))
            if all(
                s in (None, order[n])
                for n, s in zip(*map(_order._flat, (groups, shapes)), strict=True)
            )
        ]
        found = _order._assignments(order, shapes)
        assert len(found) == min(len(expected), 2)
        assert all(groups in expected for groups in found)
        counts.add(len(found))
    assert counts == {0, 1, 2}


def test_the_names_in_the_file_come_first_and_may_have_pefts_default(tmp_path):
    weights = tensors(
        {"q.lora_A.weight": (2, 3), "head.weight": (3,), "q.lora_magnitude_vector": (3,)}
    )
    saved = optimizer(weights, [list(weights)], initial_lr=1.0)
    names = ["q.lora_A.default.weight", "head.modules_to_save.default.weight"]
    saved["param_groups"][0]["param_names"] = [*names, "q.lora_magnitude_vector.default.weight"]
    folder = trainer_run(tmp_path, saved, weights)
    assert_moments_are_weights(interop.read_run(folder, names=list(weights)[::-1]), lr=0.5)


def test_one_error_names_all_that_the_files_lack(path):
    saved = optimizer(initial_lr=1.0, max_momentum=0.9)
    del saved["state"][0]
    lightning_run(path, saved, schedulers=[{"lr_lambdas": [None] * 2, "last_epoch": 10}])
    run = interop.read_run(path, names=GROUPS)
    overrides = {"max_grad_norm": None, "lr": 0.5, "betas": (0.9, 0.999), "freeze_unused": True}
    with pytest.raises(
        ValueError, match="(?s)4 problems" + "".join(f"(?=.*{k}=)" for k in overrides)
    ):
        run.resume()
    for key in overrides:
        with pytest.raises(ValueError, match=f"^[^\n]*Pass {key}=[^\n]*$"):
            run.resume(**{k: x for k, x in overrides.items() if k != key})
    _, tx, state = run.resume(**overrides)
    assert (rates(tx, state, 99), state.exp_avg["h.0.weight"]) == ([0.5], None)
    assert not run.resume(**overrides | {"freeze_unused": False})[2].exp_avg["h.0.weight"].any()


def test_lr_lambda_scales_each_groups_own_rate(path):
    saved = optimizer(initial_lr=1.0)
    saved["param_groups"][1]["initial_lr"] = 4.0
    lightning_run(path, saved, schedulers=[{"lr_lambdas": [None] * 2, "last_epoch": 10}])
    _, tx, state = interop.read_run(path).resume(lr_lambda=lambda t: 5 / t, **NO_CLIPPING)
    assert [group["lr"] for group in tx.state_dict(state)["param_groups"]] == [0.5, 2.0]


def test_trainers_schedule_for_a_custom_optimizer_is_confirmed(tmp_path):
    run = interop.read_run(trainer_run(tmp_path, learning_rate=0.1), names=GROUPS)
    with pytest.raises(ValueError, match="its own scheduler. Pass lr_lambda='trainer'"):
        run.resume()
    assert rates(*run.resume(lr_lambda="trainer")[1:], 15) == [0.25]


@pytest.mark.parametrize("field", [{"epoch": "1.0"}, {"max_steps": None}, {"global_step": 1.5}])
def test_a_trainer_state_with_a_wrong_type(tmp_path, field):
    file = trainer_run(tmp_path) / "trainer_state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | field))
    with pytest.raises(ValueError, match=f"'trainer_state.json': Its '{min(field)}' must be"):
        interop.read_run(tmp_path, names=GROUPS)


def test_overwriting_a_checkpoint_keeps_the_users_files(tmp_path):
    run = interop.read_run(trainer_run(tmp_path / "a"), names=GROUPS)
    trainer_run(tmp_path / "b")
    for name in ("notes.txt", "model.safetensors.index.json"):
        (tmp_path / "b" / name).write_text("old")
    run.write(tmp_path / "b", *run.resume(), overwrite=True)
    assert {p.name for p in (tmp_path / "b").iterdir()} - {"notes.txt"} == {
        p.name for p in (tmp_path / "a").iterdir()
    }
    assert (tmp_path / "b" / "notes.txt").read_text() == "old"


@pytest.mark.parametrize("has_wide_moments", [False, True])
def test_a_bfloat16_run_keeps_pytorchs_rounding(path, has_wide_moments):
    weights = {name: x.astype("bfloat16") for name, x in WEIGHTS.items()}
    saved = optimizer(WEIGHTS if has_wide_moments else weights, lr=1e-4)
    run = interop.read_run(lightning_run(path, saved, weights))
    params, tx, state = run.resume(**NO_CLIPPING)
    params = jax.tree.map(np.ones_like, params)
    for _ in range(20):
        params, state = tx.step(params, params, state)
    assert all((x == 1).all() for x in params.values())


def test_alphabetical_names_need_their_numbers(path):
    weights = tensors({f"h.{i}.w": (i + 1,) for i in (10, 2)})
    lightning_run(path, optimizer(weights, [list(weights)]), weights)
    with pytest.raises(ValueError, match="alphabetical"):
        interop.read_run(path, names=list(weights))
    run = interop.read_run(path, names=dict(enumerate(weights)))
    assert_moments_are_weights(run, **NO_CLIPPING)


def test_new_groups_never_get_another_groups_schedule(path):
    saved = optimizer(initial_lr=512.0)
    saved["param_groups"][1] |= {"lr": 1.0, "initial_lr": 1024.0}
    halving = {"gamma": 0.5, "base_lrs": [512.0, 1024.0], "last_epoch": 10}
    run = interop.read_run(lightning_run(path, saved, schedulers=[halving]))
    with pytest.raises(ValueError, match="lr"):
        run.resume(groups=[fnopt.Group("*.bias")], **NO_CLIPPING)
    groups = [
        fnopt.Group("*.weight", lr=lambda t: 512 * 0.5**t),
        fnopt.Group("*.bias", lr=lambda t: 1024 * 0.5**t),
    ]
    assert rates(*run.resume(groups=groups, **NO_CLIPPING)[1:], 11) == [0.25]


def test_a_scheduler_that_steps_by_the_epoch(path, tmp_path):
    halving = {"gamma": 0.5, "base_lrs": [2.0, 2.0], "last_epoch": 2}
    run = interop.read_run(lightning_run(path, optimizer(initial_lr=2.0), schedulers=[halving]))
    params, tx, state = run.resume(**NO_CLIPPING)
    assert rates(tx, state, 11, 12, 15, 16) == [0.5, 0.25, 0.25, 0.125]
    for count in (16, 17):
        run.write(back := tmp_path / str(count), params, tx, state._replace(count=np.int32(count)))
        assert interop.read_run(back).resume(**NO_CLIPPING)[1] == tx
        assert interop.read(back)["epoch"] == 4

    first_epoch = [halving | {"base_lrs": [0.5, 0.5], "last_epoch": 0}]
    run = interop.read_run(lightning_run(tmp_path / "early", schedulers=first_epoch, each=99))
    with pytest.raises(ValueError, match="pass steps_per_epoch= to read_run"):
        run.resume(**NO_CLIPPING)
    params, tx, state = run.resume(lr=0.5, **NO_CLIPPING)
    with pytest.warns(UserWarning, match="no epoch has ended"):
        run.write(tmp_path / "later", params, tx, state._replace(count=np.int32(11)))
    run = interop.read_run(tmp_path / "early", steps_per_epoch=99)
    params, tx, state = run.resume(**NO_CLIPPING)
    assert rates(tx, state, 98, 99) == [0.5, 0.25]
    run.write(tmp_path / "next", params, tx, state._replace(count=np.int32(100)))
    assert interop.read(tmp_path / "next")["epoch"] == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (
            {"lr_scheduler_type": "cosine", "warmup_steps": 4},
            "gives 0.69.* but the saved value is 0.5",
        ),
        ({"lr_scheduler_type": "novel"}, "'novel' is not known"),
        ({"lr_scheduler_type": "constant"}, "its LambdaLR is not Trainer's 'constant'"),
        ({"lr_scheduler_kwargs": {"novel": 1}}, "lr_scheduler_kwargs 'novel'"),
    ],
)
def test_a_schedule_that_is_not_trainers(tmp_path, arguments, cause):
    run = interop.read_run(trainer_run(tmp_path, **arguments), names=GROUPS)
    with pytest.raises(ValueError, match=cause):
        run.resume()


def test_a_scheduler_for_other_groups(path):
    one_group = {"gamma": 1.0, "base_lrs": [0.5], "last_epoch": 10}
    with pytest.raises(ValueError, match="does not fit group 1"):
        interop.read_run(lightning_run(path, schedulers=[one_group])).resume(**NO_CLIPPING)


def test_averaged_weights_are_not_the_live_ones(path):
    average = {name: x + 1 for name, x in WEIGHTS.items()}
    run = interop.read_run(lightning_run(path, weights=average, current_model_state=WEIGHTS))
    assert "Order: from state_dict" in repr(run)
    assert_same(loaded(run.weights), WEIGHTS)
    params, tx, state = run.resume(**NO_CLIPPING)
    params, state = tx.step(params, params, state)
    with pytest.warns(UserWarning, match="`WeightAveraging` lacks the new steps"):
        run.write(path, params, tx, state, overwrite=True)
    assert_same((back := interop.read(path))["state_dict"], average)
    np.testing.assert_array_equal(back["current_model_state"]["h.0.bias"], params["h.0.bias"])


def test_a_scheduler_gets_its_own_rate_back(path):
    halving = {"gamma": 0.5, "base_lrs": [512.0] * 2, "last_epoch": 10}
    run = interop.read_run(lightning_run(path, schedulers=[halving]))
    params, tx, state = run.resume(lr=0.01, **NO_CLIPPING)
    run.write(path, params, tx, state._replace(count=np.int32(11)), overwrite=True)
    assert interop.read(path)["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(0.25)


def test_an_accumulation_that_could_be_several(path, tmp_path):
    saved = interop.read(lightning_run(path, each=2))
    loop = saved["loops"]["fit_loop"]
    loop["epoch_loop.batch_progress"]["total"]["processed"] = 20
    loop["epoch_progress"]["total"]["started"] = 5
    interop.write(path, saved, overwrite=True)
    params, tx, state = (run := interop.read_run(path)).resume(**NO_CLIPPING)
    run.write(tmp_path / "12", params, tx, state._replace(count=np.int32(12)))
    with pytest.warns(UserWarning, match=r"accumulate_grad_batches could be any of \[2, 3\]"):
        run.write(tmp_path / "13", params, tx, state._replace(count=np.int32(13)))


def test_names_within_a_submodule_give_way(path):
    saved = optimizer(groups=[list(WEIGHTS)])
    saved["param_groups"][0]["param_names"] = [name.removeprefix("h.") for name in WEIGHTS]
    with pytest.raises(ValueError, match="which the weights lack.*Pass names="):
        interop.read_run(lightning_run(path, saved))
    assert_moments_are_weights(interop.read_run(path, names=list(WEIGHTS)), **NO_CLIPPING)


def test_optimizers_that_do_not_step_together(path):
    both = [optimizer(groups=[g], step=step) for g, step in zip(GROUPS, (4, 12), strict=True)]
    with pytest.raises(ValueError, match="do not step together"):
        interop.read_run(lightning_run(path, optimizer_states=both, global_step=16))


def test_schedulers_whose_optimizers_are_not_known(path):
    both = [optimizer(groups=[group]) for group in GROUPS]
    lightning_run(path, schedulers=[{"last_epoch": 10}], optimizer_states=both, global_step=20)
    with pytest.raises(ValueError, match="which optimizer each of 1 schedulers is for"):
        interop.read_run(path)


def test_older_versions(path, tmp_path):
    saved = optimizer(lr=2 / 3, initial_lr=1.0)
    for group in saved["param_groups"]:
        del group["decoupled_weight_decay"]
    saved["param_groups"][1]["weight_decay"] = 0.0
    folder = trainer_run(
        tmp_path / "run", saved, warmup_steps=0, warmup_ratio=0.25, max_grad_norm=0
    )
    _, tx, state = interop.read_run(folder, names=GROUPS).resume()
    assert (rates(tx, state, 1), "max_grad_norm" in repr(tx)) == ([0.2], False)
    # Trainer would not have made these optimizers, so `optim` says nothing about them.
    merged = saved | {"param_groups": [saved["param_groups"][0] | {"params": [0, 1, 2, 3]}]}
    cases = [(merged, {}), (saved, {"weight_decay": 0.0}), (saved, {"adam_beta2": 0.95})]
    for i, (custom, arguments) in enumerate(cases):
        folder = trainer_run(tmp_path / str(i), custom, **arguments)
        with pytest.raises(ValueError, match="Pass decoupled_weight_decay=True"):
            interop.read_run(folder, names=GROUPS[0] + GROUPS[1]).resume(lr=0.5)
    run = interop.read_run(lightning_run(path, saved))
    with pytest.raises(ValueError, match="Pass decoupled_weight_decay=True"):
        run.resume(lr=0.5, **NO_CLIPPING)
    assert "adamw" in repr(run.resume(lr=0.5, decoupled_weight_decay=True, **NO_CLIPPING)[1])


@pytest.mark.parametrize(
    ("name", "keys"), [("adam", ("maximize", "foreach")), ("adamw", ("foreach", "maximize"))]
)
def test_older_pytorch_is_taken_for_adamw_only_in_its_order_of_keys(path, tmp_path, name, keys):
    saved = optimizer()
    for group, decay in zip(saved["param_groups"], (0.1, 0.0), strict=True):
        params, _ = group.pop("params"), group.pop("decoupled_weight_decay")
        del group["amsgrad"]
        group |= dict.fromkeys(("amsgrad", *keys, "capturable"), False)
        group |= {"weight_decay": decay, "params": params}
    for place in (trainer_run(tmp_path / "run", saved), lightning_run(path, saved)):
        run = interop.read_run(place, names=GROUPS)
        if name == "adamw":
            assert repr(run.resume(lr=0.5, **NO_CLIPPING)[1]).startswith("adamw(")
        else:
            with pytest.raises(ValueError, match="decoupled_weight_decay="):
                run.resume(lr=0.5, **NO_CLIPPING)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_adam_stays_adam(path, tmp_path, is_recorded):
    saved = optimizer(weight_decay=0.0, decoupled_weight_decay=False)
    options = NO_CLIPPING | ({} if is_recorded else {"decoupled_weight_decay": False})
    for group in () if is_recorded else saved["param_groups"]:
        del group["decoupled_weight_decay"]
    run = interop.read_run(lightning_run(path, saved))
    assert ("Optimizer: Adam\n" in repr(run)) == is_recorded
    assert repr(run.resume(weight_decay=0.2, **options)[1]).startswith("adam(")
    run.write(tmp_path / "back.ckpt", *run.resume(**options))
    (back,) = interop.read(tmp_path / "back.ckpt")["optimizer_states"]
    assert not any(group.get("decoupled_weight_decay") for group in back["param_groups"])
    assert repr(run.resume(decoupled_weight_decay=True, **NO_CLIPPING)[1]).startswith("adamw(")


def test_an_optax_member_does_not_go_back(path, tmp_path):
    run = interop.read_run(lightning_run(path))
    params = run.resume(**NO_CLIPPING)[0]
    tx = fnopt.partition({GROUPS[0][0]: optax.lion(0.1)}, rest=fnopt.adamw())
    with pytest.raises(ValueError, match=f"Optax steps '{GROUPS[0][0]}'"):
        run.write(tmp_path / "back.ckpt", params, tx, tx.init(params))


def test_other_layouts_are_refused_by_name(tmp_path):
    def refused(path, cause):
        with pytest.raises(ValueError, match=f"Cannot read {path}: .*{cause}"):
            interop.read_run(path, names=GROUPS)

    trainer_run(tmp_path / "checkpoint-9")
    saved = optimizer() | {"state": {0: {"square_avg": WEIGHTS["h.0.weight"]}}}
    refused(lightning_run(tmp_path / "rmsprop", saved), "'square_avg'")
    refused(folder := trainer_run(tmp_path / "checkpoint-10") / "optimizer.pt", "name the folder")
    folder.unlink()
    refused(folder := folder.parent, "save_only_model")
    (folder / "rank0-of-8-optimizer.pt").touch()
    refused(folder, "PyTorch/XLA")
    refused(tmp_path, "Name one, such as 'checkpoint-10'")
    refused("foo://b/run.ckpt", "is a URL")
    shutil.rmtree(tmp_path / "checkpoint-10")
    (tmp_path / "checkpoint-9" / "trainer_state.json").write_text("{}")
    refused(tmp_path / "checkpoint-9", "'trainer_state.json'.*global_step")


def test_inspect_shows_a_run_without_its_order(tmp_path, path, capsys):
    assert main(["inspect", str(trainer_run(tmp_path / "run"))]) == 0
    lines = capsys.readouterr().out.splitlines()[-6:]
    printed = repr(interop.read_run(tmp_path / "run", names=GROUPS))
    assert printed.splitlines() == [*lines, "Order: from names="]
    assert lines == [
        "Trainer run at step 10",
        "Optimizer: AdamW",
        *(
            f"  Group {i}, with 2 tensors: lr=0.5, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.1"
            for i in "01"
        ),
        "Schedule: linear(base=1.0, warmup=0, total=20)",
        "Clipping: 1.0",
    ]
    (tmp_path / "run" / "optimizer.pt").unlink()
    assert main(["inspect", str(tmp_path / "run")]) == 0
    assert "cannot be resumed: It has no optimizer.pt" in capsys.readouterr().out
    assert main(["inspect", str(lightning_run(path))]) == 0
    assert "Lightning run at step 10" in capsys.readouterr().out
