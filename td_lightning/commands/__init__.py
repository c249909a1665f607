"""The subcommands of `td` that run no trainer."""
