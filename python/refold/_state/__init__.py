"""The footprint: the part of the Python heap that a call reads and writes."""
