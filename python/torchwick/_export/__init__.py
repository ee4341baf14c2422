"""Writes a model as a static site that runs it on the visitor's GPU. docs/export-format.md describes what it holds."""
