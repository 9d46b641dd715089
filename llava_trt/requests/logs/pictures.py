"""The images of a file of requests: inline, beside the file, or at a URL that the user allows."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from llava_trt.client.addresses import HostRules
from llava_trt.client.remote_images import fetch_image
from llava_trt.errors import UserError
from llava_trt.options import LoadOptions
from llava_trt.requests.files.images import ImageStore
from llava_trt.requests.logs.unaskable import Unaskable, unaskable_as
from llava_trt.requests.options import DataOptions
from llava_trt.requests.questions import StoredImage
from llava_trt.vision.decode import decode_image
from llava_trt.vision.sources import parse_data_url

_URL = re.compile(r"\s*https?://", re.IGNORECASE)


class RequestImages(ImageStore):
    def __init__(self, folder: Path, settings: DataOptions, options: LoadOptions) -> None:
        super().__init__(folder)
        self.confined = False
        """Strangers may have written a logged request, and could name any picture on this machine."""
        self._rules = HostRules.parse(settings.allow_image_host)
        self._seconds = settings.image_timeout
        self._max_bytes, self._max_pixels = options.max_image_bytes, options.max_image_pixels
        self._fetched: dict[str, StoredImage] = {}
        self._sound: set[StoredImage] = set()

    def store(self, cell: Any, place: str) -> StoredImage:
        """Each is decoded once, so that a damaged one is found while its row can still be left out."""
        try:
            image = self._store(cell, place)
        except OSError as error:
            raise UserError(f"Cannot read {place}: {error.strerror}. Check the file.") from None
        if image not in self._sound:
            decode_image(image.load(), self._max_bytes, self._max_pixels)
            self._sound.add(image)
        return image

    def _store(self, cell: Any, place: str) -> StoredImage:
        if isinstance(cell, str) and cell.startswith("@@@langfuseMedia"):
            raise Unaskable("an image that is kept on the provider's side")
        if isinstance(cell, str) and _URL.match(cell):
            if cell not in self._fetched:
                self._fetched[cell] = super().store(self._fetch(cell.strip(), place), place)
            return replace(self._fetched[cell], name=place)
        if isinstance(cell, str) and cell[:5].lower() == "data:":
            cell = parse_data_url(cell, self._max_bytes, place).data
        elif isinstance(cell, str) and cell[:7].lower() == "file://":
            cell = unquote(cell[7:])
        return super().store(cell, place)

    def _file(self, text: str) -> Path | None:
        path = super()._file(text)
        if path and self.confined and not path.resolve().is_relative_to(folder := self._folder.resolve()):
            raise UserError(
                f"A request names the image {text!r:.200}, which lies outside {folder}. A log may come from "
                "strangers, so only files under its folder are read. Move the image or the log."
            )
        return path

    def _fetch(self, url: str, place: str) -> bytes:
        if not (self._rules.names or self._rules.networks):
            raise Unaskable(
                "a picture's URL, which is fetched only with --allow-image-host",
                f"{place} is a URL, and is fetched only if you allow its host. Give --allow-image-host {_host(url)}.",
            )
        # In a thread of its own, since a notebook's has an event loop already.
        with unaskable_as("a picture that could not be fetched"), ThreadPoolExecutor(1) as thread:
            fetching = fetch_image(url, f"the image of {place}", self._rules, self._max_bytes, self._seconds)
            return thread.submit(asyncio.run, fetching).result()


def _host(url: str) -> str:
    """Only a name that is safe to paste into a shell."""
    found = re.match(r"https?://([a-z0-9][a-z0-9.-]*)(?:[:/?]|$)", url, re.IGNORECASE)
    return found[1] if found and "@" not in url else "HOST"
