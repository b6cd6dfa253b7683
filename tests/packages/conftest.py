# These compile the product again and need PyPI, so they run only by scripts/test-packages.
collect_ignore = ["test_pip.py"]
