import os

os.environ.update(VERL_USE_EXTERNAL_MODULES="support.verl_on_cpu", VERL_PLATFORM="host")
