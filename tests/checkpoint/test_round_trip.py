import asyncio
import collections
import dataclasses
import enum
import random
import shutil
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fnopt import checkpoint
from tests.checkpoint.helpers import assert_same, data_files, sharding

# JAX gives each of its dtypes a scalar type of this class.
DTYPES = sorted({x.dtype for x in vars(jnp).values() if type(x) is type(jnp.float32)}, key=str)


def test_every_dtype_keeps_its_bits(path):
    noise = np.random.default_rng(0).integers(0, 256, 48, np.uint8)
    tree = {str(dtype): (noise % 2 if dtype == np.bool_ else noise).view(dtype) for dtype in DTYPES}
    assert {"bfloat16", "int4", "float8_e4m3fnuz", "complex128"} <= tree.keys()
    checkpoint.save(path, tree)
    assert_same(checkpoint.load(path), tree)


def test_narrow_dtypes_on_devices(path):
    names = ["bool", "int2", "uint4", "float4_e2m1fn", "float8_e4m3", "bfloat16", "complex64"]
    values = {name: np.array([0, 1, 1, 0] * 4).astype(name) for name in names}
    tree = jax.device_put(values, sharding((2,), "x"))
    checkpoint.save(path, tree)
    assert_same(checkpoint.load(path, tree), values)


def test_python_values_and_containers(path):
    tree = {
        "empty": [{}, [], (), None, np.zeros((0, 3)), ""],
        "numbers": (2**70, -1, True, float("nan"), -0.0, float("inf"), 0.1, 1 - 2j),
        "text": {"é\n\0": "\ud800 ☃", "a/b": b"\0\xff", "": np.ones(1), "..": np.ones(2), "a.b": 1},
        "keys": {1: "int", 2.5: ([(1,)],)},
    }
    checkpoint.save(path, tree)
    assert_same(checkpoint.load(path), tree)
    assert_same(checkpoint.load(path, tree, strict=True), tree)


@pytest.mark.parametrize("tree", [np.arange(3), 7, {}, None, [b""]])
def test_any_root(path, tree):
    checkpoint.save(path, tree)
    checkpoint.verify(path)
    assert_same(checkpoint.load(path), tree)


def test_an_integer_too_long_to_print(path):
    checkpoint.save(path, {"n": 10**5000})
    assert checkpoint.load(path)["n"] == 10**5000
    assert "an int of 16610 bits" in repr(checkpoint.metadata(path))


def test_classes_become_plain_containers(path):
    point = collections.namedtuple("Point", "x y")
    checkpoint.save(path, (optax.EmptyState(), point(1, collections.OrderedDict(a=2))))
    assert_same(checkpoint.load(path), ((), {"x": 1, "y": {"a": 2}}))


def test_numpy_arrays_in_any_memory_layout(path, small_cells):
    x = np.arange(61 * 47.0).reshape(61, 47)
    tree = {"t": x.T, "step": x[::-2, ::3], "wide": np.broadcast_to(x[0], x.shape), "s": x[1, 1]}
    checkpoint.save(path, {**tree, "swapped": x.astype(">f8")})
    assert_same(checkpoint.load(path), {**tree, "swapped": x})
    assert type(checkpoint.load(path, tree)["s"]) is np.float64


def test_lazy_arrays_are_read_one_at_a_time(path):
    earlier = []

    class Lazy:
        shape, dtype = (1000,), np.dtype("float64")

        def __array__(self, dtype=None, copy=None):
            assert all(reference() is None for reference in earlier)
            values = np.full(self.shape, float(len(earlier)))
            earlier.append(weakref.ref(values))
            return values

    checkpoint.save(path, [Lazy(), Lazy(), Lazy()])
    assert_same(checkpoint.load(path), [np.full(1000, float(i)) for i in range(3)])


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_prng_keys_give_the_same_next_draw(path, impl):
    key = jax.random.key(7, impl=impl)
    tree = {"one": key, "many": jax.device_put(jax.random.split(key, 4), sharding((4,), "x"))}
    checkpoint.save(path, tree)
    for like in (None, tree, jax.eval_shape(lambda: tree)):
        loaded = checkpoint.load(path, like)
        assert_same(loaded, tree)
        assert jax.random.bits(loaded["one"]) == jax.random.bits(key)
    assert checkpoint.load(path, tree)["many"].sharding.is_equivalent_to(tree["many"].sharding, 1)


def test_any_sharding_loads_as_any_other(tmp_path, small_cells):
    rng = random.Random(0)
    specs = [(), ("x",), (None, "y"), ("y", "x"), (("x", "y"),), (None, None, "x")]

    def any_sharding():
        mesh = rng.choice([(1, 1), (2, 2), (4, 2), (1, 8), (2, 1)])
        return sharding(mesh, *rng.choice(specs), devices=rng.sample(jax.devices(), np.prod(mesh)))

    for trial in range(25):
        shape = tuple(8 * rng.choice([1, 2, 3, 7]) for _ in range(3))
        x, wanted = np.arange(np.prod(shape), dtype=np.float32).reshape(shape), any_sharding()
        checkpoint.save(tmp_path / str(trial), jax.device_put(x, any_sharding()))
        like = jax.ShapeDtypeStruct(shape, x.dtype, sharding=wanted)
        loaded = checkpoint.load(tmp_path / str(trial), like)
        assert loaded.sharding == wanted
        assert_same([loaded, checkpoint.load(tmp_path / str(trial))], [x, x])


def test_a_template_from_eval_shape_on_explicit_axes(path):
    checkpoint.save(path, np.arange(8, dtype=np.float32))
    mesh = jax.make_mesh((4,), ("x",))
    with jax.set_mesh(mesh):
        like = jax.eval_shape(lambda: jnp.zeros(8, out_sharding=jax.P("x")))
        loaded = checkpoint.load(path, like)
    assert loaded.sharding == jax.NamedSharding(mesh, jax.P("x"))
    assert_same(loaded, np.arange(8, dtype=np.float32))


def test_loaded_arrays_can_be_donated_and_moved(path):
    x = jnp.arange(4096.0)
    like = {"loose": x, "tied": x, "replicated": jax.device_put(x, sharding((4,)))}
    checkpoint.save(path, like)
    step = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)
    assert_same(step(checkpoint.load(path, like)), dict.fromkeys(like, x + 1))


def test_replicas_and_second_names_are_written_once(path, small_cells):
    x = jax.device_put(np.arange(4096, dtype=np.float32), sharding((2, 4), "x"))
    checkpoint.save(path, {"embed": x, "head": x})
    assert sum(file.stat().st_size for file in data_files(path)) == x.nbytes + 4 * 8
    assert_same(checkpoint.load(path, keys="head"), {"head": x})


@pytest.mark.parametrize(
    "leaf",
    [
        object(),
        {1},
        len,
        enum.IntEnum("Mode", "ON").ON,
        np.array(["text"]),
        np.array([None]),
        np.array([1], "m8[s]"),
        np.ma.array([1]),
        jax.ShapeDtypeStruct((), "int32"),
    ],
)
def test_what_cannot_be_stored_is_named(path, leaf):
    with pytest.raises(ValueError, match=r"(?s)Cannot save .*checkpoint: .*'a.0' is a .*'b' is a"):
        checkpoint.save(path, {"a": [leaf], "b": leaf})
    assert not list(path.parent.iterdir())


def test_a_dataclass_gets_the_ways_to_save_it(path):
    config = dataclasses.make_dataclass("Config", ["rate"])(0.1)
    with pytest.raises(ValueError, match="'config' is a Config.*asdict.*register_dataclass"):
        checkpoint.save(path, {"config": config})


def test_deleted_and_traced_arrays_are_named(path):
    with pytest.raises(ValueError, match="'w' is being traced"):
        jax.jit(lambda w: checkpoint.save(path, {"w": w}))(1.0)
    w = jnp.ones(2)
    w.delete()
    with pytest.raises(ValueError, match="'w' has been deleted"):
        checkpoint.save(path, {"w": w})


def test_two_paths_with_one_name(path):
    with pytest.raises(ValueError, match=r"\['a'\]\['b'\] and \['a.b'\]"):
        checkpoint.save(path, {"a.b": 1, "a": {"b": 2}})


def test_names_with_slashes_stay_apart(path):
    tree = {name: np.full(300, i) for i, name in enumerate(["a", "a/", "/a", "a/c", "a/c/0"])}
    checkpoint.save(path, tree | {"b": tree["a"]})
    assert_same(checkpoint.load(path), tree | {"b": tree["a"]})


def test_a_name_must_be_text(path):
    with pytest.raises(ValueError, match="not valid Unicode"):
        checkpoint.save(path, {"\ud800": 1})


def test_nesting_has_a_limit(path):
    def nested(depth):
        return [nested(depth - 1)] if depth else 1

    cycle = []
    cycle += [cycle, cycle]
    for tree in (nested(101), nested(500), cycle):
        with pytest.raises(ValueError, match="more than 100 levels"):
            checkpoint.save(path, tree)
    checkpoint.save(path, nested(100))
    assert checkpoint.load(path) == nested(100)


def test_folders_as_people_keep_them(tmp_path, monkeypatch):
    tree = {"w": np.arange(1000)}
    monkeypatch.chdir(tmp_path)
    checkpoint.save("new/run 1 %41?#[é]/", tree)
    copy = shutil.copytree("new/run 1 %41?#[é]", tmp_path / "copy")
    shutil.rmtree("new")
    for folder in (copy, data_files(copy)[0].parent):
        (folder / ".DS_Store").write_bytes(b"\0")
    for item in (*copy.rglob("*"), copy):
        item.chmod(0o555)
    (tmp_path / "link").symlink_to(copy)
    checkpoint.verify("link")
    assert_same(checkpoint.load("link"), tree)

    checkpoint.save("link", {"w": 1}, overwrite=True)
    assert (tmp_path / "link").is_symlink()
    assert checkpoint.load(copy) == {"w": 1}


def test_inside_a_running_event_loop(path):
    async def notebook_cell():
        checkpoint.Manager(path).save(1, np.ones(2))
        return checkpoint.Manager(path).load()

    assert_same(asyncio.run(notebook_cell()), np.ones(2))


def test_save_async_holds_the_values_of_the_call(path, gate):
    tree = {"device": jnp.arange(4096.0), "host": np.arange(9), "list": [1]}
    try:
        future = checkpoint.save_async(path, tree)
        jax.jit(lambda x: x + 1, donate_argnums=0)(tree["device"]).block_until_ready()
        tree["host"] += 1
        tree["list"].append(2)
        assert tree["device"].is_deleted()
        assert not future.done()
    finally:
        gate.set()
    future.result()
    expected = {"device": jnp.arange(4096.0), "host": np.arange(9), "list": [1]}
    assert_same(checkpoint.load(path), expected)


def test_saves_keep_their_order_and_a_failure_is_logged(path, caplog):
    first, second = checkpoint.save_async(path, 1), checkpoint.save_async(path, 2)
    checkpoint.save(path, 3, overwrite=True)
    assert first.result() is None
    assert isinstance(second.exception(), FileExistsError)
    assert "overwrite=True" in caplog.text
    assert checkpoint.load(path) == 3
