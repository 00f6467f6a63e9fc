"""Matrix products: how one is cut and laid out, and the routines that compute it."""
