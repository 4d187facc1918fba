"""The settings schema, config loading and size presets. Imports no JAX."""
