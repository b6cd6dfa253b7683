#!/bin/sh
# The bundle's `unstick`, which starts as the command that pip installs does.
PYTHONPATH=$(dirname "$0")/../python${PYTHONPATH:+:$PYTHONPATH} \
  exec "${PYTHON:-python3}" -c 'import _unstick_command; _unstick_command.main()' "$@"
