"""The on-disk format of run directories and exports."""
