"""Arms: the runs that differ in their seed and in nothing else, and the labels that tell arms apart."""

from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ssl3d.core.notation import flatten
from ssl3d.core.settings import digest
from ssl3d.runs.lineage import GIVEN, history_of
from ssl3d.runs.naming import grouped
from ssl3d.runs.outcomes import Outcome


class Label(NamedTuple):
    name: str
    settings: str = ""
    """The settings that tell it from its namesakes."""

    def __str__(self) -> str:
        return f"{self.name} ({self.settings})" if self.settings else self.name

    def plus(self, settings: str) -> "Label":
        return Label(self.name, ", ".join(filter(None, [self.settings, settings])))


@dataclass(eq=False)
class Arm:
    """The runs that differ only in their seed."""

    settings: dict[str, Any]
    """All that is hashed but the seed, under dotted keys."""
    encoder: Label
    pretext: Label
    dataset: str
    """What its runs have learnt from, with any earlier stages. For a given model it is the model's name."""
    variant: str = ""
    """The settings that tell it from an arm with the same encoder, pretext and dataset."""
    runs: dict[int, Outcome] = field(default_factory=dict)
    control: "Arm | None" = None
    is_outdated: bool = False
    """Whether its study was launched since with other code for its components, or with other data."""

    @property
    def is_control(self) -> bool:
        return self.pretext.name == "none"

    @property
    def is_given(self) -> bool:
        return self.pretext.name == GIVEN

    @property
    def is_pretrained(self) -> bool:
        """Whether its runs took steps here."""
        return not (self.is_control or self.is_given)

    @property
    def names(self) -> tuple[str, str, str]:
        """The encoder, pretext and dataset. Arms that share them are settings of one method."""
        return self.encoder.name, self.pretext.name, self.dataset

    @property
    def differences(self) -> str:
        """All settings that tell it from other arms."""
        told = self.encoder.settings, self.pretext.settings, self.variant.replace("encoder.", "")
        return ", ".join(filter(None, told))

    @property
    def method(self) -> Label:
        return Label("untrained" if self.is_control else self.pretext.name, self.pretext.settings).plus(
            self.variant
        )

    def __str__(self) -> str:
        source = "" if self.is_control else f" as {self.dataset}" if self.is_given else f" on {self.dataset}"
        return f"{self.encoder}, {self.method}{source}"


def form_arms(runs: list[Outcome], outdated: Container[str] = ()) -> list[Arm]:
    """Group the runs into arms, and give each arm its control where that is among them."""
    arms: dict[str, Arm] = {}
    for run in runs:
        record = run.record
        settings = flatten(record.identity or record.settings)
        seed = settings.pop("seed")
        labels = Label(settings["encoder"]), Label(settings["pretext"])
        arm = arms.setdefault(digest(settings), Arm(settings, *labels, history_of(record)))
        arm.runs[seed], arm.is_outdated = run, record.id in outdated
    controls = {_network(arm): arm for arm in arms.values() if arm.is_control}
    for arm in arms.values():
        arm.control = None if arm.is_control else controls.get(_network(arm))
    _label(list(arms.values()))
    return list(arms.values())


def _network(arm: Arm) -> str:
    return digest({key: x for key, x in arm.settings.items() if key.startswith(("encoder", "points"))})


def _label(arms: list[Arm]) -> None:
    # The pretext decides the pooling, so that is no reason for a row of its own.
    for arm, text in _differences(arms, lambda arm: arm.encoder, "encoder.", but="encoder.pooling"):
        arm.encoder = arm.encoder.plus(text)
    for arm, text in _differences(arms, lambda arm: arm.pretext, "pretext."):
        arm.pretext = arm.pretext.plus(text)
    for arm, text in _differences(arms, lambda arm: (arm.encoder, arm.pretext, arm.dataset), ""):
        arm.variant = ", ".join(filter(None, [text, "outdated" * arm.is_outdated]))


def _differences(
    arms: list[Arm], alike: Callable[[Arm], Hashable], prefix: str, but: str = ""
) -> Iterable[tuple[Arm, str]]:
    """Yield each arm with its values of the settings under `prefix` that vary among the arms `alike`."""
    for group in grouped(arms, alike).values():
        keys = {key: None for arm in group for key in arm.settings if key.startswith(prefix) and key != but}
        varying = [key for key in keys if len({str(arm.settings.get(key)) for arm in group}) > 1]
        for arm in group:
            yield arm, ", ".join(f"{key.removeprefix(prefix)}={_value(arm, key)}" for key in varying)


def _value(arm: Arm, key: str) -> Any:
    """Return an arm's value of a setting, as people know it.

    A setting that was added later is hashed only once it is set, and 0.1.0 did not hash plugins.
    """
    settings = flatten(arm.runs[min(arm.runs)].record.settings)
    if key == "init" and settings.get(
        key
    ):  # `status` shows the name of the starting weights, not their hash.
        return settings[key].rpartition("/")[2]
    if key in arm.settings:
        return arm.settings[key]
    return settings.get(key, "unknown" if key.endswith("code_hash") else "default")
