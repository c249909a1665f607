"""Which model a task builds, given its arguments and its data."""
