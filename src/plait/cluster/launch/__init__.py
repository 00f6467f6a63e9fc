"""The ways to start or find workers."""
