"""Files that Plait reads and writes."""
