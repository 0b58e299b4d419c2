"""What the shell offers after Tab. Where nothing is offered, it falls back on file names."""

from qfleet.settings import presets


def preset_names(incomplete: str) -> list[tuple[str, str]]:
    names = (name for name in presets.names() if name.startswith(incomplete))
    return [(name, presets.summary(name)) for name in names]


def config_keys(incomplete: str) -> list[str]:
    from qfleet.settings.validation import known_keys

    keys = (key for key in known_keys() if key == "seed" or key.count(".") == 1)
    return [f"{key}=" for key in keys if key.startswith(incomplete)]
