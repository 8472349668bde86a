"""Weights and a run on a mesh over two processes."""

import errno
from unittest import mock

import jax
import numpy as np
import pytest

from fnopt import interop
from fnopt.interop.formats import _files
from tests import processes
from tests.interop.helpers import assert_same, flip_a_bit
from tests.interop.saved_runs import GROUPS, WEIGHTS, trainer_run

OPTIONS = {"layouts": {"*.weight": "linear"}, "stack": {"h.{i}.*": "*"}}


def job(folder):
    mesh, results = jax.make_mesh((2, 2), ("x", "y")), {}
    sharding = jax.NamedSharding(mesh, jax.P("x", "y"))
    shapes = {"kernel": (2, 8, 4), "bias": (2, 4)}
    like = {name: jax.ShapeDtypeStruct(s, "f4", sharding=sharding) for name, s in shapes.items()}
    mapping = interop.ParamMap(WEIGHTS, like, **OPTIONS)
    if jax.process_index() == 0:  # Alone, it would hang if placing took a collective.
        mapping.params_from_torch(WEIGHTS, like)
    results["weights"] = mapping.params_to_torch(mapping.params_from_torch(WEIGHTS, like))

    run = interop.read_run(folder / "there", names=GROUPS)
    with mock.patch.object(
        _files.View, "__call__", autospec=True, side_effect=_files.View.__call__
    ) as fill:
        params, tx, state = run.resume(like, mapping=mapping)
    spans = [call.args[0].storage for call in fill.call_args_list if call.args[1].sizes]
    results["moments read"] = {span.start for span in spans if span.path.name == "optimizer.pt"}

    # The damaged record is read by columns, and exactly one process verifies it.
    try:
        interop.read_run(folder / "damaged", names=GROUPS).resume(like, mapping=mapping)
    except ValueError as error:
        results["damage"] = str(error)

    full = mock.patch.object(_files, "raw_bytes", side_effect=OSError(errno.ENOSPC, "No space"))
    with full, pytest.raises(OSError, match="No space"):
        run.write(folder / "back", params, tx, state, mapping=mapping)
    with jax.set_mesh(mesh):
        run.write(folder / "back", params, tx, state, mapping=mapping)
    results["back"] = interop.read(folder / "back" / "optimizer.pt")
    interop.write(folder / "params.pt", params)
    with pytest.raises(FileExistsError):
        interop.write(folder / "params.pt", params)
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    trainer_run((folder := tmp_path_factory.mktemp("job")) / "there")
    flip_a_bit(trainer_run(folder / "damaged") / "optimizer.pt", WEIGHTS["h.1.weight"] ** 2)
    return folder, processes.run(job, 2, folder)


def test_weights_go_there_and_back(results):
    for result in results[1]:
        assert_same(result["weights"], WEIGHTS)


def test_each_process_reads_only_its_own_layers(results):
    first, second = (result["moments read"] for result in results[1])
    assert len(first) == len(second) == 4
    assert first.isdisjoint(second)


def test_the_processes_share_the_checksums_and_all_raise(results):
    found, told = sorted(result["damage"] for result in results[1])
    assert "fails its checksum" in found
    assert "could not verify its share" in told


def test_the_job_writes_together(results):
    folder, own = results
    for result in own:
        assert_same(result["back"], interop.read(folder / "there" / "optimizer.pt"))
    assert_same(interop.read(folder / "back"), WEIGHTS)
    expected = np.stack([WEIGHTS[name].T for name in GROUPS[0]])
    np.testing.assert_array_equal(interop.read(folder / "params.pt")["kernel"], expected)
    assert sorted(path.name for path in folder.iterdir()) == [
        "back",
        "damaged",
        "params.pt",
        "there",
    ]
