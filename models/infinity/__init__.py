"""Infinity: a text-to-image transformer that predicts bits, one scale at a time."""
