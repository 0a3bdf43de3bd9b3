"""The HTML page, in headless Chromium."""

import os
import shutil

import pytest
import torch
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

import opake_compile as oc
from helpers import CORRECTED, EAGER, mlp

EVIL = "</pre></summary></title><script>window.hacked = 1</script>"
EVIL += "<img src=x onerror='window.hacked = 1'>&amp;\\N"


@pytest.fixture(scope="module")
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync window-size=1400,1000" + " no-sandbox" * (
        os.geteuid() == 0
    )
    for flag in flags.split():
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, and gives a function that finds the visible elements of a selector."""

    def open_page(report):
        report.save(tmp_path / "x.html")
        browser.get((tmp_path / "x.html").as_uri())
        script = (
            "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
        )
        return lambda selector: browser.execute_script(script, selector)

    yield open_page
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_stepping_through_the_passes_and_following_a_node(browser, show):
    visible = show(oc.explain(oc.optimizers.adamw(update_rms_clip=1.0, **CORRECTED), mlp()))
    assert len(visible("svg")) == 1 and not visible(".node.added")
    next(button for button in visible("button") if button.text == "noise_variance").click()
    next(node for node in visible(".node.added") if node.text.startswith("nu_phi′")).click()
    assert "state.second_moment" in visible(".marked")[0].text
    fills = {
        visible(f".node.{kind} path")[0].value_of_css_property("fill")
        for kind in ("added", "changed", "same")
    }
    assert len(fills) == 3
    browser.find_element(By.TAG_NAME, "body").send_keys(Keys.ARROW_RIGHT)
    assert any(node.text.startswith("rms") for node in visible(".node.added"))
    visible(".kernel summary")[0].click()
    assert 'extern "C"' in visible(".kernel")[0].text


def test_names_stay_text(browser, show):
    @oc.rule
    def hostile(g, p, state, label="<b>"):
        return state.ema(EVIL, g, 0.5)  # </span><script>window.hacked = 1</script>

    visible = show(oc.explain(hostile(EVIL, **EAGER), {EVIL: torch.ones(2)}))
    visible(".bucket summary")[0].click()
    assert visible(".bucket pre")[0].text == EVIL and "<script>" in visible("svg")[0].text
    assert browser.execute_script(
        "return [window.hacked, document.scripts.length, document.images.length]"
    ) == [None, 1, 0]


def test_adafactor_on_2000_leaves_stays_small(browser, show):
    shapes = [(8 + at % 50, 64) if at % 2 else (8 + at % 50,) for at in range(2000)]
    params = {f"layer.{at}": torch.empty(shape, device="meta") for at, shape in enumerate(shapes)}
    visible = show(oc.explain(oc.optimizers.adafactor(**CORRECTED, **EAGER), params))
    assert len(browser.page_source) < 2_000_000 and len(visible(".node")) < 40
    before = visible(".diff")[0].text
    Select(visible("#graph")[0]).select_by_index(1)
    assert ("v_row" in before) != ("v_row" in visible(".diff")[0].text)


def test_in_a_notebook(browser, tmp_path):
    cell = oc.explain(oc.optimizers.adam(**CORRECTED, **EAGER), mlp())._repr_html_()
    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{cell}", "utf-8")
    browser.get((tmp_path / "notebook.html").as_uri())
    browser.switch_to.frame(0)
    browser.find_elements(By.TAG_NAME, "button")[2].click()
    assert any(
        node.is_displayed() for node in browser.find_elements(By.CSS_SELECTOR, ".node.added")
    )
    browser.switch_to.default_content()
