"""One file for each subcommand. Its ``main(arguments, imports)`` returns the exit status."""
