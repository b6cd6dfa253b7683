# These compile the product again and need PyPI, so they run only by tools/test-packages.
collect_ignore = ["test_pip.py"]
