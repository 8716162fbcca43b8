"""The plugin system: hook specifications, base classes, options and the registry."""
