"""A job as most users run it: `attach` on two FSDP2 ranks, and `unstick host`."""
