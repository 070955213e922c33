"""The convolutions of a torchvision or timm model, found by running it without data or weights."""

import difflib
import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from algosel.errors import ArgumentError, FileError
from algosel.workloads.network import Shape
from algosel.workloads.reading import Place, Reading

LIBRARIES = ("torchvision", "timm")

_USUAL_IMAGE = (3, 224, 224)
_USUAL_FRAMES = 16  # of a video
_LARGEST_REAL_INPUT = 1 << 24  # elements


def holder_of(name: str) -> str | None:
    """The first installed library that has a model of this name."""
    for library in LIBRARIES:
        try:
            if name in _names(library):
                return library
        except FileError:
            continue
    return None


def read(library: str, name: str, shapes: Sequence[Shape]) -> Reading:
    """`shapes` is empty, or holds a batch size or the input's shape."""
    source = f"{library}:{name}"
    if len(shapes) > 1 or (shapes and len(shapes[0]) not in (1, 4, 5)):
        raise ArgumentError(f"{source}: after @ comes a batch size, or a shape such as 8x3x224x224")
    names = _names(library)
    untagged = name.partition(".")[0] if library == "timm" else name  # as in resnet50.a1_in1k
    if untagged not in names:
        near = difflib.get_close_matches(name.lower(), names, n=3)
        hint = f"; did you mean {', '.join(near)}?" if near else ""
        raise FileError(f"{library} has no model {name!r}{hint}")
    build = _build_timm if library == "timm" else _build_torchvision
    with warnings.catch_warnings(action="ignore"):  # the libraries warn of weights, which play no part
        return _traced(source, lambda: build(name), shapes[0] if shapes else (1,))


def _names(library: str) -> list[str]:
    try:
        module = import_module("torchvision.models" if library == "torchvision" else library)
        return list(module.list_models())
    except Exception as error:  # beside the wrong PyTorch, torchvision raises RuntimeError
        raise FileError(
            f"reading a {library} model needs {library} and a PyTorch that matches it ({error}): "
            f"pip install {library}"
        ) from error


def _build_timm(name: str) -> tuple[Any, Shape]:
    model = import_module("timm").create_model(name, pretrained=False)
    return model, tuple(model.pretrained_cfg.get("input_size") or _USUAL_IMAGE)


def _build_torchvision(name: str) -> tuple[Any, Shape]:
    models = import_module("torchvision.models")
    builder = models.get_model_builder(name)
    # Detection and segmentation models download their backbone's weights unless told not to.
    options = {each: None for each in inspect.signature(builder).parameters if each.startswith("weights")}
    published = getattr(models.get_model_weights(name), "DEFAULT", None)
    preset = published.transforms() if published else None
    size = getattr(preset, "crop_size", None) or getattr(preset, "resize_size", None)
    frames = (_USUAL_FRAMES,) if ".video." in builder.__module__ else ()
    return builder(**options), (3, *frames, size[0], size[-1]) if size else _USUAL_IMAGE


def _traced(source: str, build: Callable[[], tuple[Any, Shape]], given: Shape) -> Reading:
    """On the meta device, except for a model that needs values as it is built, or as it runs."""
    import torch

    from algosel.workloads.tracing import trace

    failure: Exception | None = None
    shape: Shape = ()
    for built_on, run_on in (("meta", "meta"), ("cpu", "meta"), ("cpu", "cpu")):
        if run_on == "cpu" and math.prod(shape) > _LARGEST_REAL_INPUT:
            break
        reading = Reading(source)
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                with torch.device(built_on):
                    model, image = build()
                shape = given if len(given) > 1 else (*given, *image)
                trace(reading, model.eval().to(run_on), torch.rand(shape, device=run_on))
                return reading
        except Exception as error:  # a model's own code may raise anything
            failure = error
    doing = f"run on an input of {'x'.join(map(str, shape))}" if shape else "be built"
    if not reading.found:
        raise FileError(f"{source}: cannot {doing}: {failure}") from failure
    reading.leave_out(Place("the rest of the model"), f"it cannot {doing}: {failure}")
    return reading
