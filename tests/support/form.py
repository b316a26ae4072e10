"""The page's form, as a browser with no JavaScript sends it."""

import html
import re


def text_of(response):
    return " ".join(html.unescape(re.sub(r"<wbr>|</?(code|bdi|strong)\b[^>]*>", "", response.text)).split())


class Form:
    """One form. It sends the ids of the files that its page last showed, as a browser would."""

    def __init__(self, web, job=None):
        opened = web.post("/new", data={"job": job}) if job else web.get("/new")
        self.web, self.path, self.ids = web, opened.headers["location"], {}
        self.show()

    def show(self):
        page = self.web.get(self.path)
        assert page.status_code == 200
        self.ids = dict(re.findall(r'type="hidden" name="(\w*upload)" value="(.*?)"', page.text))
        self.fields = {
            name: html.unescape(value)
            for pattern in (
                r'<textarea id="(\w+)"[^>]*>\n(.*?)</textarea>',
                r'<input id="(\w+)"[^>]* value="(.*?)"',
            )
            for name, value in re.findall(pattern, page.text, re.DOTALL)
        }
        return text_of(page)

    def send(self, action, files=(), **fields):
        """Return the id of the job that it leads to, or else the text of the form's page."""
        answer = self.web.post(self.path, data=self.ids | fields | {"action": action}, files=files or None)
        assert answer.status_code == 303, answer.text
        self.led_to = answer.headers["location"]
        shown = self.show()
        return self.led_to[6:26] if self.led_to.startswith("/jobs/") else shown

    def problem(self, action, files=(), **fields):
        """Send the form, and return why it made no job."""
        shown = self.send(action, files, **fields)
        found = re.search(r'id="problem">.*?role="alert">(.*?)</div>', shown)
        assert found, shown[:100]
        return found[1]


def table(rows=30, name="rows.csv"):
    lines = "".join(f"row {index},{'ab'[index % 2]}\n" for index in range(rows))
    return {"file": (name, f"text,truth\n{lines}".encode())}
