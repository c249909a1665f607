"""A reader for each file format, and for frames. Each gives a file's raw columns."""
