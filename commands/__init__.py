"""The commands of `ponderweaver`: argument parsing over `models` and `training`."""
