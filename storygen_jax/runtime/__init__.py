"""Backend setup, multi-process coordination, sharding and logging."""
