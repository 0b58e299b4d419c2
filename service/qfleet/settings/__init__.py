"""From presets, files and overrides to a valid config."""
