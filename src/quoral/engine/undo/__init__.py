"""Takes back the effects of unused branches, and of executions that are cancelled or fail."""
