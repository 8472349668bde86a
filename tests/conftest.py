import os

import jax
import pytest

from tests.storage import servers

# No test may reach for a cloud. TensorStore reads these, and child processes inherit them.
os.environ.update(servers.environment("http://127.0.0.1:9"))

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def compiles():
    """A function that returns how many programs XLA has compiled during this test."""
    events = []

    def listen(event, duration, **_):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield lambda: events.count("/jax/core/compile/backend_compile_duration")
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="session")
def running_cloud():
    if reason := servers.missing():
        pytest.skip(reason)
    with servers.cloud() as cloud:
        yield cloud


@pytest.fixture
def cloud(running_cloud):
    """The loopback server behind every s3:// and gs:// URL."""
    yield running_cloud
    running_cloud.reset()


@pytest.fixture(params=["s3", "gs"])
def bucket(request, cloud):
    """The URL of a new bucket."""
    return cloud.new_bucket(request.param)


@pytest.fixture
def example_buckets(cloud):
    """The buckets that the manual names."""
    for scheme in ("s3", "gs"):
        cloud.new_bucket(scheme, "my-bucket")


def pytest_ignore_collect(collection_path, config):
    """Looking for doctests would import every helper and slow suite, and all that those need."""
    is_test = any(map(collection_path.match, config.getini("python_files")))
    return True if collection_path.suffix == ".py" and not is_test else None
