"""A stored episode as a GIF."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from spillway import ConflictError, Dataset, InvalidInputError, Store, UnavailableError
from trainer.settings.rendering import RenderConfig
from trainer.settings.run import store_url
from trainer.settings.saved import read_saved

_LEAST_EDGE, _SHOWN_EDGE = 5, 320
_MOST_CHANNELS = 16
# For channels that each show one kind of object. They are Okabe and Ito's, which the colour-blind can tell apart.
_COLOURS = np.array(
    [(230, 159, 0), (255, 255, 255), (86, 180, 233), (0, 158, 115), (240, 228, 66), (0, 114, 178), (213, 94, 0)]
    + [(204, 121, 167), (150, 150, 150), (120, 60, 20)] * 3,
    np.uint8,
)


def render(options: RenderConfig) -> str:
    run = Path(os.path.expanduser(options.run))
    saved = read_saved(run).config
    if not saved.get("dataset") or saved.get("storage", "store") != "store":
        raise InvalidInputError(f"the run in {run} kept no episodes, since it did not have --storage store")
    with _store_of(run, options.store or saved.get("store")) as store:
        dataset = store.dataset(saved["dataset"])
        field = _image_field(dataset.info()["fields"], options.field)
        episodes = dataset.episodes()
        index = _best(episodes) if options.episode is None else options.episode
        observations = _values_of(dataset, index, field)
    out = Path(os.path.expanduser(options.out or run / "episode.gif"))
    pictures = _pictures(observations)
    next(pictures).save(out, "GIF", save_all=True, append_images=pictures, duration=1000 // options.fps, loop=0)
    whole = "" if episodes["complete"][index] else ", and is not stored whole"
    total = episodes["return"][index]
    return f"Wrote {out}. The episode has {len(observations):,} steps and a return of {total:g}{whole}."


def _store_of(run: Path, named: str | None) -> Store:
    if named or not (run / "store").is_dir():
        if (url := store_url(named)) is None:
            raise InvalidInputError(f"{run} has no store of its own; name the one that has its dataset with --store")
        return Store(url)
    try:
        return Store(data=run / "store")
    except UnavailableError as error:
        raise ConflictError(f"{error}. If the run is still training, pass its store's URL as --store") from None


def _image_field(fields: list[dict[str, Any]], name: str | None) -> dict[str, Any]:
    named = [one for one in fields if (one["name"] == name if name else one["path"][0] == "obs")]
    for field in named:
        shape = field["shape"]
        if len(shape) in (2, 3) and sorted(shape)[-2] >= _LEAST_EDGE and min(shape[::2]) <= _widest_channel(shape):
            return field
    found = ", ".join(f"{one['name']!r} has shape {tuple(one['shape'])}" for one in named or fields)
    raise InvalidInputError(f"{f'field {name!r} is not' if name else 'no observation is'} an image: {found}")


def _widest_channel(shape: list[int]) -> int:
    return _MOST_CHANNELS if len(shape) == 3 else shape[0]


def _best(episodes: dict[str, np.ndarray]) -> int:
    """The one that the dashboard lists first. If retention has left none whole, it is the best of what there is."""
    if not len(episodes["return"]):
        raise InvalidInputError("the run's dataset has no episodes")
    return int(np.lexsort((-episodes["return"], ~episodes["complete"]))[0])


def _values_of(dataset: Dataset, index: int, field: dict[str, Any]) -> np.ndarray:
    values = dataset.episode(index, fields=field["name"]).data
    for key in field["path"]:
        values = values[key]
    return values


def _pictures(steps: np.ndarray) -> Iterator[Image.Image]:
    """The brightness is settled once for the whole episode, so that it does not flicker."""
    if steps.ndim == 4 and steps.shape[3] > _MOST_CHANNELS:  # channels first: colours, or a stack with the newest last
        steps = np.moveaxis(steps, 1, 3) if steps.shape[1] == 3 else steps[:, -1]
    low, high = (0, 255) if steps.dtype == np.uint8 and steps.max() > 1 else (np.nanmin(steps), np.nanmax(steps))
    times = max(1, _SHOWN_EDGE // max(steps.shape[1:3]))
    for step in steps:
        if step.ndim == 3 and step.shape[2] not in (1, 3):
            pixels = _objects(step)
        else:
            scaled = (np.nan_to_num(step.astype(np.float32)) - float(low)) / ((float(high) - float(low)) or 1)
            pixels = (255 * scaled.clip(0, 1)).round().astype(np.uint8).reshape(*step.shape[:2], -1).squeeze()
        picture = Image.fromarray(pixels)
        yield picture.resize((picture.width * times, picture.height * times), Image.Resampling.NEAREST)


def _objects(channels: np.ndarray) -> np.ndarray:
    """The rarest kind is painted last, so that bricks do not hide the ball."""
    pixels, is_there = np.zeros((*channels.shape[:2], 3), np.uint8), channels != 0
    for channel in np.argsort(is_there.sum(axis=(0, 1)), kind="stable")[::-1]:
        pixels[is_there[..., channel]] = _COLOURS[channel]
    return pixels
