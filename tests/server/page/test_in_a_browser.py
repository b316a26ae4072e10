"""The web page as a person uses it."""

import csv
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
from playwright.sync_api import expect

from batchline.jobs.queue.roster import beat, leave
from batchline.jobs.queue.worker_state import WorkerState
from tests.support.answering import Answerer, numbered
from tests.support.browser import tab
from tests.support.serving import Api, name_models
from tests.support.site import Site, sampled_rows

KEY = "a-key-for-tests"
MARKUP = '<img src="/x" onerror="document.title=1"><script>document.title=1</script><b>bold</b>'


@pytest.fixture(scope="module")
def api(tmp_path_factory, tiny, fake_model):
    """Its worker serves the default queue, so a job on any other waits for the test to answer it."""
    with Site(tmp_path_factory.mktemp("page")) as site:
        name_models(site, tiny=tiny(), fake=fake_model())
        site.fake_worker()
        yield Api(site, key=KEY)


@pytest.fixture
def page(browser, api):
    with tab(browser, api.url) as page:
        page.request.post("/sign-in", form={"key": KEY})
        yield page


def test_the_key_is_asked_for_once_and_only_the_keyboard_is_needed(browser, api):
    with tab(browser, api.url) as page:
        page.goto("/?search=nothing")
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.get_by_role("alert")).to_contain_text("not this server's key")
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type(f"{KEY}\n")
        expect(page.get_by_role("heading", name="No job matches")).to_be_visible()
        [cookie] = page.context.cookies()
        assert cookie["httpOnly"] and cookie["sameSite"] == "Lax" and KEY not in cookie["value"]

        for _ in ("skip", "batchline", "Jobs", "Workers", "Schedules"):
            page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name="Schedules", exact=True)).to_be_visible()
        page.context.clear_cookies()  # as when it expires
        expect(page.get_by_label("API key")).to_be_visible()


def test_the_list_updates_itself_and_keeps_the_focus(page, api):
    site = api.site
    job = site.submit(numbered(40), queue="listed", name="the first")
    page.goto("/?queue=listed")
    row = page.locator(f"#{job}")
    expect(row).to_contain_text("batchline worker --queue listed")
    row.get_by_role("link").focus()
    Answerer(site.backend, queues=["listed"]).drain()
    site.submit(numbered(2), queue="listed", name="the second")
    expect(page.locator("tbody").first).to_contain_text("the second")
    expect(row).to_contain_text("40 of 40")
    expect(row).not_to_contain_text("Waiting")
    expect(row.get_by_role("link")).to_be_focused()

    page.route("**/?queue=listed", lambda route: route.abort())
    expect(page.get_by_role("alert")).to_contain_text("cannot be updated")


def test_a_job_is_watched_cancelled_retried_and_downloaded(page, api):
    site = api.site
    rows = [{"prompt": f"{MARKUP} {index:02} {'long ' * 80}", "model": "m"} for index in range(30)]
    job = site.submit(rows, queue="watched", name=MARKUP)
    page.goto(f"/jobs/{job}")
    expect(page.locator("#results")).to_contain_text("No row is saved yet")
    answerer = Answerer(site.backend, queues=["watched"])
    answerer.answer(
        answerer.claim(), text=lambda _: f"{MARKUP} \ud800", fail=lambda row: " 03 " in row.input.prompts[0]
    )
    expect(page.locator("#failures")).to_contain_text("line 4: made to fail")
    expect(page.locator(".output").filter(has_text=MARKUP)).to_have_count(9)
    assert page.locator("main img, main script, main b").count() == 0
    assert page.title() == f"{MARKUP} · batchline"

    page.get_by_text("Show more").first.click()
    page.get_by_label("Format").select_option("csv")
    answerer.answer(answerer.claim())
    expect(page.locator("#result-rows tbody tr")).to_have_count(20)
    expect(page.locator("details[open]")).to_have_count(1)
    with page.expect_download() as started:
        page.get_by_role("button", name="Download").click()
    with open(started.value.path(), newline="", encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == 20

    page.get_by_role("button", name="Cancel job").click()
    expect(page.locator("h1")).to_contain_text("cancelled")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator("#notice")).to_contain_text("queued again")
    Answerer(site.backend, "second", queues=["watched"]).drain()
    page.reload()
    expect(page.locator("#timeline li").last).to_contain_text("finished")
    page.get_by_role("link", name="Next").click()
    expect(page.locator("#result-rows tbody tr")).to_have_count(10)


def test_a_dropped_table_is_checked_submitted_and_labelled(page, api):
    table = "text,truth\n" + "".join(f"row {index},{'ab'[index % 2]}\n" for index in range(12)) + "x,y,z\n"
    page.goto("/new")
    dropped = page.evaluate_handle(
        "text => { const data = new DataTransfer(); data.items.add(new File([text], 'rows.csv')); return data }",
        table,
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": dropped})
    page.get_by_label("Model").fill("./near")
    page.get_by_label("Template").fill("Say:\n{{ text }}")
    page.get_by_label("Labels").fill("a, b")
    page.get_by_role("button", name="Check").click()
    expect(page.get_by_role("alert")).to_contain_text("neither a name on the model hub nor")

    page.get_by_label("Model").fill("tiny")
    page.get_by_role("button", name="Check").click()
    expect(page.locator("#report")).to_contain_text("12 of 13 rows can run")
    assert "Say:\nrow 0" in page.locator("#first-prompt").text_content()
    expect(page.locator("#problems")).to_contain_text("Line 14")
    assert "torch" not in "".join(one.path for one in psutil.Process(api.process.pid).memory_maps())

    page.get_by_role("button", name="Submit").click()
    expect(page.locator("h1")).to_have_text("rows.csv finished")
    page.get_by_label("Column with the gold labels").select_option("truth")
    page.get_by_role("button", name="Compare").click()
    evaluated = api.site.client.evaluate(page.locator("#job-heading code").text_content(), "truth")
    expect(page.locator(".confusion tbody td")).to_have_text(
        [str(count) for counts in evaluated["confusion"]["counts"] for count in counts]
    )
    expect(page.locator("#least-confident tbody tr")).to_have_count(10)


def test_a_task_shows_the_labels_of_each_question(page, api, fake_model):
    questions = {
        "topic": {"ask": "What about?", "labels": ["card!", "loan"]},
        "mood": {"ask": "How?", "labels": ["calm", "angry!"]},
        "gist": {"ask": "In short?", "max_tokens": 4},
    }
    rows = [{"text": f"row {index}"} for index in range(3)]
    job = api.site.submit(rows, model=str(fake_model()), template="{{ text }}", questions=questions)
    page.goto(f"/jobs/{job}")
    expect(page.locator("#label-counts tbody tr").first).to_have_text("card! 100% 3", use_inner_text=True)
    page.get_by_role("link", name="mood").click()
    expect(page.locator("#label-counts tbody tr").first).to_have_text("angry! 100% 3", use_inner_text=True)
    expect(page.locator(".prompt").first).to_contain_text("row")
    expect(page.locator(".output").first.locator(".answer")).to_contain_text(list(questions))


def test_long_labels_stay_whole_and_a_right_to_left_chat_starts_on_the_right(page, api, fake_model):
    labels = [f"the_customer_asks_about_a_payment_that_was_{end}" for end in ("declined", "reverted")]
    rows = [{"text": f"بطاقتي لا تعمل {index}.", "gold": labels[index % 2]} for index in range(4)]
    options = {"model": str(fake_model()), "template": "{{ text }}", "system": "Sort it. " * 600}
    api.site.finish(job := api.site.submit(rows, labels=labels, **options))
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(f"/jobs/{job}")
    expect(page.locator(".confusion thead th")).to_have_text(labels)
    lines_of_each_word = """label => [...label.childNodes].filter(node => node.length).map(word => {
        const range = document.createRange(); range.selectNode(word); return range.getClientRects().length })"""
    assert {
        count for label in page.locator(".label").all() for count in label.evaluate(lines_of_each_word)
    } == {1}

    own = page.locator("#result-rows .own")
    assert sorted(own.all_inner_texts()) == [row["text"] for row in rows]
    page.locator("#result-rows").get_by_text("The whole row").first.click()
    gap_on_the_right = """text => { const range = document.createRange(); range.selectNodeContents(text)
        return text.getBoundingClientRect().right - range.getBoundingClientRect().right }"""
    for text in (own.first.locator(".text"), page.locator("#result-rows .whole[open] .text").last):
        assert text.evaluate(gap_on_the_right) < 1


@pytest.mark.long
def test_a_cascade_shows_its_phases(page, api, fake_model):
    models = {"model": str(fake_model()), "cascade": str(fake_model("small"))}
    rows = [{"text": f"row {index}"} for index in range(150)]
    api.site.finish(job := api.site.submit(rows, template="{{ text }}", labels=["a", "b"], **models))
    page.goto(f"/jobs/{job}")
    phases = page.locator("#phases tbody tr")
    expect(phases).to_contain_text(["small model labels every", "random sample", "doubtful"])
    expect(phases.locator("td:nth-child(3)")).to_have_text(["150 of 150", "100 of 100", "150 of 150"])
    expect(page.locator("#cascade")).to_contain_text(
        f"{api.site.client.status(job)['cascade']['saved']:.0%} of the rows"
    )


def test_workers_show_each_stage_and_its_busy_share(page, api):
    state = WorkerState("two", "two", ["x"], model="m", layers=[[0, 4], [4, 9]], busy=[0.25, 0.9])
    beat(api.site.backend, state)
    page.goto("/workers")
    expect(page.locator("#worker-two tbody tr")).to_have_text(["1 0–3 25%", "2 4–8 90%"], use_inner_text=True)
    leave(api.site.backend, "two")


def test_a_schedule_is_paused_and_run(page, api, fake_model):
    site = api.site
    site.client.add_schedule("yearly", site.file(sampled_rows(fake_model(), 2)), cron="0 0 1 1 *")
    page.goto("/schedules")
    page.get_by_role("button", name="Pause", exact=True).click()
    expect(page.get_by_role("button", name="Resume", exact=True)).to_be_visible()
    assert site.client.schedules()[0]["paused"]
    page.get_by_role("button", name="Run now").click()
    page.locator(".ticks a").click()
    expect(page.locator("#job-heading")).to_contain_text("schedule yearly")


def test_every_page_fits_a_phone_and_follows_the_colour_scheme(page, api, fake_model):
    site = api.site
    rows = [{"text": "unbroken" * 60, "gold": f"label_{index}"} for index in range(12)]
    labels = [row["gold"] for row in rows]
    job = site.submit(rows, model=str(fake_model()), template="{{ text }}", labels=labels, name="n" * 200)
    site.finish(job)
    page.set_viewport_size({"width": 340, "height": 700})
    for path in ("/", "/workers", "/schedules", "/new", "/jobs/unknown", f"/jobs/{job}"):
        page.goto(path)
        if job in path:
            expect(page.locator(".confusion")).to_be_visible()
            mix_ups = [row.split() for row in page.locator("#mix-ups tbody tr").all_inner_texts()]
            given = [row["result"]["choices"][0]["text"] for row in site.client.results(job)]
            assert len(mix_ups) == 5 and all(
                given[labels.index(gold)] == other != gold for gold, other, _ in mix_ups
            )
        assert page.evaluate("document.documentElement.scrollWidth") <= 340, path
    reds = {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        reds[scheme] = page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
    assert reds["dark"] < 50 and reds["light"] > 200


def test_a_form_on_another_port_cannot_cancel_a_job(page, api, tmp_path):
    """The browser does send the cookie there, since a port is no part of a site."""
    job = api.site.submit(numbered(1), queue="nobody")
    form = f'<form method="post" action="{api.url}/jobs/{job}/cancel"><button>Go</button></form>'
    (tmp_path / "index.html").write_text(form)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        elsewhere = page.context.new_page()
        elsewhere.goto(f"http://127.0.0.1:{other.server_port}/")
        with elsewhere.expect_response("**/cancel") as answered:
            elsewhere.get_by_role("button").click()
        other.shutdown()
    assert answered.value.status == 403
    assert api.site.client.status(job)["status"] == "queued"
