"""The callbacks that the `td` command adds to every fit."""
