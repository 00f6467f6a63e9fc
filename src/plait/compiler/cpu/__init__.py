"""The CPU schedule: vectors, register tiles, row-tile fusion and threads."""
