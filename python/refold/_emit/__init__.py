"""From a program to FX."""
