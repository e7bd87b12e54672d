"""A file for each family, with a `FAMILY` in it. Nothing else needs to name the file."""
