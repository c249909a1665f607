"""Users' files as rows on a lattice: tables, arrays, and images or data sets on the hub."""
