"""Torch modules, with their loading and sampling."""
