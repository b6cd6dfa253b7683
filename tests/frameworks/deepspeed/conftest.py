import os

os.environ.update(DS_ACCELERATOR="cpu")
