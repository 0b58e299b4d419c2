"""The configs that ship with qfleet. Each file's first line says what it is for."""

from importlib.resources import files

from qfleet_core.errors import BadInputError, did_you_mean


def names() -> list[str]:
    found = (entry.name for entry in files(__name__).iterdir())
    return sorted(name.removesuffix(".yaml") for name in found if name.endswith(".yaml"))


def text(name: str) -> str:
    if name not in names():
        raise BadInputError(
            f"There is no preset {name}.{did_you_mean(name, names())} `qfleet presets` lists them."
        )
    return (files(__name__) / f"{name}.yaml").read_text(encoding="utf-8")


def summary(name: str) -> str:
    return text(name).splitlines()[0].removeprefix("# ")
