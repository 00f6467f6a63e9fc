"""Devices, ops and graph passes that users write, in terms of tensors."""
