"""Ops, values, graphs, and the one interface through which everything handles an op."""
