"""The kinds of value that settings take."""

from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Whole = Annotated[int, BeforeValidator(_refuse_bool), Field(lt=2**62)]
Number = Annotated[float, BeforeValidator(_refuse_bool)]
Count = Annotated[Whole, Field(ge=1)]
Natural = Annotated[Whole, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_default=True,
        use_attribute_docstrings=True,
    )


class Schedule(Section):
    """A value that moves linearly from `start` to `end`. A plain number stands for a constant."""

    start: NonNegative
    end: NonNegative
    env_steps: Count

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, value: object) -> object:
        if isinstance(value, dict | Schedule):
            return value
        return {"start": value, "end": value, "env_steps": 1}

    @model_serializer(mode="wrap")
    def _to_number(self, as_mapping: SerializerFunctionWrapHandler) -> Any:
        return self.start if self.start == self.end else as_mapping(self)

    def at(self, env_steps: int) -> float:
        return self.start + (self.end - self.start) * min(1.0, env_steps / self.env_steps)


class FractionSchedule(Schedule):
    start: Fraction
    end: Fraction


class PositiveSchedule(Schedule):
    start: Positive
    end: Positive


class RateSchedule(Schedule):
    start: Positive
