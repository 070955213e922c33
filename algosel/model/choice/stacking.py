"""A model on top of another: their corrections add up."""

from dataclasses import replace

from algosel.model.choice import features
from algosel.model.choice.forest import Forest, join
from algosel.model.choice.novelty import Seen
from algosel.model.choice.predictor import Model


def stack(base: Model, top: Model) -> Model:
    """`top` holds what was learned beyond `base`. An algorithm that only one of them knows is that one's."""
    below, above = base.description, top.description
    learned = {
        # Intervals hold on the device that they were found on.
        (each.direction, each.name): each
        if below.device_key == above.device_key
        else replace(each, near=None, far=None)
        for each in below.algorithms
    }
    for each in above.algorithms:
        summed = replace(each, offset=each.offset + base.offset(each.signature))
        earlier = learned.get((each.direction, each.name))
        if earlier and each.fits(earlier.signature):  # a shipped base may have gained features since
            summed = replace(summed, config_fields=earlier.config_fields, details=earlier.details)
        learned[each.direction, each.name] = summed
    measured = {each.name for each in above.algorithms}
    inherited = {name: total for name, total in below.estimates.items() if name.split()[0] not in measured}
    description = replace(
        above,
        features=features.NAMES,
        algorithms=tuple(learned[key] for key in sorted(learned)),
        shortlist=below.shortlist,
        kernels=dict(sorted({**below.kernels, **above.kernels}.items())),
        estimates={**below.estimates, **above.estimates, **inherited},
    )

    def read_forest(direction: str, counted: bool) -> Forest:
        return join(
            [
                [trees for model in (base, top) if (trees := model.trees_of(each.signature, counted))]
                for each in description.of_direction(direction)
            ]
        )

    return Model(description, top.folder, read_forest, lambda: Seen.joined([base.seen, top.seen]))
