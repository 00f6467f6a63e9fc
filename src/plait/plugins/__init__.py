"""Devices and ops that users write, in terms of tensors."""
