"""What is decided across stages: which share a kernel, what is skipped or repeated, and how rows are cut."""
