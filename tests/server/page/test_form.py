"""The form and the buttons over HTTP: each action happens once, and nothing reaches the server's own files."""

import csv
import io
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote

import httpx2
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image
from sqlalchemy import func, select, update

from batchline.jobs.queue.lifecycle import remove
from batchline.jobs.sweeping import sweep_expired
from batchline.storage.tables import drafts, events, jobs, uploads
from tests.support.answering import numbered
from tests.support.form import Form, table, text_of
from tests.support.learning import Models, fake_embedder, messages, table_of, write_csv
from tests.support.pipelines import prompt_of, work
from tests.support.serving import Api, batch_rows, name_models
from tests.support.site import Site, read_rows

ASK = {"model": "tiny", "template": "Say {{ text }}"}


@pytest.fixture(scope="module", params=["embedded", pytest.param("service", marks=pytest.mark.long)])
def api(request, tmp_path_factory, tiny):
    servers = request.getfixturevalue("servers") if request.param == "service" else None
    with Site(tmp_path_factory.mktemp("form"), servers, lease_seconds=60) as site:
        name_models(site, tiny=tiny(), embedder=fake_embedder(site.folder / "embedder"))
        site.environment["HF_HUB_OFFLINE"] = "1"
        yield Api(site, "--max-upload", "1MB")


@pytest.fixture(scope="module")
def web(api):
    with httpx2.Client(base_url=api.url, timeout=300, trust_env=False) as client:
        yield client


@pytest.fixture
def site(api):
    yield api.site
    for job in api.site.client.list():
        if job["status"] not in ("finished", "failed"):
            api.site.client.cancel(job["id"])


def count(site, table=jobs, *conditions):
    return site.backend.database.value(select(func.count()).select_from(table).where(*conditions))


def at_once(action, times=4):
    with ThreadPoolExecutor(times) as pool:
        return list(pool.map(lambda _: action(), range(times)))


def test_a_form_that_is_sent_again_leads_to_the_job_that_it_made(site, web):
    form, before = Form(web), count(site)
    [job] = set(
        at_once(
            lambda: web.post(form.path, data=ASK | {"action": "submit"}, files=table()).headers["location"][
                6:26
            ]
        )
    )
    assert form.send("submit", table(), **ASK) == job  # with the file, as after Back
    work(site)
    assert form.send("submit", **ASK) == job  # with the kept upload
    assert "submitted already" in web.get(form.led_to).text and f"/jobs/{job}" in form.show()
    assert count(site) == before + 1

    others = [
        form.send("submit", **ASK, system="Be brief."),
        form.send("submit", table(31), **ASK),
        Form(web).send("submit", table(), **ASK),
    ]
    assert len({job, *others}) == 4 and count(site) == before + 4


def test_a_trial_goes_on_to_all_the_rows_once(site, web):
    form = Form(web)
    trial = form.send("try", table(50), **ASK)
    assert len(work(site)) == 20
    [whole] = {one.headers["location"][6:26] for one in at_once(lambda: web.post(f"/jobs/{trial}/all-rows"))}
    assert form.send("submit", **ASK) == whole
    assert len(work(site)) == 30 and len(site.finish(whole)) == 50
    assert f'href="/jobs/{whole}"' in web.get(f"/jobs/{trial}").text
    assert web.post(f"/jobs/{whole}/all-rows").status_code == 400


def test_retry_and_cancel_happen_once_and_their_notices_last_while_they_are_true(site, web):
    job = site.submit(numbered(4))
    work(site, fail=lambda _: True)
    seen = re.search(r'name="seen" value="(\d+)"', web.get(f"/jobs/{job}").text)[1]
    [retried] = {
        one.headers["location"]
        for one in at_once(lambda: web.post(f"/jobs/{job}/retry", data={"seen": seen}))
    }
    assert "queued again" in web.get(retried).text
    work(site, fail=lambda _: True)
    assert web.post(f"/jobs/{job}/retry", data={"seen": seen}).headers["location"] == retried
    assert count(site, events, events.c.job_id == job, events.c.status == "queued") == 2
    assert "queued again" not in web.get(retried).text
    assert "had ended before" in web.get(web.post(f"/jobs/{job}/cancel").headers["location"]).text

    web.post(f"/jobs/{job}/retry", data={"max_tokens": 9})
    [cancelled] = {one.headers["location"] for one in at_once(lambda: web.post(f"/jobs/{job}/cancel"))}
    assert "The job is cancelled" in web.get(cancelled).text
    site.client.retry(job)
    assert "The job is cancelled" not in web.get(cancelled).text
    assert {request.task.max_tokens for request in work(site)} == {9}


def test_run_now_fires_once_and_says_what_came_of_it(site, web, monkeypatch):
    monkeypatch.setattr(type(site.backend), "workers_see_local_files", True)
    site.client.add_schedule("yearly", path := site.file(numbered(2)), cron="0 0 1 1 *")

    def press(times=1):
        seen = {"seen_at": re.search(r'name="seen_at" value="(.*?)"', web.get("/schedules").text)[1]}
        [led_to] = {
            one.headers["location"]
            for one in at_once(lambda: web.post("/schedules/yearly/run", data=seen), times)
        }
        return led_to

    def notice(address):
        found = re.search(r'class="note (\w*)" id="notice"[^>]*>(.*?)<', web.get(address).text)
        return found and found.groups()

    fired = press(4)
    assert len(site.client.schedules()[0]["ticks"]) == 1
    assert notice(fired) == ("good", "The schedule yearly is running.")
    assert notice(press()) == (
        "warning",
        "The schedule yearly did not run: its previous run was still going.",
    )
    assert not notice(fired)
    work(site)
    path.unlink()
    assert notice(press())[0] == "bad"
    paused = web.post("/schedules/yearly/pause").headers["location"]
    assert notice(paused)
    web.post("/schedules/yearly/resume")
    assert not notice(paused)


def test_max_tokens_takes_the_place_of_a_rows_own(site, web):
    Form(web).send("submit", {"file": site.file(batch_rows(2, max_tokens=99)).read_bytes()}, max_tokens="7")
    assert [request.task.max_tokens for request in work(site)] == [7, 7]


def test_a_model_that_cannot_be_found_is_refused_unless_one_insists(site, web):
    form, before = Form(web), count(site)
    problem = form.problem("submit", table(), **ASK | {"model": "tinny"})
    assert "Cannot find the model tinny" in problem and "Did you mean tiny?" in problem
    assert "Go to Model" in form.show() and 'name="insist"' in form.show()
    in_rows = {"file": site.file(batch_rows(2, "tinny")).read_bytes()}
    assert "Cannot find the model tinny" in Form(web).problem("try", in_rows)
    assert count(site) == before
    form.send("submit", **ASK | {"model": "private"}, insist="on")
    work(site)
    assert (
        Form(web).send("submit", table(), **ASK | {"model": "private"}).startswith("job_")
    )  # now that it has run


@pytest.mark.parametrize(
    "content, fields, named, remedy",
    [
        ("text\nGrüße\n".encode("cp1252"), ASK, "Encoding", {"encoding": "cp1252"}),
        (b'text,n\n"a,1\nb,2\nc,3\n', ASK, "Quotation marks", {"quoting": "no"}),
        (b"text\na\n", {"model": "tiny"}, "Template", ASK),
        (b"text\na\n", {"template": "{{ text }}"}, "Model", ASK),
        (b"text\na\n", ASK | {"labels": "only"}, "Labels", {"labels": "a, b"}),
        (b"text\na\n", ASK | {"max_tokens": "many"}, "Max tokens", {"max_tokens": "5"}),
        (b"text\na\n", ASK | {"name": "n" * 201}, "Job name", {"name": "n"}),
        (b"text\na\n", ASK | {"task": "set = { n = 2 }"}, "Temperature", {"temperature": "1"}),
        (b"text\na\n", ASK | {"task": "agreement = 0.9"}, "Task", {"task": ""}),
    ],
)
def test_an_error_names_a_field_that_mends_it(site, web, content, fields, named, remedy):
    form = Form(web)
    assert "--" not in form.problem("submit", {"file": ("in.csv", content)}, **fields)
    assert f"Go to {named}<" in form.show()
    assert form.send("submit", **fields | remedy).startswith("job_")


def test_a_file_over_the_limit_gets_a_page(web):
    form = Form(web)
    for body in (
        {"files": {"file": b"x" * 1_200_000}},
        {
            "content": iter([b"x=" * 600_000]),
            "headers": {"Content-Type": "application/x-www-form-urlencoded"},
        },
    ):
        answer = web.post(form.path, **body)
        assert answer.status_code == 413 and "html" in answer.headers["content-type"]
        assert "“File” is over this server's limit of 1.0 MB" in text_of(answer)


def test_a_task_file_runs_its_phases_and_its_page_shows_them(site, web):
    task = b'model = "tiny"\n[[phase]]\nname = "first"\ntemplate = "a {{ text }}"\n'
    task += b'[[phase]]\nname = "second"\ntemplate = "b {{ first }}"\n'
    form = Form(web)
    job = form.send("submit", table(3) | {"task_files": ("two.toml", task)})
    assert form.fields["task"] == task.decode()
    work(site)
    assert [row["second"] for row in site.finish(job)] == [f"B A ROW {index}" for index in range(3)]
    assert 'id="phase-second"' in web.get(f"/jobs/{job}").text


def test_no_field_and_no_task_reaches_a_file_of_the_server(site, web, tiny):
    (labels := site.folder / "labels.txt").write_text("private\nwords\n")
    (schema := site.folder / "schema.json").write_text('{"enum": ["private"]}')
    Image.new("RGB", (4, 4)).save(picture := site.folder / "picture.png")
    examples = write_csv(site.folder / "examples.csv", messages(6))
    phase = '[[phase]]\nname = "a"\ntemplate = "{{ text }}"\n'
    form, before = Form(web), count(site)
    form.send("keep", {"file": ("in.csv", f"text\n{picture}\n".encode())})
    for fields, cause in [
        (ASK | {"labels": f"@{labels}"}, "two or more"),
        (ASK | {"task": 'labels = "@labels.txt"'}, "opens none"),
        (ASK | {"task": f'questions.a = {{ ask = "?", labels = "@{labels}" }}'}, "opens none"),
        (ASK | {"task": f'{{"questions": {{"a": {{"ask": "?", "schema": "{schema}"}}}}}}'}, "opens none"),
        ({"model": "tiny", "task": f'{phase}schema = "schema.json"'}, "opens none"),
        (ASK | {"task": f'task = "{labels}"'}, "unknown key"),
        (ASK | {"task": 'queue = "other"'}, "cannot have"),
        (ASK | {"task": f'examples = "{examples}"\ngold = "topic"'}, "Choose that file"),
        (
            ASK | {"task": f'questions.a = {{ ask = "?", gold = "topic", examples = "{examples}" }}'},
            "Choose that file",
        ),
        (ASK | {"gold": "topic", "embedder": str(tiny())}, "neither a name"),
        (ASK | {"model": str(tiny())}, "neither a name"),
        (ASK | {"labels": "a, b", "task": f'cascade = "{tiny()}"'}, "neither a name"),
        (ASK | {"model": "", "task": f'default = {{ model = "{tiny()}" }}'}, "neither a name"),
        ({"task": f'{phase}model = "{tiny()}"'}, "neither a name"),
        (ASK | {"template": "{{ text | image }}"}, "opens no file"),
    ]:
        assert cause in form.problem("submit", **fields, insist="on"), fields
    if_queried = {"task": f"[[phase]]\nname = 'a'\nsql = \"SELECT * FROM read_text('{labels}')\""}
    assert "only its job's tables" in form.problem("submit", **if_queried)
    assert count(site) == before and "private" not in form.show().partition('id="report"')[2]
    for options in ({"labels": f"@{labels}"}, {"template": "{{ text | image }}"}):  # as their owner may
        site.submit([{"text": str(picture)}], **ASK | options)


def test_a_check_opens_no_folder_that_a_row_names_and_lists_the_labels(site, web, tiny):
    shutil.copytree(tiny(), site.folder / "near")
    rows = [{"prompt": "a", "model": name} for name in ("tiny", str(tiny()), "./near", "near")]
    form, labels = Form(web), "card, transfer,\r\nlogin"
    checked = form.send("check", {"file": ("in.jsonl", site.file(rows).read_bytes())}, labels=labels)
    assert "1 of 4 rows can run" in checked
    assert re.findall(r'<li class="label"[^>]*>(\w+)', checked) == ["card", "transfer", "login"]
    status = site.client.status(form.send("submit", labels=labels))
    assert status["rows"]["failed"] == 2
    assert {model["name"] for model in status["models"]} == {str(tiny()), "near"}
    assert "rows can run" not in form.send("keep", table(), labels=labels)


@pytest.mark.long
def test_a_job_in_which_no_row_can_run_is_not_submitted(site, web):
    form, fields = Form(web), ASK | {"model": "tinny"}
    checked = form.send("check", table(12), **fields)
    assert "0 of 12 rows can run" in checked
    assert re.findall(r'value="(\w+)" class="primary"', checked) == ["check"]
    assert "No row can run" in form.problem("submit", **fields)
    assert form.send("submit", **fields, insist="on").startswith("job_")


@pytest.mark.long
def test_a_job_of_phases_is_checked(site, web):
    task = '[[phase]]\nname = "few"\nsql = "SELECT text FROM input LIMIT 2"\n'
    task += '[[phase]]\nname = "said"\ntemplate = "{{ text }}"\nlabels = ["a", "b"]'
    form = Form(web)
    checked = form.send("check", table(), model="tiny", task=task)
    assert "The phases suit" in checked and "2 labels for said" in checked and "text, said" in checked
    assert form.send("submit", model="tiny", task=task).startswith("job_")


def sent(site, rows, name):
    return name, Path(write_csv(site.folder / name, rows)).read_bytes()


def test_an_embedding_model_labels_from_uploaded_examples(site, web):
    form, rows = Form(web), messages(45, seed=1)
    files = {"file": sent(site, rows, "new.csv"), "examples": sent(site, messages(30), "known.csv")}
    fields = {"model": "embedder", "template": "{{ text }}", "gold": "topic"}
    assert "under “Gold column”" in form.problem("try", files, **fields | {"gold": ""})
    trial = form.send("try", **fields)
    Models(site).drain()
    whole = web.post(f"/jobs/{trial}/all-rows").headers["location"][6:26]
    assert (
        form.send("submit", **fields) == whole and f'href="/jobs/{whole}"' in web.get(f"/jobs/{trial}").text
    )
    Models(site).drain()
    by_command = Models(site).run(
        site.folder / "new.csv",
        **fields | {"model": str(site.folder / "embedder")},
        examples=site.folder / "known.csv",
    )
    assert table_of(site, whole) == table_of(site, by_command)
    [found] = site.client.status(whole)["cross_validation"]
    shown = text_of(web.get(f"/jobs/{whole}"))
    assert f"{found['accuracy']:.1%} of 30 examples" in shown and "labelled by its vector" in shown

    copy = Form(web, whole)
    assert "known.csv" in copy.show() and copy.fields["labels"] == copy.fields["embedder"] == ""
    assert "known.csv" not in copy.send("drop-examples", **copy.fields)
    own = copy.send("submit", **copy.fields)  # from the input's own labels
    Models(site).drain()
    assert site.client.status(own)["cross_validation"][0]["examples"] == 45


@pytest.mark.long
def test_a_check_lists_the_labels_of_the_examples_and_a_copy_asks_for_them_again(site, web):
    examples = write_csv(site.folder / "known.csv", messages(6))
    first = site.client.submit(
        write_csv(site.folder / "new.csv", messages(3, 1)), **ASK, examples=examples, gold="topic"
    )
    copy = Form(web, first)
    fields = copy.fields
    assert "Choose that file under “Examples”" in copy.problem("submit", table(), **fields)
    checked = copy.send("check", {"examples": sent(site, messages(6), "other.csv")}, **fields)
    assert re.findall(r'<li class="label"[^>]*>(\w+)', checked) == ["card", "loan", "login"]


def test_a_job_holds_its_file_for_a_copy_until_it_is_deleted(site, web, api):
    database, form, unsent = site.backend.database, Form(web), Form(web)
    job = form.send("submit", table(), **ASK, labels="a, b", task="seed = 5")
    unsent.send("keep", table(), **ASK)
    assert not api.openai.files.list().data

    def let_a_day_pass():
        database.change(update(uploads).values(expires_at=0))
        sweep_expired(site.backend)

    let_a_day_pass()
    assert (
        "no longer kept" in unsent.problem("submit", **ASK) and unsent.fields["template"] == ASK["template"]
    )
    copy = Form(web, job)
    second = copy.send("submit", **copy.fields)
    assert second != job and site.client.status(second)["options"] == site.client.status(job)["options"]
    for one in (job, second):
        site.client.cancel(one)
        remove(site.backend, one)
    database.change(update(drafts).values(saved_at=0))
    let_a_day_pass()
    assert not count(site, uploads, uploads.c.id == form.ids["upload"]) and not count(site, drafts)
    assert not site.backend.store.keys(f"jobs/{form.ids['upload']}/")


def test_a_job_from_a_command_is_copied_with_its_table_if_that_is_kept(site, web, tiny):
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a", "b"]}), path := site.folder / "t.parquet")
    first = site.client.submit(path, model=str(tiny()), template="{{ text }}!", sample=1)
    site.client.cancel(first)
    copy = Form(web, first)
    assert copy.fields["model"] == "tiny" and "{{ text }}</button>" in copy.show()
    copy.send("submit", **copy.fields)
    assert sorted(map(prompt_of, work(site))) == ["a!", "b!"]
    assert "which is not kept here" in Form(web, site.submit(numbered(1))).show()


def test_a_download_has_the_format_of_the_input_and_the_name_of_the_job(site, web):
    (folder := site.folder / "parts").mkdir()
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"]}), folder / "part-0.parquet")
    by_name = {
        "Tickets 2026-results.csv": Form(web).send("submit", table(2, "Tickets 2026.CSV"), **ASK),
        "Prüfung-a-b-results.tsv": Form(web).send(
            "submit", {"file": ("x.tsv", b"text\tn\na\t1")}, **ASK, name='Prüfung/a"b'
        ),
        "rows-trial-results.csv": Form(web).send("try", table(), **ASK),
        "parts-results.parquet": site.client.submit(folder, **ASK),
        "plain-results.jsonl": site.submit(numbered(1), name="plain"),
    }
    work(site)
    for name, job in by_name.items():
        answer = web.get(f"/jobs/{job}/download")
        assert unquote(answer.headers["content-disposition"]).endswith(f"UTF-8''{name}")
        assert f"<option selected>{name.rpartition('.')[2]}<" in web.get(f"/jobs/{job}").text
    first, *_, last = (web.get(f"/jobs/{job}/download").text for job in by_name.values())
    assert [row["output"] for row in csv.DictReader(io.StringIO(first))] == ["SAY ROW 0", "SAY ROW 1"]
    assert len(read_rows(last)) == 1


def test_a_file_does_not_take_over_the_encoding_of_another(site, web):
    form, fields = Form(web), ASK | {"encoding": "cp1252", "gold": "topic"}
    known = "text,topic\nä,Gebühr\nö,Prüfung\n"
    files = {"file": ("old.csv", "text\nGrüße\n".encode("cp1252")), "examples": ("k.csv", known.encode())}
    job = form.send("submit", files, **fields)
    assert site.client.status(job)["options"]["labels"] == ["Gebühr", "Prüfung"]
    job = form.send("submit", {"file": ("new.csv", "text\nGrüße\n".encode())}, **fields)
    assert "encoding" not in site.client.status(job)["options"]
    problem = form.problem("submit", {"examples": ("k.csv", known.encode("cp1252"))}, **ASK, gold="topic")
    assert "“Encoding of examples”" in problem


def test_a_jobs_page_has_the_warnings_of_a_form_that_was_never_checked(site, web):
    trial = Form(web).send("try", {"file": ("in.csv", b"id,text\n1,a\n2,\n")}, **ASK)
    whole = web.post(f"/jobs/{trial}/all-rows").headers["location"][6:26]
    for job in (trial, whole):
        assert "text is empty, and the row runs all the same" in text_of(web.get(f"/jobs/{job}"))


def test_a_copy_has_only_the_labels_that_were_stated(site, web):
    options = ASK | {"examples": messages(6), "gold": "topic"}
    for labels, expected in ((None, ""), (["card", "loan"], "card\nloan")):
        job = site.client.submit(messages(2), **options, labels=labels)
        assert Form(web, job).fields["labels"] == expected


def test_a_copy_has_the_max_tokens_of_the_last_retry(site, web):
    job = Form(web).send("submit", table(2), **ASK, max_tokens="500")
    work(site, fail=lambda _: True)
    web.post(f"/jobs/{job}/retry", data={"max_tokens": 9})
    assert Form(web, job).fields["max_tokens"] == "9"


def test_the_columns_on_offer_are_not_those_of_a_sheet_of_notes_or_of_a_title(web):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    book.active.append(["These are tickets."])
    sheet = book.create_sheet("Data")
    for row in (["Exported", "2026-03-01"], ["id", "text", "topic"], [1, "a", "b"]):
        sheet.append(row)
    book.save(saved := io.BytesIO())
    form = Form(web)
    assert "read_me" not in form.send("keep", {"file": ("in.xlsx", saved.getvalue())})
    assert "{{ topic }}</button>" in form.send("keep", **ASK)
