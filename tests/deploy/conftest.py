import os

import pytest

# They need tools that tools/test-deploy installs.
if not os.environ.get("UNSTICK_TEST_DEPLOY"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def site(short_path):
    from support.containers import Site

    with Site(short_path) as site:
        yield site
