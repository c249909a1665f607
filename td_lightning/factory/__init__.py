"""From a task's options and its data to a model, and the record that rebuilds it."""
