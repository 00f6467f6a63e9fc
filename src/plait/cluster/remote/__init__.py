"""A worker's device, as its client sees it."""
