"""ScaleWeaver: Reference Attention on Infinity."""
