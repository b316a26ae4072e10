"""The form in the hands of someone who clicks twice, goes back and reloads, over a slow line."""

import pytest
from playwright.sync_api import expect

from tests.support.answering import numbered
from tests.support.browser import SlowLine, tab
from tests.support.form import table
from tests.support.learning import Models, fake_embedder
from tests.support.servers import until
from tests.support.serving import Api, name_models
from tests.support.site import Site

KEY = "a-key-for-tests"
TYPED = {"Model": "tiny", "Template": "\nSay {{ text }}", "Labels": "a, b", "System message": "مرحبا"}


@pytest.fixture(scope="module", params=["embedded", pytest.param("service", marks=pytest.mark.long)])
def api(request, tmp_path_factory, tiny):
    servers = request.getfixturevalue("servers") if request.param == "service" else None
    with Site(tmp_path_factory.mktemp("form"), servers, lease_seconds=60) as site:
        name_models(site, tiny=tiny(), embedder=fake_embedder(site.folder / "embedder"))
        yield Api(site, "--max-upload", "1MB", key=KEY)


@pytest.fixture(scope="module")
def line(api):
    with SlowLine(api.port) as line:
        yield line


@pytest.fixture
def page(browser, line):
    with tab(browser, line.url) as page:
        page.request.post("/sign-in", form={"key": KEY})
        page.goto("/new")
        yield page


@pytest.fixture
def new_jobs(api):
    before = {job["id"] for job in api.site.client.list()}
    return lambda: [job for job in api.site.client.list() if job["id"] not in before]


def field(page, label):
    return page.get_by_label(label, exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def choose(page, name="rows.csv", content=None, label="File"):
    content = content or table()["file"][1]
    field(page, label).set_input_files({"name": name, "mimeType": "text/plain", "buffer": content})


def fill(page, typed=TYPED):
    for label, text in typed.items():
        field(page, label).fill(text)


def expect_filled(page, typed=TYPED):
    for label, text in typed.items():
        expect(field(page, label)).to_have_value(text)


def presser(page, name):
    """Return what clicks a button with the mouse, which unlike a locator does not wait for a page to load."""
    button(page, name).scroll_into_view_if_needed()
    box = button(page, name).bounding_box()
    return lambda **how: page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, **how)


def test_submitting_twice_or_after_back_makes_one_job(page, line, new_jobs):
    fill(page)
    press = presser(page, "Submit")
    with line.holding():
        choose(page)
        until(lambda: line.held == 1)
        presser(page, "Submit")()  # while the file is on its way
    expect(page.locator("h1")).to_contain_text("rows.csv")
    [job] = new_jobs()

    page.go_back()
    expect_filled(page)
    expect(page.locator("#made")).to_contain_text("has made a job")
    press = presser(page, "Submit")
    with line.holding():
        for presses in (1, 2):
            press()
            until(lambda presses=presses: line.held == presses)
    expect(page.locator("#notice")).to_contain_text("submitted already")
    assert job["id"] in page.url and len(new_jobs()) == 1


def test_what_is_typed_outlasts_reload_back_and_the_end_of_the_session(page, new_jobs):
    choose(page)
    expect(page.locator("#kept-file")).to_contain_text("rows.csv")
    fill(page)
    page.get_by_text("More options").click()
    field(page, "Skip empty rows").check()
    page.reload()
    expect_filled(page)
    page.get_by_role("link", name="Workers").click()
    page.go_back()
    expect_filled(page)

    page.context.clear_cookies()
    button(page, "Submit").click()
    expect(page.locator("main")).to_contain_text("that was not done")
    field(page, "API key").fill(KEY)
    page.keyboard.press("Enter")
    expect_filled(page)
    expect(field(page, "Skip empty rows")).to_be_checked()
    assert not new_jobs()
    button(page, "Try on 20 rows").dblclick()
    button(page, "Run all the rows").dblclick()
    expect(page.locator("#progress")).to_contain_text("of 30")
    assert [job["rows"]["total"] for job in new_jobs()] == [30, 20]
    options = new_jobs()[0]["options"]
    assert (options["template"], options["skip_empty"]) == (TYPED["Template"], True)
    button(page, "Copy to a new job").click()
    expect_filled(page)
    expect(page.locator("#kept-file")).to_contain_text("rows.csv")


@pytest.mark.long
def test_a_file_is_read_as_soon_as_it_is_chosen(page):
    choose(page, "large.csv", b"x" * 1_100_000)
    expect(page.locator("#drop")).to_contain_text("large.csv is over this server's limit of 1.0 MB")
    choose(page, "excel.csv", "Nr;Größe des Teils\n1;klein\n".encode("cp1252"))
    page.locator("#drop").get_by_role("link", name="Go to Encoding").click()
    expect(field(page, "Encoding")).to_be_focused()
    field(page, "Encoding").select_option("cp1252")
    field(page, "Template").fill("Is it big? ")
    button(page, "{{ grösse_des_teils }}").click()
    expect(field(page, "Template")).to_have_value("Is it big? {{ grösse_des_teils }}")
    page.get_by_text("A task file, for").click()
    field(page, "Task").fill("# typed")
    choose(page, "task.toml", b'model = "tiny"\r\nseed = 3\r\n', "Task file")
    expect(field(page, "Task")).to_have_value('model = "tiny"\nseed = 3\n')
    page.keyboard.press("Control+z")
    expect(field(page, "Task")).to_have_value("# typed")
    page.keyboard.press("Control+Shift+z")
    button(page, "Submit").click()
    expect(page.locator("#options")).to_contain_text("cp1252")


def test_a_file_that_replaces_another_brings_neither_its_encoding_nor_its_rows(page, new_jobs):
    choose(page, "old.csv", "text\nGrüße\n".encode("cp1252"))
    page.locator("#drop").get_by_role("link", name="Go to Encoding").click()
    field(page, "Encoding").select_option("cp1252")
    expect(button(page, "{{ text }}")).to_be_visible()
    fill(page)
    choose(page, "large.csv", b"x" * 1_100_000)
    button(page, "Submit").click()
    expect(field(page, "File")).to_be_focused()
    choose(page, "new.csv", "text\nGrüße\n".encode())
    expect(field(page, "Encoding")).to_have_value("")
    button(page, "Submit").click()
    expect(page.locator("h1")).to_contain_text("new.csv")
    assert len(new_jobs()) == 1


@pytest.mark.long
def test_a_report_outlasts_reload_and_back_and_goes_when_the_form_changes(page, line, api):
    choose(page)
    expect(page.locator("#kept-file")).to_contain_text("rows.csv")
    fill(page)
    address, press = page.url, presser(page, "Check")
    with line.holding():
        press()
        until(
            lambda: (
                "being checked"
                in api.call("GET", address.removeprefix(line.url), Authorization=f"Bearer {KEY}")[1]
            )
        )
        page.goto(address)  # as someone does who tires of waiting
    expect(page.locator("#under-way")).to_be_visible()
    report = page.get_by_text("30 of 30 rows can run")
    expect(report).to_be_visible()
    expect(page.locator("#buttons .primary")).to_have_text("Submit")

    field(page, "Labels").fill("a, b, c")
    expect(report).to_be_hidden()
    button(page, "Check").click()
    expect(page.locator(".understood li")).to_have_text(["a", "b", "c"])
    button(page, "Submit").click()
    expect(page.locator("h1")).to_contain_text("rows.csv")
    for step in (page.go_back, page.reload, page.go_back):
        step()
        expect(report).to_be_visible()
        expect_filled(page, TYPED | {"Labels": "a, b, c"})
    with line.holding():
        choose(page, "other.csv", b"text\na\n")
        expect(report).to_be_hidden()
    expect(page.locator("#kept-file")).to_contain_text("other.csv")
    page.reload()
    expect(page.locator("#guide")).to_be_visible()


@pytest.mark.long
def test_with_no_script_back_and_submit_makes_one_job(browser, line, new_jobs):
    with tab(browser, line.url, java_script_enabled=False) as page:
        page.request.post("/sign-in", form={"key": KEY})
        page.goto("/new")
        fill(page)
        choose(page, "large.csv", b"x" * 1_100_000)
        button(page, "Submit").click()
        expect(page.locator("main")).to_contain_text("“File” is over this server's limit")
        page.go_back()
        expect_filled(page)
        choose(page)
        for notice in ("is submitted", "submitted already"):
            button(page, "Submit").click()
            expect(page.locator("#notice")).to_contain_text(notice)
            page.go_back()
            expect_filled(page)
        assert len(new_jobs()) == 1


@pytest.mark.long
def test_examples_are_chosen_with_their_gold_column_and_come_with_a_copy(page, line, api):
    fill(page, {"Model": "embedder", "Template": "{{ text }}", "Job name": "taught"})
    with line.holding():  # so the second file waits for the first
        choose(page)
        choose(page, "known.csv", table(12)["file"][1].replace(b"truth", b"Right label"), "Examples")
    button(page, "Right label").click()
    field(page, "Gold column").press("Enter")  # which checks, and does not press Remove
    expect(page.locator("#findings")).to_be_visible()
    page.get_by_label("Go ahead all the same").check()  # since a made-up model has no tokenizer to check with
    button(page, "Submit").click()
    expect(page.locator("#phases")).to_contain_text("waiting")
    Models(api.site).drain()
    expect(page.locator("#cross-validation")).to_contain_text("of 12 examples")

    page.get_by_role("link", name="New job").click()
    page.get_by_label("Start from an earlier job").select_option(index=1)
    button(page, "Copy").click()
    expect_filled(page, {"Job name": "taught", "Gold column": "Right label"})
    button(page, "Remove").click()
    expect(page.locator("#gold-columns button")).to_have_text(["text", "truth"])


def test_a_second_click_on_retry_or_cancel_does_nothing_more(page, line, api):
    site = api.site
    job = site.submit(numbered(2), queue="twice")
    page.goto(f"/jobs/{job}")
    button(page, "Cancel job").click()
    box = button(page, "Retry").bounding_box()
    page.mouse.move(box["x"] + 5, box["y"] + 5)
    page.mouse.down(click_count=2)  # the second half of a double click, on the page that the first has loaded
    page.mouse.up(click_count=2)
    page.reload()
    assert site.client.status(job)["status"] == "cancelled"

    press = presser(page, "Retry")
    with line.holding():
        press()
        until(lambda: line.held == 1)
        site.client.cancel(job)
        press()
        until(lambda: line.held == 2)
    expect(page.locator("#timeline li")).to_have_count(4)
    button(page, "Retry").click()
    expect(page.locator("#notice")).to_contain_text("queued again")
    site.client.cancel(job)
    expect(page.locator("#notice")).to_have_count(0)
