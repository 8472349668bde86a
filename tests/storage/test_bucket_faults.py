"""A seeded sample of the sweeps, and the moments at which each rule of the commit matters."""

import errno

import pytest

from fnopt import checkpoint
from fnopt._storage import locate
from fnopt.checkpoint.format import condition
from fnopt.cli import main
from tests.storage import bucket_faults
from tests.storage.bucket_faults import FILES, read, save

pytestmark = pytest.mark.usefixtures("quick_retries")


def test_kills_lost_answers_and_outages(cloud, bucket):
    # Moto is slow, and the stand-in for GCS is not.
    scenes = ["overwrite"] if bucket.startswith("s3") else bucket_faults.SCENES
    assert bucket_faults.faults(cloud, bucket, 1, scenes=scenes).total() == 3 * len(scenes)


def test_a_rival_at_any_request(cloud, bucket):
    scenes = ["first saves", "save, delete"] if bucket.startswith("s3") else bucket_faults.RIVALS
    assert bucket_faults.rivals(cloud, bucket, 2, scenes=scenes).total() == 2 * len(scenes)


def test_three_writers_and_a_reader(cloud, bucket):
    assert bucket_faults.races(cloud, bucket, 2).total() == 2


def once(cloud, matches, handler):
    def hook(request):
        if not matches(request):
            return cloud.forward(request)
        cloud.hook = cloud.forward
        return handler(request)

    cloud.hook = hook


def is_commit(request):
    return request.writes("fnopt.json") and b'"crc32c"' in request.body


@pytest.fixture
def url(bucket):
    save(f"{bucket}/run", 1)
    return f"{bucket}/run"


def test_a_commit_whose_answer_is_lost_is_no_defeat(cloud, url):
    once(cloud, is_commit, lambda request: cloud.forward(request) and request.refusal(503))
    save(url, 2)
    assert (read(url), len(cloud.keys(url))) == (2, FILES)


@pytest.mark.parametrize("status", [400, 503])
def test_a_commit_that_arrives_after_the_save_gave_up_is_whole(cloud, url, status):
    late = []

    def hook(request):
        if not is_commit(request):
            return cloud.forward(request)
        late.append(request)
        return request.refusal(status)

    cloud.hook = hook
    with pytest.raises(OSError, match="Either the new checkpoint or what was there before"):
        save(url, 2)
    assert read(url) == 1
    cloud.forward(late[0])
    assert read(url) == 2


def test_a_rival_that_commits_first_wins(cloud, url):
    once(cloud, is_commit, lambda request: save(url, 3) or cloud.forward(request))
    with pytest.raises(OSError, match="Another writer saved") as error:
        save(url, 2)
    assert error.value.errno == errno.ESTALE
    assert (read(url), len(cloud.keys(url))) == (3, FILES)


def test_a_rival_that_commits_next_keeps_its_data(cloud, url):
    once(cloud, is_commit, lambda request: (cloud.forward(request), save(url, 3))[0])
    save(url, 2)
    checkpoint.verify(url)  # It would warn if the first writer had left its files for Orbax.
    assert (read(url), len(cloud.keys(url))) == (3, FILES)


@pytest.mark.parametrize("is_lax", [False, True])
def test_a_deletion_stops_a_first_save(cloud, bucket, is_lax):
    def delete_first(request):
        locate(url).delete()
        if is_lax:  # Like MinIO, which ignores the condition where there is no object.
            cloud.put(url, {"fnopt.json": request.body})
        return cloud.forward(request)

    url = f"{bucket}/run"
    once(cloud, is_commit, delete_first)
    with pytest.raises(OSError, match="Another writer"):
        save(url, 2)
    assert read(url) is None
    assert cloud.keys(url) in ([], ["fnopt.json"])


@pytest.mark.parametrize("name", ["commit_success.txt", "_METADATA"])
def test_a_save_that_ends_after_its_commit_is_stale_only_for_orbax(
    cloud, url, name, capsys, caplog
):
    def hook(request):
        is_refused = request.method != "GET" and name in request.target
        return request.refusal(403) if is_refused else cloud.forward(request)

    cloud.hook = hook
    save(url, 2)
    cloud.reset()
    assert "is saved, but its files for Orbax may be stale" in caplog.text
    assert (condition(locate(url)), read(url)) == ("finished", 2)
    with pytest.warns(UserWarning, match="is intact. Its files for Orbax are stale"):
        checkpoint.verify(url)
    assert main(["verify", url]) == 0
    assert "are stale" in capsys.readouterr().out
    assert main(["convert", url, url, "--overwrite"]) == 0
    checkpoint.verify(url)
    assert (read(url), len(cloud.keys(url))) == (2, FILES)
