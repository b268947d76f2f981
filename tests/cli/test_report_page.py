import os
import shutil

import onnx
import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from small_models import residual_net, spoil
from tools import missing

import normfold

NAME = '</title></svg><script>document.title="ran"</script><img src=x> $body & "norm"'


@pytest.fixture(scope="module")
def browser():
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        missing("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    for flag in f"{flags} disable-component-update disable-sync window-size=1000,900".split():
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def test_the_page_shows_the_divergence_and_keeps_names_as_text(tmp_path, cli, browser):
    model = onnx.load(source := residual_net(tmp_path / "a.onnx"))
    next(node for node in model.graph.node if node.name == "norm1").name = NAME
    onnx.save(model, source)
    spoilt = spoil(source, tmp_path / "b.onnx", NAME, 3, lambda mean: mean + 1)
    normfold.convert(spoilt, package := tmp_path / "b.mlpackage")
    result = cli("verify", source, package, "--report", tmp_path / "r.html", "--json")
    assert result.exit_code == 1

    browser.get((tmp_path / "r.html").as_uri())

    def found(selector):
        return browser.find_elements(By.CSS_SELECTOR, selector)

    assert found("#verdict")[0].text == "Parity failed"
    assert NAME in found("#divergence")[0].text
    assert browser.title == "normfold: b.mlpackage"
    assert not found("script, img, link, [src], [href]")
    assert len(found("#error circle")) == len(result.json["layers"])
    (culprit,) = found("#error circle.bad")
    assert all(culprit.rect["y"] < dot.rect["y"] for dot in found("#error circle.main"))
    assert found("#range")[0].size["width"] > 600
    assert not found("#norms")[0].is_displayed()
    found("summary")[-1].click()
    assert f"{NAME} folded" in found("#norms")[0].text


def test_a_passing_page_fits_a_phone(tmp_path, cli, browser, fashion):
    assert cli("verify", fashion, fashion, "--report", tmp_path / "r.html").exit_code == 0
    browser.set_window_size(400, 800)
    browser.get((tmp_path / "r.html").as_uri())
    assert browser.find_element(By.ID, "verdict").text == "Parity passed"
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
