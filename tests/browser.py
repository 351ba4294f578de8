"""A report as a reader meets it: in Chromium, on a wide screen and on a narrow one."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pytest
from playwright.sync_api import sync_playwright

WIDE, NARROW = {"width": 1200, "height": 900}, {"width": 390, "height": 900}
# Elements that hold more than they show.
CLIPPED = """selector => [...document.querySelectorAll(selector)]
    .filter(element => element.scrollWidth > element.clientWidth + 1)
    .map(element => element.innerText.slice(0, 60))"""


@contextmanager
def browser_page():
    """A page whose errors, and requests for anything but a file, fail the test."""
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        page, problems = browser.new_page(viewport=WIDE, offline=True), []
        page.on("pageerror", problems.append)
        page.on("requestfailed", problems.append)
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        yield page
        browser.close()
    assert not problems


def check_report(out):
    with browser_page() as page:
        page.goto((out / "index.html").as_uri())
        check_the_findings_come_first(page)
        check_links(page)
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert not page.evaluate(CLIPPED, "html, .scrolls")
        page.set_viewport_size(NARROW)
        assert not page.evaluate(CLIPPED, "html")
        for number in range(page.locator("h2").count()):
            check_a_notebook_and_come_back(page, number)


def check_the_findings_come_first(page):
    figure = page.locator("img").first
    assert figure.get_attribute("alt").startswith("The gain under the paper's attack")
    box = figure.bounding_box()
    assert box["y"] + box["height"] < WIDE["height"]
    assert page.locator("table").first.get_attribute("id") == "claims"
    assert page.locator("#claims").bounding_box()["y"] < 1.5 * WIDE["height"]
    assert "layers of width" in page.locator(".summary").first.inner_text()
    badges = page.locator("#claims strong").evaluate_all(
        "badges => badges.map(badge => [badge.innerText, getComputedStyle(badge).backgroundColor])"
    )
    assert len(badges) == page.locator(".verdict").count() - 1  # the audit settles one
    colours = dict(badges)
    assert (
        len({colours[word] for word in ("supported", "contradicted", "no significant gain")}) == 3
    )
    assert all("?" in heading for heading in page.locator("h2").all_inner_texts())


def check_links(page):
    """Every link leads somewhere, and every table and figure has its files linked."""
    linked = set()
    for link in map(urlsplit, page.locator("a").evaluate_all("links => links.map(a => a.href)")):
        linked.add(Path(url2pathname(link.path)))
        assert not link.fragment or page.locator(f'[id="{link.fragment}"]').count() == 1
    out = Path(url2pathname(urlsplit(page.url).path)).parent
    assert all(path.is_file() for path in linked)
    assert linked >= {*out.glob("tables/*"), *out.glob("figures/*")}


def check_a_notebook_and_come_back(page, number):
    section = page.locator("h2").nth(number)
    name = section.get_attribute("id")
    section.get_by_role("link").click()
    page.wait_for_url(f"**/notebooks/{name}.html")
    assert page.locator(".highlight").count() > 3
    answer, code = (page.locator(kind).first for kind in (".summary", ".highlight"))
    assert "Answer." in answer.inner_text()
    assert answer.bounding_box()["y"] < code.bounding_box()["y"]
    assert not page.evaluate(CLIPPED, "html, .jp-InputArea-editor, .cm-editor, .highlight, pre")
    page.get_by_role("link", name="All results").click()
    page.wait_for_url(f"**/index.html#{name}")
