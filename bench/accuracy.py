"""Top-1 accuracy of a running service, on a folder of photos whose sorted order is the class index.

python -m bench.accuracy http://127.0.0.1:8080 FOLDER
"""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import click

from pixrelay.imaging.payload import media_type

CONNECTIONS = 4


def ask(url: str, photo: Path | None = None) -> Any:
    body = photo.read_bytes() if photo else None
    request = Request(url, body, {"Content-Type": "application/octet-stream"})
    try:
        with urlopen(request, timeout=60) as reply:
            return json.load(reply)
    except HTTPError as error:
        detail = error.read().decode(errors="replace")
        raise click.ClickException(f"{photo or url}: {error.code} {detail}") from None
    except OSError as error:
        raise click.ClickException(f"{url}: {error}") from None


def is_image(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return media_type(file.read(256)) is not None


@click.command()
@click.argument("url")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--model", help="Default: the first that the service lists.")
def main(url: str, folder: Path, model: str | None) -> None:
    """Post each photo in FOLDER to the service at URL, and print how many it gets right."""
    photos = sorted(filter(is_image, folder.iterdir()))
    if not photos:
        raise click.ClickException(f"{folder} has no images")
    models = f"{url.rstrip('/')}/v1/models"
    model = model or ask(models)["models"][0]

    def best_class(photo: Path) -> int:
        return int(ask(f"{models}/{model}:predict", photo)["predictions"][0][0]["index"])

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        right = sum(answer == index for index, answer in enumerate(pool.map(best_class, photos)))
    click.echo(f"{model}: top-1 {right / len(photos):.1%} ({right} of {len(photos)} photos)")


if __name__ == "__main__":
    main()
