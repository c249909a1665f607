"""One lattice over several processes, each of which holds a slab of it."""
