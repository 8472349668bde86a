import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

from fnopt import checkpoint
from fnopt._common import optimizer_state
from fnopt._storage import locate
from fnopt.checkpoint import Chunk
from fnopt.checkpoint.format._read import Read, read, reading
from tests.checkpoint.helpers import assert_same, data_files, sharding


def test_all_problems_come_together_before_any_read(path, requests):
    x = np.ones(2, np.float32)
    checkpoint.save(path, {"fine": x, "shape": x, "dtype": x, "extra": x, "text": "a"})
    like = {"fine": x, "shape": x[:1], "dtype": x.astype("int8"), "new": x, "text": x}
    with pytest.raises(ValueError, match="5 problems") as error:
        checkpoint.load(path, like, strict=True)
    assert str(error.value).split("\n  ") == [
        f"Cannot load {path}: 5 problems:",
        "'dtype': saved as float32[2], wanted as int8[2]. `cast=True` converts it.",
        "Missing key in checkpoint state_dict: new.",
        "'shape': saved as float32[2], wanted as float32[1].",
        "'text': saved as 'a', wanted as float32[2].",
        "Unexpected key in checkpoint: extra. To drop what the template lacks, pass "
        "`strict=False`.",
    ]
    assert not requests


def test_allow_partial_keeps_the_template_and_extras_stay_unread(path, requests):
    checkpoint.save(path, {"a": np.ones(2), "extra": np.ones(2), "frozen": None})
    like = {"a": np.zeros(2), "b": jnp.full(2, 5), "frozen": np.zeros(1)}
    assert_same(checkpoint.load(path, like, allow_partial=True), {**like, "a": np.ones(2)})
    assert [name for name, _ in requests] == ["a"]
    assert not like["a"].any()


def test_cast(path):
    checkpoint.save(path, {"w": np.float32([1.001]), "z": np.complex64([1j])})
    like = {"w": jax.ShapeDtypeStruct((1,), jnp.bfloat16)}
    with pytest.raises(ValueError, match="wanted as bfloat16"):
        checkpoint.load(path, like)
    assert_same(checkpoint.load(path, like, cast=True), {"w": jnp.ones(1, jnp.bfloat16)})
    with pytest.raises(ValueError, match="saved as complex64"):
        checkpoint.load(path, {"z": np.float32([0])}, cast=True)


def test_64_bits_are_never_rounded_in_silence(path):
    checkpoint.save(path, np.array([0.1]))
    like = jax.ShapeDtypeStruct((1,), np.float64)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        checkpoint.load(path, like)
    with jax.enable_x64():
        assert_same(checkpoint.load(path, like), np.array([0.1]))


def test_keys_and_key_data_are_not_mixed_up(path):
    checkpoint.save(path, {"typed": jax.random.key(0), "raw": jax.random.PRNGKey(0)})
    like = {"typed": jax.random.PRNGKey(0), "raw": jax.random.key(0)}
    with pytest.raises(ValueError, match="2 problems"):
        checkpoint.load(path, like, cast=True)


@pytest.mark.parametrize(
    ("saved", "like", "expected"),
    [
        (np.int32(7), 0, 7),
        (np.float32(0.5), 0.0, 0.5),
        (7, np.int32(0), np.int32(7)),
        (7, jax.ShapeDtypeStruct((), "int32"), np.int32(7)),
        (-np.inf, np.float16(0), np.float16(-np.inf)),
        (0.25, None, 0.25),
        (None, 0.25, None),
        (np.ones(2), None, None),
    ],
)
def test_python_numbers_and_scalars_stand_in_for_each_other(path, saved, like, expected):
    checkpoint.save(path, {"x": saved, "y": 1})
    assert_same(checkpoint.load(path, {"x": like, "y": 0}), {"x": expected, "y": 1})


@pytest.mark.parametrize(
    ("saved", "like"),
    [
        (np.float32(0.5), 0),
        (np.ones(2, int), 0),
        (2**40, np.int32(0)),
        (0.5, np.int32(0)),
        (1e5, np.float16(0)),
        (1e300j, np.complex64(0)),
        (np.ones(1), ""),
    ],
)
def test_but_not_at_a_loss(path, saved, like):
    checkpoint.save(path, {"x": saved})
    with pytest.raises(ValueError, match="'x': saved as"):
        checkpoint.load(path, {"x": like})


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        (["params"], {"params.b", "params.w"}),
        ("params.w", {"params.w"}),
        (["*.w"], {"params.w", "params2.w", "moments.w"}),
        (["params2", lambda name, _: name.endswith("b")], {"params2.w", "params.b"}),
    ],
)
def test_keys_read_only_what_they_name(path, requests, keys, names):
    x = np.ones(2)
    checkpoint.save(path, {"params": {"w": x, "b": x}, "params2": {"w": x}, "moments": {"w": x}})
    loaded = checkpoint.load(path, keys=keys)
    assert {f"{outer}.{inner}" for outer in loaded for inner in loaded[outer]} == names
    assert {name for name, _ in requests} == names


def test_keys_with_a_template(path):
    checkpoint.save(path, {"a": 1, "b": 2, "c": 3})
    loaded = checkpoint.load(path, {"a": 0, "b": 0, "new": 0}, keys="a", strict=True)
    assert loaded == {"a": 1, "b": 0, "new": 0}
    with pytest.raises(ValueError, match="The key 'typo' matches nothing"):
        checkpoint.load(path, keys=["a", "typo"])


def test_a_glob_for_a_subtree_gets_the_one_that_works(path):
    checkpoint.save(path, {"a": {"attn": {"w": 1}, "mlp": 2}})
    with pytest.raises(ValueError, match=r"as '\*\.attn\.\*' does"):
        checkpoint.load(path, keys="*.attn")
    assert checkpoint.load(path, keys="*.attn.*") == {"a": {"attn": {"w": 1}}}


def test_a_shard_reads_only_the_cells_that_it_touches(path, small_cells, requests):
    x = np.arange(64 * 256, dtype=np.float32).reshape(64, 256)
    checkpoint.save(path, {"w": jax.device_put(x, sharding((2,), None, "x"))})
    wanted = Chunk((6, 0), (4, 100))
    with reading(locate(path)) as source:
        [buffers] = read(source, [Read("w", (wanted,), x.dtype)])
    assert_same(buffers[wanted], x[6:10, :100])
    assert requests == [("w", Chunk((4, 0), (4, 128))), ("w", Chunk((8, 0), (4, 128)))]


def test_rename(path):
    checkpoint.save(path, {"enc": {"w": 1, "b": 2}})

    def rename(name):
        return name.replace("enc.", "encoder.")

    assert checkpoint.load(path, {"encoder": {"w": 0}}, rename=rename) == {"encoder": {"w": 1}}
    assert checkpoint.load(path, rename=rename, keys="encoder.b") == {"encoder.b": 2}
    with pytest.raises(ValueError, match="both 'enc.b' and 'enc.w' as 'x'"):
        checkpoint.load(path, rename=lambda name: "x")
    with pytest.raises(ValueError, match="gave None for 'enc.b'"):
        checkpoint.load(path, rename={"enc.w": "w"}.get)


@pytest.mark.parametrize("option", ["allow_partial", "strict", "cast"])
def test_options_that_need_a_template(path, option):
    checkpoint.save(path, 1)
    with pytest.raises(ValueError, match="Pass `like`"):
        checkpoint.load(path, **{option: True})


def test_planners_transform_both_ways(path):
    class Pack(checkpoint.SavePlanner):
        def transform(self, name, value):
            return (2 * value.T).astype(jnp.int8)

    class Unpack(checkpoint.LoadPlanner):
        def expect(self, name, leaf):
            return jax.ShapeDtypeStruct(leaf.shape[::-1], jnp.int8)

        def transform(self, name, value):
            return value.T / 2

    tree = {"a": jnp.arange(6.0).reshape(2, 3) / 2, "b": jnp.ones((2, 3)), "frozen": None}
    checkpoint.save(path, tree, planner=Pack())
    assert checkpoint.metadata(path)["a"].nbytes == 6
    assert_same(checkpoint.load(path, tree, planner=Unpack()), tree)


def test_metadata_is_a_read_only_table_that_needs_no_data(path, requests):
    checkpoint.save(path, {"<b>": np.ones((2, 3), np.int8), "note": "<i>"})
    metadata = checkpoint.metadata(path)
    assert (metadata["<b>"].shape, metadata["<b>"].dtype) == ((2, 3), np.int8)
    assert metadata["note"].value == "<i>"
    assert re.search(r">&lt;b&gt;</td><td[^>]*>int8\[2, 3\]</td>", metadata._repr_html_())
    assert "<i>" not in metadata._repr_html_()
    with pytest.raises(TypeError):
        metadata["new"] = None
    assert not requests


@pytest.mark.parametrize(
    ("saved", "like", "expected"),
    [
        *(([3, 1, 2], like, [3, 1, 2]) for like in ([0], [], None, [0] * 5)),
        ([3, 1, 2], (0,), (3, 1, 2)),
        ([], [0], []),
        ([[1, 2], ["a"]], [[0], []], [[1, 2], ["a"]]),
        ([{"loss": 1.0}, {"loss": 2.0}], [{"loss": 0.0}], [{"loss": 1.0}, {"loss": 2.0}]),
        *(({"a": (1, None), "b": {}}, like, {"a": (1, None), "b": {}}) for like in ({}, None)),
        ({"a": 1, "b": 2}, {"a": 0}, {"a": 1}),
        ([1, np.ones(2)], None, None),
        ({"frozen": None}, None, None),
    ],
)
def test_containers_of_python_values_load_whole(path, saved, like, expected):
    checkpoint.save(path, {"x": saved, "y": 1})
    assert_same(checkpoint.load(path, {"x": like, "y": 0}), {"x": expected, "y": 1})
    renamed = checkpoint.load(path, {"a": {"x": like, "y": 0}}, rename=lambda name: f"a.{name}")
    assert_same(renamed, {"a": {"x": expected, "y": 1}})


@pytest.mark.parametrize("like", [[0], []])
def test_a_list_of_numpy_scalars_loads_whole(path, like):
    order = list(np.array([3, 1, 2]))
    checkpoint.save(path, {"order": order})
    assert_same(checkpoint.load(path, {"order": like}), {"order": order})


def test_a_container_that_keys_leave_out_stays_as_it_is(path):
    checkpoint.save(path, {"a": [1, 2], "b": [3, 4]})
    like = {"a": [0], "b": [0]}
    assert checkpoint.load(path, like, keys="a", strict=True) == {"a": [1, 2], "b": [0]}


def test_a_weak_type_comes_back_as_it_was_saved(path):
    weak, strong = jnp.asarray(0.5), jnp.float32(0.5)
    spread = jax.device_put(jnp.full(8, 0.5), sharding((8,), "x"))
    checkpoint.save(path, [weak, strong, spread])
    loaded = checkpoint.load(path, [strong, weak, spread])
    assert [x.weak_type for x in loaded] == [True, False, True]
    assert (loaded[0] * jnp.ones((), jnp.bfloat16)).dtype == jnp.bfloat16
    assert (loaded[0].committed, loaded[2].sharding) == (False, spread.sharding)


def test_a_template_with_a_format_gives_its_layout(path):
    x = np.arange(32, dtype=np.float32).reshape(8, 4)
    checkpoint.save(path, x)
    columns = Format(Layout(major_to_minor=(1, 0)), sharding((2,), "x"))
    loaded = checkpoint.load(path, jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=columns))
    assert loaded.format.layout.major_to_minor == (1, 0)
    assert checkpoint.load(path, loaded).format == loaded.format
    checkpoint.save(path, loaded, overwrite=True)
    assert_same(checkpoint.load(path), x)


def test_vmapped_counts_follow_their_names(path):
    def state(**counts):
        steps = np.int32([counts[name] for name in sorted(counts)]).T
        return {
            "count": np.int32([9, 9]),
            "steps": steps,
            "momentum_buffer": dict.fromkeys(counts, np.ones(2)),
        }

    checkpoint.save(path, state(a=[1, 2], b=[3, 4], c=[5, 6]))
    like = state(z=[0, 0], b=[0, 0], c=[0, 0])
    loaded = checkpoint.load(path, like, rename=lambda name: name.replace("buffer.a", "buffer.z"))
    assert_same(loaded, state(z=[1, 2], b=[3, 4], c=[5, 6]))
    assert checkpoint.load(path, keys=["steps", "momentum_buffer.b"])["steps"].tolist() == [
        [3],
        [4],
    ]


def test_a_dict_with_mixed_keys_is_named(path):
    tree = {"outer": [{1: 1.0, "a": 2.0}]}
    with pytest.raises(ValueError, match="The dict at 'outer.0' mixes strings with other keys"):
        checkpoint.save(path, tree)


def test_an_unreduced_array_is_named(path):
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        a, b = jax.reshard((jnp.ones((2, 2)),) * 2, (jax.P(None, "x"), jax.P("x")))
        partial = jnp.dot(a, b, out_sharding=jax.P(unreduced={"x"}))
        with pytest.raises(ValueError, match="'g' is unreduced"):
            checkpoint.save(path, {"g": partial})


def test_a_truncated_data_file_is_named(path):
    checkpoint.save(path, {"w": np.ones(1000)})
    [file] = data_files(path)
    os.truncate(file, 100)
    with pytest.raises(ValueError, match="'w' cannot be read: .* is truncated"):
        checkpoint.load(path)


@pytest.mark.parametrize(
    ("saved", "fits", "too_large"),
    [
        (np.int64, {"int32": 2**31 - 1}, {"int32": 2**40, "uint8": -1, "float16": 10**6}),
        (np.uint64, {"int8": 127}, {"int64": 2**63, "int4": 8}),
        (np.float64, {"float32": np.inf, "int8": -128}, {"float32": 1e300, "int32": np.nan}),
        (jnp.bfloat16, {"float8_e4m3fn": 448}, {"float8_e4m3fn": 1024, "float16": 2**17}),
    ],
)
def test_a_cast_never_overflows(path, saved, fits, too_large):
    for cases in (fits, too_large):
        for dtype, value in cases.items():
            checkpoint.save(path, {"x": np.array([1, value], saved)}, overwrite=True)
            like = {"x": np.zeros(2, dtype)}
            if cases is fits:
                assert checkpoint.load(path, like, cast=True)["x"][1] == value
                continue
            with pytest.raises(ValueError, match=f"'x' .* outside the range of {dtype}"):
                checkpoint.load(path, like, cast=True)


@pytest.mark.parametrize("options", [{"keys": ["model"]}, {"allow_partial": True}, {}])
def test_a_load_that_fills_nothing_names_the_prefix(path, options):
    checkpoint.save(path, {"model": {"w": np.ones(2), "b": 1}, "step": 1})
    with pytest.raises(ValueError, match="All its names are saved under 'model'"):
        checkpoint.load(path, {"w": np.zeros(2), "b": 0}, **options)


def test_each_key_must_match_the_template(path):
    checkpoint.save(path, {"a": 1, "b": 2})
    with pytest.raises(ValueError, match="The key 'b' matches nothing in `like`"):
        checkpoint.load(path, {"a": 0}, keys=["a", "b"])
    with pytest.raises(ValueError, match="fills no leaf"):
        checkpoint.load(path, {"c": 0}, allow_partial=True)


def test_a_sharded_array_needs_a_sharding_in_a_template_on_a_mesh(path):
    w = jax.device_put(np.ones(8, np.float32), sharding((4,), "x"))
    checkpoint.save(path, {"w": w, "moment": w + 1, "count": jnp.zeros(())})
    bare = {"moment": jax.ShapeDtypeStruct((8,), "float32"), "count": jnp.ones(())}
    with pytest.raises(ValueError, match="^Cannot load .*: 'moment': saved sharded"):
        checkpoint.load(path, bare | {"w": w})
    assert checkpoint.load(path, bare)["moment"][0] == 2


def test_a_vector_that_version_1_took_for_step_counts_is_left_alone(path, monkeypatch):
    tree = {"count": np.int32(0), "steps": np.int32([1, 2]), "tasks": {"a": 0, "b": 0}}
    with monkeypatch.context() as patch:
        patch.setattr(optimizer_state, "MOMENT_FIELDS", [("tasks",)])
        checkpoint.save(path, tree)
    assert checkpoint.metadata(path)["steps"].elements
    like = tree | {"tasks": {"z": 0, "b": 0}}
    loaded = checkpoint.load(path, like, rename=lambda name: name.replace(".a", ".z"))
    assert loaded["steps"].tolist() == [1, 2]
