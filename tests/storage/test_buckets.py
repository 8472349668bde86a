"""What is particular to buckets: URLs, errors, copies, several processes, and requests."""

import errno
import itertools
import os
import shutil
import threading
import traceback
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath

from fnopt import checkpoint, interop
from fnopt._storage import _client, locate
from fnopt.checkpoint.format import CHECKPOINT, _read, _store, condition
from fnopt.cli import _output, main
from tests import processes
from tests.checkpoint.helpers import assert_same, spread
from tests.checkpoint.test_format import VERSION_1, contents
from tests.storage import servers
from tests.storage.bucket_faults import FILES, read, save, tree

pytestmark = pytest.mark.usefixtures("quick_retries")

CALLS = {
    "save": lambda url: checkpoint.save(url, 1),
    "load": checkpoint.load,
    "condition": lambda url: condition(locate(url)),
    "latest_step": lambda url: checkpoint.Manager(url).latest_step(),
}


@pytest.fixture
def url(bucket):
    return f"{bucket}/run"


def assert_all_fail(url, kind, cause):
    """Returns all that the errors would print."""
    printed = []
    for call in CALLS.values():
        with pytest.raises(kind, match=cause) as error:
            call(url)
        assert not isinstance(error.value, FileNotFoundError)
        printed += traceback.format_exception(error.value)
    return "".join(printed)


def test_an_epath_and_spare_slashes(bucket):
    save(epath.Path(f"{bucket}/a/run"), 1)
    assert read(f"{bucket}/a//run/") == 1


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("s3://bucket", "a bucket's root"),
        ("gs://bucket//", "a bucket's root"),
        ("s3://bucket/a/../run", "no folders named"),
        ("s3://b/run", "Invalid S3 bucket name"),
        (Path("gs://bucket/run"), "lost a slash of gs://"),
        (Path("s3://bucket/run").absolute(), "lost a slash of s3://"),
        (" s3://bucket/run", "text before s3://"),
        ("out/gs://bucket/run", "text before gs://"),
        (Path('"s3://bucket/run"'), "lost a slash of s3://"),
        ("foo://bucket/run", "needs gs://, s3:// or a local path"),
        ("S3://bucket/run", "needs gs://, s3:// or a local path"),
    ],
)
def test_urls_that_are_refused(path, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_all_fail(path, ValueError, cause)
    assert not list(tmp_path.iterdir())


def test_credentials_in_a_url_are_refused_and_not_shown(monkeypatch):
    password = "pass" + "word"  # A traceback quotes the source.
    printed = assert_all_fail(f"s3://key:{password}/1@bucket/run", ValueError, "no credentials")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://key:{password}@127.0.0.1:9")
    printed += assert_all_fail("s3://bucket/run", ValueError, "without credentials")
    for url in (
        "s3://{}@b/run",
        "s3://:{}@b/run",
        "s3://b/run?X-Amz-Signature={}",
        "foo://b/?t={}",
    ):
        printed += assert_all_fail(url.format(password), ValueError, "URL")
    assert password not in printed


def test_a_missing_bucket(bucket):
    assert_all_fail(f"{bucket}-absent/run", OSError, "There is no such bucket")


def test_denied_access_shows_no_secret(cloud, url):
    cloud.hook = lambda request: request.refusal(403, "AccessDenied", request.headers)
    printed = assert_all_fail(url, PermissionError, r"Access is denied \(HTTP 403")
    assert not any(word in printed for word in (servers.KEY, "Signature", "Bearer"))


@pytest.mark.parametrize("status", [403, 503])
def test_data_that_cannot_be_reached_is_not_damaged(cloud, url, status):
    save(url, 1)
    for part in ("/d/", "ocdbt.process_0"):
        cloud.hook = lambda r, part=part: (
            r.refusal(status) if part in r.target.replace("%2F", "/") else cloud.forward(r)
        )
        for function in (checkpoint.load, checkpoint.verify):
            with pytest.raises(OSError, match=f"HTTP {status}"):
                function(url)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_dead_endpoint(scheme, monkeypatch):
    for name, value in servers.environment("http://127.0.0.1:9").items():
        monkeypatch.setenv(name, value)
    where = " at http://127.0.0.1:9" if scheme == "s3" else ""
    assert_all_fail(f"{scheme}://bucket/run", ConnectionError, f"cannot be reached{where}:")


def run_out_of_patience_once(monkeypatch):
    """The next request counts as slow at once, so that a ping follows it."""

    def ends_soon(future, real=_client._ends_soon):
        monkeypatch.setattr(_client, "_ends_soon", real)
        return False

    monkeypatch.setattr(_client, "_ends_soon", ends_soon)


def test_a_silent_server_is_given_up_and_a_slow_request_is_not(cloud, url, monkeypatch):
    def slow(request):
        if "ping" in request.target:
            pinged.set()
        return pinged.wait() and cloud.forward(request)

    save(url, 1)
    run_out_of_patience_once(monkeypatch)
    pinged, over = threading.Event(), threading.Event()
    cloud.hook = slow
    assert checkpoint.load(url)["small"][0] == 1
    monkeypatch.setattr(_client, "PATIENCE_SECONDS", 0.05)
    cloud.hook = lambda request: over.wait() and request.refusal(403)
    try:
        assert_all_fail(url, TimeoutError, "The server does not answer")
    finally:
        over.set()


def test_brief_failures_are_retried(cloud, url):
    failures = {}

    def hook(request):
        asked = request.method, request.target.partition("&tensorstore")[0]
        statuses = failures.setdefault(asked, [429, 500, 503])
        return request.refusal(statuses.pop()) if statuses else cloud.forward(request)

    cloud.hook = hook
    save(url, 1)
    assert (read(url), len(cloud.keys(url))) == (1, FILES)


@pytest.mark.parametrize("ignored", ["if-match", "if-none-match"])
def test_a_server_that_ignores_a_condition_is_refused(cloud, ignored):
    def hook(request):
        if ignored not in request.headers:
            return cloud.forward(request)
        return 200, {"etag": '"0123456789abcdef"'}, b""

    bucket = cloud.new_bucket("s3")
    save(f"{bucket}/old", 1)
    before, cloud.hook = cloud.objects(bucket), hook
    for name in ("old", "new"):
        with pytest.raises(OSError, match="does not honour conditional writes") as error:
            save(f"{bucket}/{name}", 2)
        assert error.value.errno == errno.ENOTSUP
    assert cloud.objects(bucket) == before


def test_what_a_dead_save_left_gives_no_right_to_other_objects(cloud, bucket):
    url = f"{bucket}/run/1"
    with locate(url).stage(CHECKPOINT, overwrite=False):
        cloud.put(url, {"notes.txt": b"mine"})
    assert condition(locate(url)) == "unfinished"
    with pytest.raises(FileExistsError, match="is no checkpoint"):
        save(url, 1)
    with pytest.raises(FileExistsError, match="is no checkpoint"):
        checkpoint.Manager(f"{bucket}/run").save(1, tree(1))
    locate(url).delete()
    assert cloud.objects(url) == {"notes.txt": b"mine"}


def test_a_run_passes_over_what_dead_saves_left_and_then_clears_it(cloud, url, monkeypatch):
    monkeypatch.setattr(cloud.gcs, "page", 1000)
    manager = checkpoint.Manager(url, keep=2)
    with (locate(url) / "2").stage(CHECKPOINT, overwrite=False):
        [probe] = set(cloud.keys(f"{url}/2")) - {"fnopt.json"}
    cloud.put(url, {f"1/{probe}": b""})  # As a kill leaves it before there is a marker.
    assert (manager.latest_step(), locate(url).children()) == (None, ["1", "2"])
    for step in (2, 3):
        manager.save(step, tree(step))
    assert (manager.steps(), locate(url).children()) == ([2, 3], ["2", "3"])
    cloud.reset()
    manager.save(4, tree(4))
    assert len(cloud.log) <= 50
    cloud.reset()
    assert checkpoint.Manager(url).resume(tree(0))[0] == 4
    assert len(cloud.log) <= 15


def test_the_demo_looks_for_its_run_in_a_bucket(url, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint.Manager(url).save(1, {"text": "another"})
    assert main(["demo", "--dir", url]) == 2
    assert f"{url} holds a run on another text" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_retention_spares_checkpoints_within_a_numbered_folder(cloud, url):
    with (locate(url) / "1").stage(CHECKPOINT, overwrite=False):
        pass
    for step in (1, 2):
        save(f"{url}/{step}/model", step)
    cloud.put(url, {"2/model/_METADATA": None, "2/model/commit_success.txt": None})
    checkpoint.Manager(url).save(3, tree(3))
    assert [read(f"{url}/{step}/model") for step in (1, 2)] == [1, 2]


def test_a_deletion_that_was_cut_short_gives_up_nothing_newer(cloud, url):
    save(url, 1)
    cloud.hook = lambda r: r.refusal(403) if r.method == "DELETE" else cloud.forward(r)
    with pytest.raises(PermissionError):
        locate(url).delete()
    cloud.reset()
    cloud.put(url, {"mine.csv": b"mine"})
    with pytest.raises(FileExistsError, match="is no checkpoint"):
        save(url, 2)
    locate(url).delete()
    assert cloud.objects(url) == {"mine.csv": b"mine"}


def test_a_page_that_google_refuses_once_hides_no_step(cloud):
    def hook(request):
        if "pageToken" not in request.target:
            return cloud.forward(request)
        cloud.hook = cloud.forward
        return request.refusal(401)

    manager = checkpoint.Manager(f"{cloud.new_bucket('gs')}/run")
    for step in (1, 2):
        manager.save(step, tree(step))
    cloud.hook = hook
    assert manager.latest_step() == 2


def test_a_wrong_answer_is_no_damage(cloud, url):
    def answering(answers):
        cloud.hook = lambda r: ("process_0" in r.target and next(answers, 0)) or cloud.forward(r)

    save(url, 1)
    answering(iter([(204, {}, b"")]))
    assert_same(checkpoint.load(url), tree(1))
    answering(itertools.repeat((200, {}, b"<html>Sign in</html>")))
    with pytest.raises(OSError, match="not that of an object store"):
        checkpoint.load(url)
    cloud.hook = lambda request: (200, {}, b"<html>" + servers.SECRET.encode())
    with pytest.raises(OSError, match="Cannot save") as error:
        save(url, 2)
    assert servers.SECRET not in str(error.value)


def test_data_is_unfinished_only_without_a_merged_index(cloud, url):
    save(url, 1)
    cloud.put(url, {key: None for key in cloud.keys(url) if "/" not in key})
    assert condition(locate(url)) == "finished"
    cloud.put(url, {key: None for key in cloud.keys(url) if key.startswith("d/")})
    assert condition(locate(url)) == "unfinished"
    checkpoint.save(url, tree(2))
    assert (read(url), len(cloud.keys(url))) == (2, FILES)


def test_a_run_is_not_new_because_google_refuses_to_list_it(cloud):
    url = f"{cloud.new_bucket('gs')}/run"
    assert (checkpoint.Manager(url).resume(0), cloud.keys(url)) == ((None, 0), [])
    checkpoint.Manager(url).save(1, 1)
    cloud.hook = lambda r: r.refusal(403) if "startOffset" in r.target else cloud.forward(r)
    with pytest.raises(PermissionError, match="a listing lacks an object"):
        checkpoint.Manager(url).resume(0)


@pytest.mark.parametrize("refusal", [(403, "InvalidAccessKeyId"), (400, "ExpiredToken")])
def test_rotated_credentials_are_looked_up_again(cloud, monkeypatch, refusal):
    def hook(request):
        is_old = "=dummy-old/" in request.headers["authorization"]
        return request.refusal(*refusal) if is_old else (404, {}, b"")

    bucket = cloud.new_bucket("s3")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-old")
    file, cloud.hook = locate(f"{bucket}/file"), hook
    with pytest.raises(PermissionError):
        file.read(1)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-new")
    assert file.read(1) is None


@pytest.mark.parametrize("stride", [4, pytest.param(1, marks=pytest.mark.slow)])
def test_credentials_may_expire_at_any_request_of_a_save_or_a_load(cloud, monkeypatch, stride):
    def hook(request):
        nonlocal valid, requests
        if (requests := requests + 1) == point:
            valid += 1
            os.environ["AWS_ACCESS_KEY_ID"] = f"dummy-{valid}"
        if f"=dummy-{valid}/" not in request.headers["authorization"]:
            return request.refusal(400, "ExpiredToken")
        return cloud.forward(request)

    if os.environ.get("FNOPT_TEST_MINIO"):
        pytest.skip("MinIO checks the signature, and knows only one key.")
    monkeypatch.setattr(_store, "OBJECT_BYTES", 4000)
    monkeypatch.setattr(_store, "OBJECTS_AT_ONCE", 1)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-0")
    bucket, valid, cloud.hook = cloud.new_bucket("s3"), 0, hook
    for point in itertools.count(stride, stride):
        state, requests = {name: np.full(999, point + ord(name)) for name in "ab"}, 0
        state["tied"] = state["a"]
        checkpoint.save(f"{bucket}/{point}", state)
        assert_same(checkpoint.load(f"{bucket}/{point}"), state)
        if requests < point:
            break
    assert valid * stride > 20


def test_throttling_is_outlasted_and_a_dead_server_is_not_waited_for(cloud, url, monkeypatch):
    def hook(request):
        is_throttled = "process_0" in request.target and next(refusals, None)
        return request.refusal(429) if is_throttled else cloud.forward(request)

    # With the real delays, this many tries take over four minutes.
    refusals, cloud.hook = itertools.repeat(True, 15), hook
    save(url, 1)
    assert (read(url), next(refusals, None)) == (1, None)
    run_out_of_patience_once(monkeypatch)
    monkeypatch.setattr(
        _client, "RETRIES", {"max_retries": 9999, "max_delay": "9ms", "initial_delay": "1ms"}
    )
    for name, value in servers.environment("http://127.0.0.1:9").items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConnectionError, match="cannot be reached"):
        checkpoint.load(url)


def test_a_folder_that_a_console_made_is_empty(cloud, url):
    cloud.put(url, {"": b""})
    assert locate(url).children() == []
    checkpoint.save(url, tree(1))
    locate(url).delete()
    assert cloud.keys(url) == []


def test_pytorch_formats_stay_local(cloud, bucket, tmp_path, capsys):
    local = tmp_path / "dcp"
    interop.write(local, tree(1), "dcp")
    cloud.upload(local, f"{bucket}/dcp")
    for argv in (
        ["inspect", f"{bucket}/dcp"],
        ["convert", f"{bucket}/w.pt", str(tmp_path / "out")],
        ["convert", str(local), f"{bucket}/w.safetensors"],
    ):
        assert main(argv) == 2
        assert "PyTorch's formats need a local" in capsys.readouterr().err


def test_copies_object_by_object(cloud, bucket, tmp_path):
    cloud.upload(VERSION_1, f"{bucket}/released")
    checkpoint.verify(f"{bucket}/released")
    assert_same(checkpoint.load(f"{bucket}/released"), contents())
    save(f"{bucket}/released", 2)
    copy = cloud.download(f"{bucket}/released", tmp_path / "copy")
    checkpoint.verify(copy)
    assert_same(checkpoint.load(copy), tree(2))
    assert_same(ocp.v1.load(copy), tree(2))


@pytest.fixture(scope="module")
def orbax_trees(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax")
    state = {
        "w": spread(np.arange(4096.0, dtype=np.float32), "x"),
        "key": jax.random.key(1),
        "n": 3,
    }
    ocp.v1.save(folder / "items", state)
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(folder / "files", state)
    return folder, state


@pytest.mark.parametrize("name", ["items", "files"])
def test_what_orbax_wrote_loads_converts_and_is_not_overwritten(cloud, url, orbax_trees, name):
    folder, state = orbax_trees
    cloud.upload(folder / name, url)
    assert_same(checkpoint.load(url), state)
    with pytest.raises(FileExistsError, match="of Orbax's cannot be replaced safely"):
        save(url, 1)
    assert main(["convert", url, f"{url}2"]) == 0
    locate(url).delete()
    assert cloud.keys(url) == []
    assert_same(checkpoint.load(f"{url}2"), state)


def test_a_damaged_step_of_orbax_can_be_saved_again(cloud, url, orbax_trees, tmp_path):
    step = shutil.copytree(orbax_trees[0] / "files", tmp_path / "step")
    (step / "_METADATA").write_text('{"tree_metadata"')
    cloud.upload(step, f"{url}/5")
    manager = checkpoint.Manager(url)
    manager.save(5, "new")
    assert manager.resume("") == (5, "new")


def test_convert_copies_there_and_back(url, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr(_output, "LINE_SECONDS", 0)
    back, part = str(tmp_path / "back"), str(tmp_path / "part")
    assert main(["convert", str(VERSION_1), url]) == main(["convert", url, back]) == 0
    assert "Copying: 2.7 kB of 2.7 kB" in capsys.readouterr().err
    assert_same(checkpoint.load(back), contents())
    arrays = {n: e for n, e in checkpoint.metadata(VERSION_1).items() if hasattr(e, "shape")}
    assert arrays.items() <= checkpoint.metadata(back).items()
    assert main(["convert", url, part, "--keys", "params.head"]) == 0
    assert_same(checkpoint.load(part), {"params": {"head": contents()["params"]["head"]}})


def test_convert_does_not_copy_damage(cloud, url, tmp_path, capsys):
    save(url, 1)
    cloud.put(url, {key: bytes(16_004) for key in cloud.keys(url) if "process_0" in key})
    assert main(["convert", url, str(tmp_path / "copy")]) == 2
    assert "'large' cannot be read" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_small_arrays_share_requests(cloud, url, monkeypatch):
    def request(self, name, box, request=_read.FnoptSource.request):
        wait = request(self, name, box)
        return lambda: all_requested.set() or wait()

    def hook(request):
        if "process_0" in request.target:
            all_requested.wait()
        return cloud.forward(request)

    arrays = {f"w{i}": np.full(1024, i, np.float32) for i in range(300)}
    checkpoint.save(url, arrays)
    assert len(cloud.log) <= 25
    cloud.reset()
    all_requested, cloud.hook = threading.Event(), hook
    monkeypatch.setattr(_read.FnoptSource, "request", request)
    assert_same(checkpoint.load(url), arrays)
    assert len(cloud.log) <= 25


def test_large_arrays_span_objects_and_keys_reads_only_its_own(cloud, url, monkeypatch):
    monkeypatch.setitem(_store._REMOTE_OPTIONS, "target_data_file_size", 2**18)
    monkeypatch.setattr(_store, "OBJECT_BYTES", 2**18)
    monkeypatch.setattr(_read, "REMOTE_WINDOW", (2**20, 4096))
    arrays = {f"w{i}": np.full(2**16, i, np.float32) for i in range(10)}
    checkpoint.save(url, arrays)
    assert max(exchange.sent for exchange in cloud.log) < 1.1 * 2**18
    assert_same(checkpoint.load(url), arrays)
    cloud.reset()
    checkpoint.load(url, keys="w3")
    assert sum(exchange.received for exchange in cloud.log) < 1.2 * 2**18


def save_together(url):
    class Failing(checkpoint.SavePlanner):
        def transform(self, name, value):
            return Unreadable() if name == "own1" else value

    class Unreadable:
        shape, dtype = (1,), np.dtype("float32")

        def __array__(self, dtype=None, copy=None):
            raise OSError(errno.EIO, "Unreadable")

    rank, values = jax.process_index(), np.arange(4096, dtype=np.float32)
    state = {"w": spread(values, "x"), f"own{rank}": np.full(999, rank)}
    checkpoint.save(f"{url}/one", state)
    checkpoint.save_async(f"{url}/one", state, overwrite=True).result()
    with pytest.raises(OSError, match="Cannot save .*: Unreadable"):
        checkpoint.save(f"{url}/one", state, overwrite=True, planner=Failing())
    with pytest.raises(OSError, match="Cannot save .* process 1 is not visible"):
        checkpoint.save(f"{url}/{rank}/apart", state)
    with checkpoint.Manager(f"{url}/steps", keep=1) as manager:
        for step in (1, 2):
            manager.save_async(step, state)
    step, loaded = manager.resume(state)
    assert (step, manager.steps()) == (2, [2])
    for shard in loaded["w"].addressable_shards:
        assert_same(np.asarray(shard.data), values[shard.index])


@pytest.mark.parametrize(
    "bucket", [pytest.param("s3", marks=pytest.mark.slow), "gs"], indirect=True
)
def test_several_processes(cloud, url):
    processes.run(save_together, 2, url)
    checkpoint.verify(f"{url}/one")
    assert sorted(checkpoint.load(f"{url}/one")) == ["own0", "own1", "w"]
    assert len(cloud.keys(f"{url}/one")) == FILES + 1
