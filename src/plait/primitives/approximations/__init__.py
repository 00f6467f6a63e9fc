"""Loop forms of the math functions, for float32 and float64, in the operations of `plait.base.expr`."""
