"""What the importers share: values that are known while tracing, and assumptions about sizes."""
