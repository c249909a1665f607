"""The targets of independent samples: labels, masks and numbers per cell."""
