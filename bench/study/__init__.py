"""Does the rounding of served weights matter to GRPO? docs/study.md has the method and results."""
