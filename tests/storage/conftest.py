import pytest

from tests.storage import bucket_faults


@pytest.fixture
def quick_retries():
    with bucket_faults.quick_retries():
        yield
