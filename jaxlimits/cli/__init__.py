"""The `jaxlimits` command. It only parses, calls and prints, and imports JAX when it must."""
