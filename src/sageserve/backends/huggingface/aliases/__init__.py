"""Last on the import path, so that an installed package of the same name wins."""
