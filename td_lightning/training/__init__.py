"""How a task is trained, whichever task it is."""
