"""The chat page of a server whose model sees pictures. test_agents.py has one that thinks."""

from PIL import Image

from tests.serving.requests_to import data_url
from tests.support.chats import drawn
from tests.support.exports import browser_context, expect, needs_chromium


@needs_chromium
def test_a_picture_goes_with_its_message_and_a_refused_one_is_given_back(shared_server, tmp_path):
    red = drawn(tmp_path / "red.png", "red")
    parts = [{"type": "image_url", "image_url": {"url": data_url(Image.open(red))}}, {"type": "text", "text": "Hi"}]
    with browser_context(tmp_path / "profile") as context:
        page = context.new_page()
        # The model's own settings would draw at random.
        page.route(
            "**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | {"temperature": 0})
        )
        page.goto(shared_server.address)
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Picture", exact=True).click()
        chooser.value.set_files(red)
        expect(page.locator("#waiting img")).to_have_count(1)

        page.get_by_label("Message").fill("x" * 200)
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_role("alert")).to_contain_text("128")
        expect(page.get_by_label("Message")).to_have_value("x" * 200)

        page.get_by_label("Message").fill("Hi")
        page.get_by_role("button", name="Send").click()
        expected = shared_server.chat([{"role": "user", "content": parts}], 128).choices[0].message.content
        expect(page.locator(".assistant")).to_have_text(expected, timeout=60_000)
        expect(page.locator(".user img")).to_have_count(1)
        expect(page.locator("#waiting img")).to_have_count(0)
