"""Render the README image from the demo report with Chromium: `.venv/bin/python -m tools.render_readme_image`."""

import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import hwctl

SCREENSHOT_CSS = """
main { max-width: none; padding: 8px; display: grid; grid-template-columns: 1fr 1fr; gap: 8px; }
section { margin: 0; padding: 16px 20px 0; }
h1, nav, footer, details, figure ~ figure, figcaption, .subtitle, section:not(:has(dl)) { display: none; }
dl { grid-template-columns: repeat(5, 1fr); }
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        report_path = Path(directory, "report.html")
        hwctl.demo(live_s=0, out=report_path)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_viewport_size({"width": 1800, "height": 900})
        page.goto(report_path.as_uri())
        page.add_style_tag(content=SCREENSHOT_CSS)
        page.locator("main").screenshot(path=Path(__file__).parents[1] / "docs" / "report.png")
