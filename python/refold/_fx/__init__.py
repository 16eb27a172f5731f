"""From an FX graph to the engine's program, and from a plan back to FX."""
