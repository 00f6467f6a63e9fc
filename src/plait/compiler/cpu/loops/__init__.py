"""Plain loops: how a stage gets its vectors and blocks, and the code for them."""
