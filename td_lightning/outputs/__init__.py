"""What a run leaves for its user: the run folder, tables, pictures and printed reports."""
