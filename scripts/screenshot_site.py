"""Save a page of a published site as a PNG. Needs the `playwright` package, and Chromium on the PATH.

python scripts/screenshot_site.py site/index.html board.png [--width 390] [--height 800] [--dark]
"""

import argparse
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
OFFLINE_FLAGS = (
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
)


@contextmanager
def chromium() -> Iterator[Browser]:
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS) as browser,
    ):
        yield browser


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path, help="an HTML file, or the site's folder")
    parser.add_argument("png", type=Path)
    parser.add_argument("--width", type=int, default=1200)
    parser.add_argument("--height", type=int, help="default: the whole page")
    parser.add_argument("--scale", type=float, default=1, help="2 gives a sharper and larger picture")
    parser.add_argument("--dark", action="store_true")
    options = parser.parse_args()
    path = options.page / "index.html" if options.page.is_dir() else options.page
    with chromium() as browser:
        page = browser.new_page(
            viewport={"width": options.width, "height": options.height or 900},
            device_scale_factor=options.scale,
            color_scheme="dark" if options.dark else "light",
        )
        page.goto(path.resolve().as_uri())
        page.screenshot(path=options.png, full_page=not options.height)


if __name__ == "__main__":
    main()
