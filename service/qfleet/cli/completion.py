"""What the shell offers after Tab. Where nothing is offered, it falls back on file names."""

from qfleet.settings import presets


def preset_names(incomplete: str) -> list[tuple[str, str]]:
    names = (name for name in presets.names() if name.startswith(incomplete))
    return [(name, presets.summary(name)) for name in names]


def config_keys(incomplete: str) -> list[str]:
    from qfleet_core.config import Config

    keys = []
    for name, field in Config.model_fields.items():
        section = getattr(field.annotation, "model_fields", None)
        keys += [f"{name}.{key}=" for key in section] if section else [f"{name}="]
    return [key for key in keys if key.startswith(incomplete)]
