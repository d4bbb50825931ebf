"""The playground in a real browser. `test_small_preset` runs its examples."""

import json
import subprocess

import pytest
from playwright.sync_api import expect

from tests.browser import playground

MARKUP = "<img src=x onerror=\"document.title='run'\"> it's $HOME"


@pytest.fixture(scope="module")
def page(url):
    with playground(url) as page:
        yield page


def run(page, context, content):
    page.get_by_label("Context the instruction").fill(context)
    page.get_by_label("Content the data").fill(content)
    page.get_by_label("Max tokens").fill("8")
    page.get_by_role("button", name="Run").click()


def test_three_answers_stream_and_the_gates_is_tinted_and_ablated(page, http):
    expect(page.locator("#gate option")).to_have_text(["steer"])
    run(page, "Use JSON.", "zq")
    expect(page.locator("#ablation")).to_be_visible()
    expect(page.get_by_role("button", name="Run")).to_be_visible()
    body = {"context": "Use JSON.", "content": "zq", "temperature": 0, "max_new_tokens": 8}
    changes = {"steered": {}, "bare": {"context": ""}, "prompted": {"context_mode": "prompt"}}
    for card, change in changes.items():
        done = http.post("/generate", json=body | change | {"stream": False}).json()
        assert page.locator(f"#{card} output").text_content() == done["text"] != ""
    tint = "spans => spans.map(span => getComputedStyle(span).backgroundColor)"
    steered, bare = (
        page.locator(f"#{c} output span").evaluate_all(tint) for c in ("steered", "bare")
    )
    assert len(set(bare)) == 1
    assert set(steered) - set(bare)
    assert page.locator("#chart i").count() == 3 * page.locator("#chart li").count() > 3


def test_what_the_model_writes_stays_text(page):
    def constrain(route):  # A schema makes the real model write the markup.
        changes = {"json_schema": {"const": MARKUP}, "max_new_tokens": 200}
        route.continue_(post_data=json.dumps(route.request.post_data_json | changes))

    page.route("**/generate", constrain, times=3)
    run(page, "Use JSON.", "zq")
    expect(page.locator("#steered output")).to_have_text(json.dumps(MARKUP))
    expect(page.locator("#ablation")).to_be_visible()
    assert (page.locator("main img").count(), page.title()) == (0, "Sidegate playground")


def test_the_copied_command_sends_the_text_as_it_is(page, http):
    run(page, "Use JSON.", MARKUP)
    expect(page.get_by_role("button", name="Run")).to_be_visible()
    page.get_by_role("button", name="Copy as curl").click()
    command = page.evaluate("navigator.clipboard.readText()")
    echoed = subprocess.check_output(["sh", "-c", f'curl() {{ printf %s "$6"; }}; {command}'])
    assert json.loads(echoed)["content"] == MARKUP
    assert b"event: done" in subprocess.check_output(["sh", "-c", command])


def test_a_refusal_is_shown_and_a_phone_needs_no_sideways_scrolling(page):
    page.set_viewport_size({"width": 360, "height": 740})
    run(page, "q" * 300, "zq")
    expect(page.locator("#steered footer")).to_contain_text("at most 256")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
