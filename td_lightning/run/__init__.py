"""What the `td` command does around a task: configs, the run folder, results and W&B."""
