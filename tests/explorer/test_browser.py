"""Browser tests. They run in Chromium, or in Firefox if WIDEMARGIN_FIREFOX holds its path.

Playwright 1.63 drives Firefox 153; 1.66 sends it a command that it does not know.
"""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
FIREFOX = os.environ.get("WIDEMARGIN_FIREFOX")
pytestmark = pytest.mark.skipif(not (CHROMIUM or FIREFOX), reason="needs a browser")
needs_touch = pytest.mark.skipif(bool(FIREFOX), reason="swipes are sent by Chromium's protocol")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        if FIREFOX:
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=FIREFOX)
        else:
            yield playwright.chromium.launch(executable_path=CHROMIUM)


@contextlib.contextmanager
def open_page(browser, address, width=1280, **options):
    page, errors = browser.new_page(viewport={"width": width, "height": 800}, **options), []
    allowed_prefixes = f"http://{address}/", "data:"
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda r: r.url.startswith(allowed_prefixes) or errors.append(r.url))
    page.goto(f"http://{address}/?token=secret")
    wait_until_idle(page)
    yield page
    page.close()
    assert not errors


@pytest.fixture
def page(browser, address):
    with open_page(browser, address) as page:
        yield page


@pytest.fixture
def phone_page(browser, address):
    with open_page(browser, address, 390, has_touch=True, is_mobile=True) as page:
        page.select_option("#preset", "overlap")
        page.evaluate("scrollTo(0, 0)")
        wait_until_idle(page)
        yield page


def count_points(page):
    wait_until_idle(page)
    return page.locator("#points path").count()


def swipe_up(page, x, y, distance):
    session = page.context.new_cdp_session(page)
    for event_type, fraction in (
        ("Start", 0),
        ("Move", 0.3),
        ("Move", 0.6),
        ("Move", 1),
        ("End", None),
    ):
        touches = [] if fraction is None else [{"x": x, "y": y - fraction * distance}]
        session.send(
            "Input.dispatchTouchEvent", {"type": f"touch{event_type}", "touchPoints": touches}
        )


def wait_until_idle(page):
    page.wait_for_selector("#plot[aria-busy=false]")


def get_statistic(page, name):
    wait_until_idle(page)
    return page.locator(f"dt:text-is('{name}') + dd").inner_text()


def get_boundary(page):
    wait_until_idle(page)
    return page.get_attribute("#boundary", "d")


def get_center(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_adding_dragging_and_deleting_a_point_move_the_boundary(page):
    page.select_option("#preset", "separable")
    initial_boundary, width = get_boundary(page), float(get_statistic(page, "margin width"))
    x, y = get_center(page.locator("#plot"))
    page.mouse.click(x, y)
    edited_boundary = get_boundary(page)
    assert (
        edited_boundary != initial_boundary and float(get_statistic(page, "margin width")) < width
    )
    assert get_statistic(page, "support vectors").endswith("of 41")

    page.mouse.down()
    page.mouse.move(x + 20, y, steps=4)
    page.mouse.up()
    assert get_boundary(page) not in (initial_boundary, edited_boundary)
    page.mouse.click(x + 20, y, button="right")
    assert get_boundary(page) == initial_boundary


def test_larger_C_narrows_margin(page):
    page.select_option("#preset", "overlap")
    widths = []
    for exponent in "-2", "0", "2":
        page.fill("#C", exponent)
        widths.append(float(get_statistic(page, "margin width")))
    assert widths[0] > widths[1] > widths[2]
    expect(page.locator("#code")).to_contain_text('SVC(kernel="linear", C=100.0)')


def test_inseparable_hard_margin_shows_message(page):
    page.select_option("#preset", "rings")
    page.check("[name=formulation][value=hard]")
    page.check("[name=kernel][value=linear]")
    assert not get_boundary(page) and page.get_attribute("#flagged", "d")
    expect(page.locator("#message")).to_contain_text("No hard margin exists")
    page.check("[name=kernel][value=poly]")
    assert get_boundary(page)
    expect(page.locator("#message")).to_be_hidden()


def test_regression_and_outlier_tasks_show_statistics(page):
    page.select_option("#preset", "wave")
    page.fill("#epsilon", "0.5")
    assert get_statistic(page, "tube width") == "1"
    page.check("[name=task][value=outliers]")
    assert 0 < int(get_statistic(page, "outside the boundary")) <= 0.3 * 60


def test_names_from_data_are_not_parsed_as_html(page):
    expect(page.locator("#tools")).to_contain_text("<b id=bad>A</b>")
    expect(page.locator("#axes")).to_contain_text("<i id=bad>bill</i>")
    assert "<b id=bad>" in get_statistic(page, "between") or "Gentoo" in get_statistic(
        page, "between"
    )
    assert page.locator("#bad").count() == 0


def test_narrow_viewport_has_no_horizontal_overflow(page):
    page.set_viewport_size({"width": 360, "height": 740})
    wait_until_idle(page)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_switching_task_or_formulation_selects_feasible_defaults(page):
    for preset in "separable", "overlap", "iris":
        page.select_option("#preset", preset)
        page.check("[name=formulation][value=budget]")
        assert get_boundary(page)
        budget = page.get_attribute("#budget", "aria-valuetext")
        expect(page.locator("#code")).to_contain_text(f"budget={float(budget)}")
        page.check("[name=task][value=outliers]")
        assert int(get_statistic(page, "outside the boundary")) and page.get_attribute(
            "#flagged", "d"
        )
    page.check("[name=task][value=classification]")
    expect(page.locator("#tools label")).to_have_text(
        ["setosa", "versicolor", "virginica", "D", "eraser"]
    )
    expect(page.locator("#axes")).to_contain_text("sepal width, standardised")


def test_undo_restores_points_after_clear_preset_change_and_reload(page):
    page.select_option("#preset", "separable")
    page.mouse.click(*get_center(page.locator("#plot")))
    expected_width = get_statistic(page, "margin width")
    page.click("#clear")
    assert count_points(page) == 0
    page.select_option("#preset", "rings")
    page.reload()
    assert count_points(page) == 120
    page.click("#undo")
    page.keyboard.press("Control+z")
    assert (count_points(page), get_statistic(page, "margin width")) == (41, expected_width)
    assert page.input_value("#preset") == "separable"
    page.click("#redo")
    assert count_points(page) == 0


def test_keyboard_adds_moves_and_deletes_points(page):
    page.select_option("#preset", "separable")
    initial_boundary = get_boundary(page)
    page.focus("#plot")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Enter")
    edited_boundary = get_boundary(page)
    assert edited_boundary != initial_boundary and count_points(page) == 41
    page.keyboard.press("p")
    expect(page.locator("#announcement")).to_contain_text("point 41 of 41, A, at x -")
    page.keyboard.press("ArrowDown")
    assert get_boundary(page) not in (initial_boundary, edited_boundary)
    page.keyboard.press("Delete")
    assert get_boundary(page) == initial_boundary


def test_logarithmic_slider_sets_aria_valuetext(page):
    page.fill("#C", "2")
    assert page.get_by_role("slider", name="C", exact=True).get_attribute("aria-valuetext") == "100"


def test_numeric_target_opens_regression_and_copy_shows_status(browser, regression_address):
    with open_page(browser, regression_address) as page:
        assert page.input_value("#y_column") == "body_mass_g" and get_statistic(page, "tube width")
        assert page.input_value("#x_column") == "flipper_length_mm"
        page.click("#copy")
        expect(page.locator("#copy-status")).to_have_text("Copied.")
        page.check("[name=task][value=classification]")
        page.select_option("#class_column", "sex")
        assert count_points(page) == 333
        page.check("[name=task][value=regression]")  # includes rows without a class
        assert count_points(page) == 342


@needs_touch
def test_tap_near_point_adds_point_and_swipe_drags_point(phone_page):
    point = phone_page.locator("#points path").nth(3)
    x, y = get_center(point)
    phone_page.touchscreen.tap(x + 2, y)
    assert count_points(phone_page) == 101
    phone_page.click("#undo")
    swipe_up(phone_page, x, y, 40)
    assert count_points(phone_page) == 100 and get_center(point)[1] == pytest.approx(y - 40, abs=3)


@needs_touch
def test_scrolling_with_eraser_deletes_no_points(phone_page):
    phone_page.check("[name=tool][value=erase]")
    phone_page.touchscreen.tap(*get_center(phone_page.locator("#points path").nth(3)))
    assert count_points(phone_page) == 99
    swipe_up(phone_page, *get_center(phone_page.locator("#points path").nth(3)), 80)
    expect(phone_page.locator("h1")).not_to_be_in_viewport()
    assert count_points(phone_page) == 99


@needs_touch
def test_message_does_not_shift_sliders(phone_page):
    phone_page.check("[name=formulation][value=nu]")
    phone_page.fill("#nu", "0.6")
    wait_until_idle(phone_page)
    initial_center = get_center(phone_page.locator("#nu"))
    phone_page.fill("#nu", "0.02")
    expect(phone_page.locator("#message")).to_contain_text("Raise nu")
    expect(phone_page.locator("#message")).to_be_in_viewport()
    assert get_center(phone_page.locator("#nu")) == initial_center
