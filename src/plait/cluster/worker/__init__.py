"""The process that serves its devices to clients."""
