"""What clients and workers say to each other, and the connections that carry it."""
