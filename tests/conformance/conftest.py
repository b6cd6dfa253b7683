import pytest

import unstick
from conformance import cpp_client


@pytest.fixture(params=[unstick, cpp_client], ids=["python", "cpp"])
def client(request):
    """What has the Publisher and the Subscriber under test."""
    return request.param
