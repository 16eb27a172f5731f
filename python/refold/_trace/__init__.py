"""Runs a module into a program, and makes FX of that program. See docs/export.md.

`run.trace` is the first half and `exported.to_exported_program` the second.
"""
