"""Validating a config tree, with errors that name the key, the value and the fix."""

from collections.abc import Iterator
from difflib import get_close_matches

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from qfleet_core.config import Config
from qfleet_core.config_text import Tree, leaves
from qfleet_core.errors import BadInputError

_SHOWN_CHARACTERS = 200


def known_keys(model: type[BaseModel] = Config, prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from known_keys(field.annotation, f"{prefix}{name}.")


def validate(tree: Tree, given: Tree) -> Config:
    """The config in `tree`. `given` is the part that the user wrote, all of which must count."""
    try:
        config = Config.model_validate(tree)
    except ValidationError as error:
        # A misspelt key also leaves the right one missing, and is the better thing to report.
        first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        raise BadInputError(_explain(first, dict(leaves(tree)))) from None
    refuse_inert(given, config.inert_keys())
    return config


def refuse_inert(given: Tree, inert: dict[str, str]) -> None:
    """Refuses a key that would do nothing, unless it only says that something is off."""
    for key, value in leaves(given):
        need = inert.get(".".join(key.split(".")[:2]))
        if need and value is not False and value is not None and value != {}:
            raise BadInputError(f"{key}={_show(value)} would have no effect: it needs {need}.")


def _explain(details: ErrorDetails, written: Tree) -> str:
    key = ".".join(map(str, details["loc"]))
    problem = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not details["loc"]:
        return problem
    match details["type"]:
        case _ if key.startswith("env.wrappers"):
            return (
                f"env.wrappers={_show(written.get('env.wrappers', details['input']))}: "
                "should be a list, each entry module:name or {id: module:name, kwargs: {...}}."
            )
        case "extra_forbidden":
            key = next(full for full in written if f"{full}.".startswith(f"{key}."))
            return f"{key} is not a setting.{_suggest(key)}"
        case "missing" if key in ("env", "env.id"):
            return "env.id is missing. Name an environment, such as env.id=CartPole-v1."
        case "missing" if isinstance(details["loc"][-1], int):
            problem = "should be [channels, kernel, stride]"
        case "missing":
            return f"{key} is missing. A schedule needs start, end and env_steps, or is one number."
        case "model_type":
            problem = "should be a section of key: value pairs"
        case "tuple_type":
            problem = "should be a list in square brackets"
    # The fault may lie inside what was written: in a list, or in a schedule given as one number.
    whole = next((whole for whole in written if key.startswith(f"{whole}.")), key)
    value = written.get(whole, details["input"])
    if isinstance(value, list) and isinstance(details["loc"][-1], int):
        problem = f"{_show(details['input'])} {problem}"
    return f"{whole}={_show(value)}: {problem}."


def _show(value: object) -> str:
    """A value as it would be typed, or its beginning."""
    text = {"True": "true", "False": "false", "None": "null"}.get(repr(value), str(value))
    return text[:_SHOWN_CHARACTERS] + "..." * (len(text) > _SHOWN_CHARACTERS)


def _suggest(key: str) -> str:
    """Judges by the part that is wrong. A section's name would make all its keys look alike."""
    keys, parts = list(known_keys()), key.split(".")
    same_name = [known for known in keys if known.rpartition(".")[2] == parts[-1]]
    if len(same_name) == 1:
        return f" Did you mean {same_name[0]}?"
    section = max((f"{known}." for known in keys if key.startswith(f"{known}.")), default="")
    wrong = key.removeprefix(section)
    names = [known.removeprefix(section) for known in keys if known.startswith(section)]
    nearest = get_close_matches(wrong.lower(), names, n=1)
    nearest = nearest or [name for name in names if wrong in name.split("_")]
    if nearest:
        return f" Did you mean {section}{nearest[0]}?"
    return " `qfleet presets cartpole` shows the keys."
